"""Falcon-H1: in every layer, attention and Mamba-2 side by side. All parts have multipliers."""

from torch import Tensor

from radixmesh.errors import StartupError
from radixmesh.services.worker.config import ModelConfig
from radixmesh.services.worker.layers import Norm, Ops, Residual
from radixmesh.services.worker.parts.attention import Projections, SelfAttention
from radixmesh.services.worker.parts.decoder import Branch, Decoder
from radixmesh.services.worker.parts.mlp import Feed, Mlp
from radixmesh.services.worker.parts.recurrence import (
    Heads,
    Mamba,
    convolution_width,
    require_free_steps,
)
from radixmesh.services.worker.parts.scope import Scope


class SideBySide(Branch):
    mixes_tokens = True

    def __init__(self, first: Branch, second: Branch) -> None:
        self.first, self.second = first, second

    def begin(self, ops: Ops, stream: Residual) -> Tensor:
        one, other = self.first.begin(ops, stream), self.second.begin(ops, stream)
        self.first.end(ops, stream, one)
        return other

    def end(self, ops: Ops, stream: Residual, x: Tensor) -> None:
        self.second.end(ops, stream, x)


def adapt(config: ModelConfig) -> ModelConfig:
    config.require(hidden_act="silu", mamba_use_mlp=True, attn_layer_indices=None)
    require_free_steps(config)
    defaults = {"rms_norm_eps": 1e-5, "num_key_value_heads": 8, "mamba_d_ssm": 1024}
    return config.with_defaults(defaults)


def _multiplier(config: ModelConfig, name: str) -> float:
    return config.number(f"{name}_multiplier", 1)


def _multipliers(config: ModelConfig, key: str, count: int) -> list[float]:
    if not isinstance(values := config.raw.get(key, [1] * count), list) or len(values) != count:
        raise StartupError(f"config.json: {key} must be {count} numbers, not {values!r}")
    return [config.with_values(**{key: value}).number(key) for value in values]


def _attention(layer: Scope, norm: Norm) -> SelfAttention:
    config, bias = layer.config, layer.config.flag("attention_bias")
    query, key, value, output = Projections.of(layer / "self_attn", bias, bias)
    norm = Norm(norm.weight.float() * _multiplier(config, "attention_in"), norm.eps)
    key, output = key * _multiplier(config, "key"), output * _multiplier(config, "attention_out")
    return SelfAttention(layer, norm, Projections(query, key, value, output), layer.rope())


def _mamba(layer: Scope, norm: Norm) -> Mamba:
    config = layer.config
    count, expanded = config.size("mamba_n_heads"), config.number("mamba_expand", 2)
    size = config.size("mamba_d_ssm", int(expanded * config.hidden_size)) // count
    if config.raw.get("mamba_d_head") != "auto":
        size = config.size("mamba_d_head", size)
    bias, output_bias = config.flag("mamba_proj_bias"), config.flag("projectors_bias")
    return Mamba(
        layer / "mamba",
        Norm(norm.weight.float() * _multiplier(config, "ssm_in"), norm.eps),
        Heads(count, size, config.size("mamba_n_groups", 1), config.size("mamba_d_state", 256)),
        convolution_width(config, "mamba_d_conv"),
        biases=(bias, config.flag("mamba_conv_bias", True), output_bias),
        normed=config.flag("mamba_rms_norm"),
        gate_first=not config.flag("mamba_norm_before_gate", True),
        scales=[*_multipliers(config, "ssm_multipliers", 5), _multiplier(config, "ssm_out")],
    )


def falcon_h1(scope: Scope) -> Decoder:
    config = scope.config
    gate_scale, down_scale = _multipliers(config, "mlp_multipliers", 2)

    def branches(layer: Scope, index: int) -> list[Branch]:
        norm = layer.norm("input_layernorm")
        gate, up, down = Feed.of(layer / "feed_forward", bias=config.flag("mlp_bias"))
        feed = Feed(gate * gate_scale, up, down * down_scale)
        mlp = Mlp(layer, layer.norm("pre_ff_layernorm"), feed, layer.gate())
        return [SideBySide(_mamba(layer, norm), _attention(layer, norm)), mlp]

    return Decoder(
        scope,
        branches,
        scope.norm("model.final_layernorm"),
        embedding_scale=_multiplier(config, "embedding"),
        logit_scale=_multiplier(config, "lm_head"),
    )
