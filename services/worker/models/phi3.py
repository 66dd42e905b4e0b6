"""Phi-3, Phi-3.5 and Phi-4: Llama with its projections stored together."""

from radixmesh.services.worker.config import ModelConfig
from radixmesh.services.worker.parts.attention import Projections, SelfAttention
from radixmesh.services.worker.parts.decoder import Branch, Decoder
from radixmesh.services.worker.parts.mlp import Feed, Mlp
from radixmesh.services.worker.parts.scope import Scope


def adapt(config: ModelConfig) -> ModelConfig:
    config = config.with_defaults({"rms_norm_eps": 1e-5})
    if config.rope.get("rope_type") in ("su", "yarn"):  # Its first checkpoints' names for LongRoPE.
        return config.with_values(rope_scaling=config.rope | {"rope_type": "longrope"})
    return config


def phi3(scope: Scope) -> Decoder:
    config, hidden, width = scope.config, scope.config.hidden_size, scope.config.mlp_size
    queries, keys = config.num_heads * config.head_size, config.num_kv_heads * config.head_size
    window = config.size("sliding_window", 0)

    def branches(layer: Scope, index: int) -> list[Branch]:
        qkv = layer.matrix("self_attn.qkv_proj", queries + 2 * keys, hidden)
        query, key, value = qkv.split(queries, keys, keys)
        output = layer.matrix("self_attn.o_proj", hidden, queries)
        gate, up = layer.matrix("mlp.gate_up_proj", 2 * width, hidden).split(width, width)
        feed = Feed(gate, up, layer.matrix("mlp.down_proj", hidden, width))
        norm, projections = layer.norm("input_layernorm"), Projections(query, key, value, output)
        return [
            SelfAttention(layer, norm, projections, layer.rope(), window=window),
            Mlp(layer, layer.norm("post_attention_layernorm"), feed, layer.gate()),
        ]

    return Decoder(scope, branches, scope.norm("model.norm"))
