"""MiniCPM: Llama with constant factors on its embeddings, branches and logits."""

from radixmesh.services.worker.config import ModelConfig
from radixmesh.services.worker.parts.attention import Projections, SelfAttention
from radixmesh.services.worker.parts.decoder import Branch, Decoder
from radixmesh.services.worker.parts.mlp import Feed, Mlp
from radixmesh.services.worker.parts.scope import Scope


def adapt(config: ModelConfig) -> ModelConfig:
    config.require(sparse_config=None, num_experts=0)
    return config.with_defaults({"tie_word_embeddings": True})


def minicpm(scope: Scope) -> Decoder:
    config, bias = scope.config, scope.config.flag("attention_bias")
    damping = config.number("scale_depth") / config.num_layers**0.5

    def branches(layer: Scope, index: int) -> list[Branch]:
        projections, feed = Projections.of(layer / "self_attn", bias, bias), Feed.of(layer / "mlp")
        projections = projections._replace(output=projections.output * damping)
        feed = feed._replace(down=feed.down * damping)
        return [
            SelfAttention(layer, layer.norm("input_layernorm"), projections, layer.rope()),
            Mlp(layer, layer.norm("post_attention_layernorm"), feed, layer.gate()),
        ]

    return Decoder(
        scope,
        branches,
        scope.norm("model.norm"),
        embedding_scale=config.number("scale_emb"),
        logit_scale=config.size("dim_model_base") / config.hidden_size,
    )
