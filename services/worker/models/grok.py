"""Grok-1: a norm before and after each branch, soft caps, and perhaps an MLP beside the experts."""

import torch

from radixmesh.kernels.gates import Gate
from radixmesh.kernels.mixtures import Activation, Choice
from radixmesh.services.worker.config import ModelConfig
from radixmesh.services.worker.layers import Norm
from radixmesh.services.worker.parts.attention import Projections, SelfAttention
from radixmesh.services.worker.parts.decoder import Branch, Decoder
from radixmesh.services.worker.parts.experts import Mixture
from radixmesh.services.worker.parts.mlp import Feed
from radixmesh.services.worker.parts.pieces import pieced
from radixmesh.services.worker.parts.scope import Scope

_ALIASES = {"num_experts": "num_local_experts", "max_attn_value": "attn_logit_softcapping"}


def adapt(config: ModelConfig) -> ModelConfig:
    config.require(rope_type="original", sliding_window_size=-1)
    config.require(attn_logit_softcapping_method="tanh")
    if config.flag("rope_rotate_half_dims"):
        config = config.with_values(partial_rotary_factor=0.5)
    return config.with_aliases(_ALIASES).with_defaults({"rms_norm_eps": 1e-5})


def _norm(scope: Scope, name: str) -> Norm:
    if not scope.has(f"{name}.scale"):
        return scope.norm(name)
    gains = scope.view(f"{name}.scale", scope.config.hidden_size)
    return Norm(scope.load(gains), scope.config.norm_eps)


def _mixture(layer: Scope) -> Mixture:
    config, hidden = layer.config, layer.config.hidden_size
    moe, (gate, up, down) = layer / "block_sparse_moe", ("w1", "w3", "w2")
    if layer.has("moe_block.gate.weight"):
        moe, (gate, up, down) = layer / "moe_block", ("linear", "linear_v", "linear_1")
    count = config.size("num_local_experts")
    width = config.size("moe_intermediate_size", config.mlp_size)
    shapes = {gate: (width, hidden), up: (width, hidden), down: (hidden, width)}
    experts = [
        [pieced(moe, f"experts.{index}.{name}", *shape) for name, shape in shapes.items()]
        for index in range(count)
    ]
    cap = max(config.number("router_logit_softcapping", 30), 0)
    choice, shared = Choice(config.size("num_experts_per_tok"), cap=cap), None
    if config.flag("residual_moe"):
        choice, feed = choice._replace(scale=0.5**0.5), Feed.of(layer / "mlp")
        shared = feed.gate, feed.up, feed.down * choice.scale
    norm, post_norm = _norm(layer, "pre_moe_norm"), _norm(layer, "post_moe_norm")
    router, gelu = moe.matrix("gate", count, hidden), Activation(Gate.GELU)
    return Mixture(layer, norm, router, choice, experts, gelu, shared=shared, post_norm=post_norm)


def grok(scope: Scope) -> Decoder:
    config, gains = scope.config, None
    if (length := config.number("attn_temperature_len", -1)) > 1:
        logs = torch.arange(scope.context).clamp(min=length).log()
        gains = scope.load(logs / logs[0], torch.float32)

    def branches(layer: Scope, index: int) -> list[Branch]:
        inner = layer / ("attn" if layer.has("attn.q_proj.weight") else "self_attn")
        attention = SelfAttention(
            layer,
            _norm(layer, "pre_attn_norm"),
            Projections.of(inner),
            layer.rope(),
            scale=config.number("attn_output_multiplier", 0),
            cap=max(config.number("attn_logit_softcapping", 30), 0),
            query_gains=gains,
            post_norm=_norm(layer, "post_attn_norm"),
        )
        return [attention, _mixture(layer)]

    return Decoder(
        scope,
        branches,
        _norm(scope, "model.norm"),
        embedding_scale=config.number("embedding_multiplier_scale"),
        logit_scale=config.number("output_multiplier_scale"),
        logit_cap=max(config.number("final_logit_softcapping", 0), 0),
    )
