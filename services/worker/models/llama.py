"""Llama, and the Qwen families, which differ from it only in biases and per-head norms."""

from dataclasses import dataclass

from torch import Tensor

from radixmesh.errors import StartupError
from radixmesh.services.worker.config import ModelConfig
from radixmesh.services.worker.layers import Attention, Linear, Norm, Ops, Residual, each
from radixmesh.services.worker.weights import Weights


@dataclass(frozen=True)
class Variant:
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False


class Block:
    def __init__(self, index: int, config: ModelConfig, variant: Variant, weights: Weights) -> None:
        prefix = f"model.layers.{index}"
        hidden, mlp, head = config.hidden_size, config.mlp_size, config.head_size
        queries, keys = config.num_heads * head, config.num_kv_heads * head

        def linear(name: str, outputs: int, inputs: int, bias: bool) -> Linear:
            return Linear(
                weights.take(f"{prefix}.{name}.weight", outputs, inputs),
                weights.take(f"{prefix}.{name}.bias", outputs) if bias else None,
            )

        def norm(name: str, size: int) -> Norm:
            return Norm(weights.take(f"{prefix}.{name}.weight", size), config.norm_eps)

        self.attention_norm = norm("input_layernorm", hidden)
        self.qkv = Linear.joined(
            linear("self_attn.q_proj", queries, hidden, variant.qkv_bias),
            linear("self_attn.k_proj", keys, hidden, variant.qkv_bias),
            linear("self_attn.v_proj", keys, hidden, variant.qkv_bias),
        )
        self.attention = Attention(
            index,
            norm("self_attn.q_norm", head) if variant.head_norms else None,
            norm("self_attn.k_norm", head) if variant.head_norms else None,
        )
        self.output = linear("self_attn.o_proj", hidden, queries, variant.output_bias)
        self.mlp_norm = norm("post_attention_layernorm", hidden)
        self.up = Linear.paired(
            linear("mlp.gate_proj", mlp, hidden, variant.mlp_bias),
            linear("mlp.up_proj", mlp, hidden, variant.mlp_bias),
        )
        self.down = linear("mlp.down_proj", hidden, mlp, variant.mlp_bias)


class Decoder:
    def __init__(self, config: ModelConfig, variant: Variant, weights: Weights) -> None:
        if (activation := config.raw.get("hidden_act", "silu")) != "silu":
            raise StartupError(f"hidden_act {activation!r} is not supported")
        if config.raw.get("use_sliding_window"):
            raise StartupError("use_sliding_window is not supported")
        if config.raw.get("is_causal") is False:
            raise StartupError("is_causal false is not supported")
        shape = config.vocab_size, config.hidden_size
        self.embedding = weights.take("model.embed_tokens.weight", *shape)
        self.blocks = [Block(index, config, variant, weights) for index in range(config.num_layers)]
        self.norm = Norm(weights.take("model.norm.weight", config.hidden_size), config.norm_eps)
        self.head = Linear(
            self.embedding if config.tied else weights.take("lm_head.weight", *shape)
        )
        weights.finish("lm_head.weight", "rotary_emb.inv_freq")

    def forward(self, ops: Ops) -> Tensor:
        stream = ops.embed(self.embedding)
        for block in each(self.blocks):
            mixed = ops.attend(
                ops.project(stream, block.attention_norm, block.qkv), block.attention
            )
            if block is self.blocks[-1]:  # The other rows have left their KV, and are done.
                stream, mixed = Residual(ops.last_rows(stream.value)), ops.last_rows(mixed)
            ops.accumulate(stream, mixed, block.output)
            ops.accumulate(stream, ops.project(stream, block.mlp_norm, block.up), block.down)
        return ops.normalize(stream, self.norm)


def llama(config: ModelConfig, weights: Weights) -> Decoder:
    bias = config.raw.get("attention_bias", False)
    return Decoder(config, Variant(bias, bias, config.raw.get("mlp_bias", False)), weights)


def qwen2(config: ModelConfig, weights: Weights) -> Decoder:
    return Decoder(config, Variant(qkv_bias=True), weights)


def qwen3(config: ModelConfig, weights: Weights) -> Decoder:
    bias = config.raw.get("attention_bias", False)
    return Decoder(config, Variant(bias, bias, head_norms=True), weights)
