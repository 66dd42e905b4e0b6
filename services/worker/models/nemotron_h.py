"""Nemotron-H: a layer is one branch, of Mamba-2, attention without RoPE, an MLP or experts."""

from radixmesh.kernels.gates import Gate
from radixmesh.kernels.mixtures import Activation
from radixmesh.services.worker.config import ModelConfig
from radixmesh.services.worker.layers import Norm
from radixmesh.services.worker.models.deepseek import v3_choice
from radixmesh.services.worker.parts.attention import Projections, SelfAttention
from radixmesh.services.worker.parts.decoder import Branch, Decoder
from radixmesh.services.worker.parts.experts import Mixture, read_experts
from radixmesh.services.worker.parts.matrix import Matrix
from radixmesh.services.worker.parts.mlp import SquaredMlp
from radixmesh.services.worker.parts.recurrence import (
    Heads,
    Mamba,
    convolution_width,
    require_free_steps,
)
from radixmesh.services.worker.parts.scope import Scope

_ALIASES = {
    "attention_head_dim": "head_dim",
    "hybrid_override_pattern": "layers_block_type",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_d_conv": "conv_kernel",
    "mamba_n_groups": "n_groups",
}


def adapt(config: ModelConfig) -> ModelConfig:
    config.require(mamba_hidden_act="silu", mlp_hidden_act="relu2", sliding_window=None)
    require_free_steps(config)
    config = config.with_aliases(_ALIASES)
    config = config.with_defaults({"head_dim": 128, "num_key_value_heads": 8})
    if isinstance(kinds := config.raw.get("layers_block_type"), list | str):
        config = config.with_values(num_hidden_layers=len(kinds))
    return config.with_values(rms_norm_eps=config.number("layer_norm_epsilon", 1e-5))


def _mamba(mixer: Scope, norm: Norm) -> Branch:
    config, bias = mixer.config, mixer.config.flag("use_bias")
    heads = Heads(
        *map(config.size, ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size"))
    )
    biases = bias, config.flag("use_conv_bias", True), bias
    return Mamba(mixer, norm, heads, convolution_width(config, "conv_kernel"), biases=biases)


def _attention(mixer: Scope, norm: Norm) -> Branch:
    return SelfAttention(mixer, norm, Projections.of(mixer), None)


def _pair(scope: Scope, names: tuple[str, str], width: int) -> tuple[Matrix, Matrix]:
    """From the hidden size to `width`, and back."""
    hidden, bias = scope.config.hidden_size, scope.config.flag("mlp_bias")
    return scope.matrix(names[0], width, hidden, bias), scope.matrix(names[1], hidden, width, bias)


def _mlp(mixer: Scope, norm: Norm) -> Branch:
    return SquaredMlp(mixer, norm, *_pair(mixer, ("up_proj", "down_proj"), mixer.config.mlp_size))


def _experts(mixer: Scope, norm: Norm) -> Branch:
    config, names = mixer.config, ("up_proj", "down_proj")
    count, latent = config.size("n_routed_experts"), config.size("moe_latent_size", 0)
    shared = config.size("moe_shared_expert_intermediate_size")
    return Mixture(
        mixer,
        norm,
        mixer.matrix("gate", count, config.hidden_size),
        v3_choice(config)._replace(renormalize=config.flag("norm_topk_prob", True)),
        read_experts(mixer / "experts", count, config.size("moe_intermediate_size"), names, latent),
        Activation(Gate.NONE),
        preferences=mixer.view("gate.e_score_correction_bias", count),
        shared=_pair(mixer / "shared_experts", names, shared),
        latent=_pair(mixer, ("fc1_latent_proj", "fc2_latent_proj"), latent) if latent else None,
    )


_KINDS = {
    **dict.fromkeys(["M", "mamba", "linear_attention"], _mamba),
    **dict.fromkeys(["*", "attention", "full_attention"], _attention),
    **dict.fromkeys(["-", "mlp"], _mlp),
    **dict.fromkeys(["E", "moe"], _experts),
}


def nemotron_h(scope: Scope) -> Decoder:
    kinds = scope.config.by_layer("layers_block_type", list(_KINDS))
    trunk = "model" if scope.has("model.norm_f.weight") else "backbone"

    def branches(layer: Scope, index: int) -> list[Branch]:
        return [_KINDS[kinds[index]](layer / "mixer", layer.norm("norm"))]

    return Decoder(
        scope,
        branches,
        scope.norm(f"{trunk}.norm_f"),
        embedding=f"{trunk}.embeddings",
        layers=f"{trunk}.layers",
        spare=["mtp.*"],
    )
