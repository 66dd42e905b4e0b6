"""Gemma 2 and 3: a norm on both sides of each branch, and layers with and without a window."""

from collections.abc import Callable

import torch
from torch import Tensor

from radixmesh.errors import StartupError
from radixmesh.services.worker.config import ModelConfig
from radixmesh.services.worker.parts.attention import Projections, SelfAttention
from radixmesh.services.worker.parts.decoder import Branch, Decoder
from radixmesh.services.worker.parts.mlp import Feed, Mlp
from radixmesh.services.worker.parts.scope import Scope

# The text_config of a published Gemma 3 states only what differs from these.
_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_DEFAULTS_2 = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_DEFAULTS_3 = {"vocab_size": 262_208, "max_position_embeddings": 131_072}


def adapt2(config: ModelConfig) -> ModelConfig:
    return config.with_defaults(_DEFAULTS | _DEFAULTS_2).with_values(dtype="bfloat16")


def adapt3(config: ModelConfig) -> ModelConfig:
    """transformers 4 wrote RoPE's values side by side, and 5 groups them by the kind of layer."""
    config = config.text_model().with_defaults(_DEFAULTS | _DEFAULTS_3)
    # transformers ignores this cap in Gemma 3, so what a checkpoint means by it is unknown.
    config.require(attn_logit_softcapping=None)
    grouped = config.rope
    wide = config.with_values(
        rope_parameters=grouped.get("full_attention"), rope_theta=config.number("rope_theta", 1e6)
    )
    local = config.with_values(
        rope_parameters=grouped.get("sliding_attention"),
        rope_theta=config.number("rope_local_base_freq", 1e4),
        rope_scaling=None,
    )
    ropes = {"full_attention": wide.rope, "sliding_attention": local.rope}
    return config.with_values(rope_parameters=ropes, rope_scaling=None, dtype="bfloat16")


def gemma2(scope: Scope) -> Decoder:
    return _gemma(scope, 2, lambda window: scope.rope(), head_norms=False)


def gemma3(scope: Scope) -> Decoder:
    def rope(window: int) -> Tensor:
        kind = "sliding_attention" if window else "full_attention"
        return scope.rope(rope=scope.config.rope[kind])

    return _gemma(scope, scope.config.size("sliding_window_pattern", 6), rope, head_norms=True)


def _gemma(scope: Scope, period: int, rope: Callable[[int], Tensor], head_norms: bool) -> Decoder:
    """The last layer of each period has no window."""
    config, size = scope.config, scope.config.head_size
    config.require(use_bidirectional_attention=False)
    if scope.weights.dtype == torch.float16 and scope.weights.device.type == "cuda":
        raise StartupError("--dtype float16: Gemma's activations overflow it, so use bfloat16")
    windows, bias = config.windows(lambda i: (i + 1) % period > 0), config.flag("attention_bias")

    def branches(layer: Scope, index: int) -> list[Branch]:
        inner, norms = layer / "self_attn", None
        if head_norms:
            norms = inner.norm("q_norm", size, offset=1), inner.norm("k_norm", size, offset=1)
        attention = SelfAttention(
            layer,
            layer.norm("input_layernorm", offset=1),
            Projections.of(inner, bias, bias),
            rope(windows[index]),
            head_norms=norms,
            scale=config.size("query_pre_attn_scalar") ** -0.5,
            window=windows[index],
            cap=config.number("attn_logit_softcapping", 0),
            post_norm=layer.norm("post_attention_layernorm", offset=1),
        )
        mlp = Mlp(
            layer,
            layer.norm("pre_feedforward_layernorm", offset=1),
            Feed.of(layer / "mlp"),
            layer.gate("hidden_activation", "gelu_pytorch_tanh"),
            layer.norm("post_feedforward_layernorm", offset=1),
        )
        return [attention, mlp]

    return Decoder(
        scope,
        branches,
        scope.norm("model.norm", offset=1),
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.number("final_logit_softcapping", 0),
        spare=["*vision_tower.*", "*multi_modal_projector.*"],
    )
