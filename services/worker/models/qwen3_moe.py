"""Qwen3 with experts in some or all of its layers."""

from radixmesh.kernels.mixtures import Activation, Choice
from radixmesh.services.worker.layers import Norm
from radixmesh.services.worker.models.llama import attention
from radixmesh.services.worker.parts.decoder import Branch, Decoder
from radixmesh.services.worker.parts.experts import Mixture, read_experts
from radixmesh.services.worker.parts.mlp import Feed, Mlp
from radixmesh.services.worker.parts.scope import Scope


def feed_forward(layer: Scope, index: int, norm: Norm, shared_width: int = 0) -> Branch:
    config, mlp = layer.config, layer / "mlp"
    key = "num_experts" if "num_experts" in config.raw else "num_local_experts"
    count, step = config.size(key, least=0), config.size("decoder_sparse_step", 1)
    if not count or index in config.indices("mlp_only_layers") or (index + 1) % step:
        return Mlp(layer, norm, Feed.of(mlp), layer.gate())
    return Mixture(
        layer,
        norm,
        mlp.matrix("gate", count, config.hidden_size),
        Choice(config.size("num_experts_per_tok"), renormalize=config.flag("norm_topk_prob")),
        read_experts(mlp / "experts", count, config.size("moe_intermediate_size")),
        Activation(layer.gate()),
        shared=Feed.of(mlp / "shared_expert", shared_width) if shared_width else None,
        shared_gate=mlp.matrix("shared_expert_gate", 1, config.hidden_size)
        if shared_width
        else None,
    )


def qwen3_moe(scope: Scope) -> Decoder:
    scope.config.require(use_sliding_window=False)
    bias = scope.config.flag("attention_bias")

    def branches(layer: Scope, index: int) -> list[Branch]:
        norm = layer.norm("post_attention_layernorm")
        return [attention(layer, bias, bias, head_norms=True), feed_forward(layer, index, norm)]

    return Decoder(scope, branches, scope.norm("model.norm"))
