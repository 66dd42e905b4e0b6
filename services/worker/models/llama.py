"""Llama, and the families that differ from it only in biases, per-head norms and windows."""

from radixmesh.services.worker.config import ModelConfig
from radixmesh.services.worker.parts.attention import Projections, SelfAttention
from radixmesh.services.worker.parts.decoder import Branch, Decoder
from radixmesh.services.worker.parts.mlp import Feed, Mlp
from radixmesh.services.worker.parts.scope import Scope


def attention(
    layer: Scope,
    bias: bool = False,
    output_bias: bool = False,
    head_norms: bool = False,
    window: int = 0,
) -> SelfAttention:
    inner, size = layer / "self_attn", layer.config.head_size
    norms = (inner.norm("q_norm", size), inner.norm("k_norm", size)) if head_norms else None
    projections = Projections.of(inner, bias, output_bias)
    norm = layer.norm("input_layernorm")
    return SelfAttention(layer, norm, projections, layer.rope(), head_norms=norms, window=window)


def mlp(layer: Scope, bias: bool = False) -> Mlp:
    norm = layer.norm("post_attention_layernorm")
    return Mlp(layer, norm, Feed.of(layer / "mlp", bias=bias), layer.gate())


def llama(scope: Scope) -> Decoder:
    bias, mlp_bias = scope.config.flag("attention_bias"), scope.config.flag("mlp_bias")

    def branches(layer: Scope, index: int) -> list[Branch]:
        return [attention(layer, bias, bias), mlp(layer, mlp_bias)]

    return Decoder(scope, branches, scope.norm("model.norm"))


def mistral(scope: Scope) -> Decoder:
    windows = scope.config.with_defaults({"sliding_window": 4096}).windows(lambda index: True)

    def branches(layer: Scope, index: int) -> list[Branch]:
        return [attention(layer, window=windows[index]), mlp(layer)]

    return Decoder(scope, branches, scope.norm("model.norm"))


def qwen_windows(config: ModelConfig) -> list[int]:
    if not config.flag("use_sliding_window"):
        return [0] * config.num_layers
    first = config.size("max_window_layers", 28, least=0)
    return config.with_defaults({"sliding_window": 4096}).windows(lambda index: index >= first)


def qwen2(scope: Scope) -> Decoder:
    windows = qwen_windows(scope.config)

    def branches(layer: Scope, index: int) -> list[Branch]:
        return [attention(layer, bias=True, window=windows[index]), mlp(layer)]

    return Decoder(scope, branches, scope.norm("model.norm"))


def qwen3(scope: Scope) -> Decoder:
    bias, windows = scope.config.flag("attention_bias"), qwen_windows(scope.config)

    def branches(layer: Scope, index: int) -> list[Branch]:
        return [attention(layer, bias, bias, head_norms=True, window=windows[index]), mlp(layer)]

    return Decoder(scope, branches, scope.norm("model.norm"))
