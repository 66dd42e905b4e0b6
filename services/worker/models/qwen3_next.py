"""Qwen3-Next: the gated delta rule in most layers, gated attention in the rest, and experts."""

from torch import Tensor

from radixmesh.services.worker.config import ModelConfig
from radixmesh.services.worker.layers import Norm, Ops, Residual
from radixmesh.services.worker.models.qwen3_moe import feed_forward
from radixmesh.services.worker.parts.attention import Projections, SelfAttention
from radixmesh.services.worker.parts.decoder import Branch, Decoder
from radixmesh.services.worker.parts.matrix import Matrix
from radixmesh.services.worker.parts.recurrence import (
    Controls,
    Decay,
    DeltaRule,
    Gating,
    Heads,
    Source,
    convolution_width,
)
from radixmesh.services.worker.parts.scope import Scope

_HEAD_KEYS = "num_value_heads", "value_head_dim", "num_key_heads", "key_head_dim"


class GatedAttention(Branch):
    """Attention whose output is multiplied by the sigmoid of a further projection."""

    mixes_tokens = True

    def __init__(self, scope: Scope, inner: SelfAttention, gates: Matrix) -> None:
        own = scope.group.share(scope.config.num_heads, "attention heads", scope.config.head_size)
        self.inner, self.gates, self.gating = inner, scope.linear(gates[own]), Gating(sigmoid=True)

    def begin(self, ops: Ops, stream: Residual) -> Tensor:
        gates = ops.project(stream, self.inner.norm, self.gates)
        return ops.gate(self.inner.begin(ops, stream), gates, self.gating)

    def end(self, ops: Ops, stream: Residual, x: Tensor) -> None:
        self.inner.end(ops, stream, x)


def adapt(config: ModelConfig) -> ModelConfig:
    config.require(hidden_act="silu", use_sliding_window=False)
    defaults = {"head_dim": 256, "partial_rotary_factor": 0.25, "norm_topk_prob": True}
    return config.with_defaults(defaults)


def _attention(inner: Scope, norm: Norm) -> Branch:
    """Each head's query is followed by its gates."""
    config, bias = inner.config, inner.config.flag("attention_bias")
    hidden, heads, size = config.hidden_size, config.num_heads, config.head_size
    both = inner.matrix("q_proj", 2 * heads * size, hidden, bias)
    query, gates = both.split(size, size, groups=heads)
    key, value = (inner.matrix(f"{n}_proj", config.num_kv_heads * size, hidden, bias) for n in "kv")
    projections = Projections(query, key, value, inner.matrix("o_proj", hidden, heads * size, bias))
    norms = inner.norm("q_norm", size, offset=1), inner.norm("k_norm", size, offset=1)
    attention = SelfAttention(inner, norm, projections, inner.rope(), head_norms=norms)
    return GatedAttention(inner, attention, gates)


def _delta_rule(inner: Scope, norm: Norm) -> Branch:
    """Both projections are ordered by key head."""
    config, hidden = inner.config, inner.config.hidden_size
    heads = Heads(*(config.size(f"linear_{key}") for key in _HEAD_KEYS))
    sizes, each = (*heads.channels, heads.count * heads.size), heads.count // heads.groups
    whole = inner.matrix("in_proj_qkvz", sum(sizes), hidden)
    *qkv, gates = whole.split(*(size // heads.groups for size in sizes), groups=heads.groups)
    b, a = inner.matrix("in_proj_ba", 2 * heads.count, hidden).split(
        each, each, groups=heads.groups
    )
    width = convolution_width(config, "linear_conv_kernel_dim")
    taps = inner.view("conv1d.weight", sum(heads.channels), 1, width)
    return DeltaRule(
        inner,
        norm,
        heads,
        [Source(*pair) for pair in zip(qkv, taps.split_with_sizes(heads.channels), strict=True)],
        Controls(gates, a, b),
        Decay(inner.view("A_log", heads.count), inner.view("dt_bias", heads.count)),
        inner.norm("norm", heads.size),
        inner.matrix("out_proj", hidden, len(gates)),
    )


def qwen3_next(scope: Scope) -> Decoder:
    config, names = scope.config, ["linear_attention", "full_attention"]
    every = config.size("full_attention_interval", 4)
    usual = [names[(index + 1) % every == 0] for index in range(config.num_layers)]
    kinds = config.by_layer("layer_types", names, usual)
    shared = config.size("shared_expert_intermediate_size")

    def branches(layer: Scope, index: int) -> list[Branch]:
        first, second = (
            layer.norm(f"{n}_layernorm", offset=1) for n in ("input", "post_attention")
        )
        if kinds[index] == "full_attention":
            mixer = _attention(layer / "self_attn", first)
        else:
            mixer = _delta_rule(layer / "linear_attn", first)
        return [mixer, feed_forward(layer, index, second, shared)]

    return Decoder(scope, branches, scope.norm("model.norm", offset=1), spare=["mtp.*"])
