"""Llama, and the Qwen families, which differ from it only in biases and per-head norms."""

from radixmesh.services.worker.parts.attention import Projections, SelfAttention
from radixmesh.services.worker.parts.decoder import Branch, Decoder
from radixmesh.services.worker.parts.mlp import Feed, Mlp
from radixmesh.services.worker.parts.scope import Scope


def attention(
    layer: Scope, bias: bool = False, output_bias: bool = False, head_norms: bool = False
) -> SelfAttention:
    inner, size = layer / "self_attn", layer.config.head_size
    norms = (inner.norm("q_norm", size), inner.norm("k_norm", size)) if head_norms else None
    projections = Projections.of(inner, bias, output_bias)
    norm = layer.norm("input_layernorm")
    return SelfAttention(layer, norm, projections, layer.rope(), head_norms=norms)


def mlp(layer: Scope, bias: bool = False) -> Mlp:
    norm = layer.norm("post_attention_layernorm")
    return Mlp(layer, norm, Feed.of(layer / "mlp", bias=bias), layer.gate())


def llama(scope: Scope) -> Decoder:
    bias, mlp_bias = scope.config.flag("attention_bias"), scope.config.flag("mlp_bias")

    def branches(layer: Scope, index: int) -> list[Branch]:
        return [attention(layer, bias, bias), mlp(layer, mlp_bias)]

    return Decoder(scope, branches, scope.norm("model.norm"))


def qwen2(scope: Scope) -> Decoder:
    scope.config.require(use_sliding_window=False)

    def branches(layer: Scope, index: int) -> list[Branch]:
        return [attention(layer, bias=True), mlp(layer)]

    return Decoder(scope, branches, scope.norm("model.norm"))


def qwen3(scope: Scope) -> Decoder:
    scope.config.require(use_sliding_window=False)
    bias = scope.config.flag("attention_bias")

    def branches(layer: Scope, index: int) -> list[Branch]:
        return [attention(layer, bias, bias, head_norms=True), mlp(layer)]

    return Decoder(scope, branches, scope.norm("model.norm"))
