import json

import torch

from tests.families.tiny import AWKWARD
from tests.support.checkpoints import tiny_model


def case(family, published=None, **config):
    """Its states fade over anything from a few tokens to a hundred, and outweigh the skips.

    `published` turns the config that transformers saves into the form of the makers' checkpoints.
    """

    def write(folder):
        model = tiny_model(family, **(AWKWARD | config))
        for name, parameter in model.state_dict().items():
            if name.endswith("A_log"):
                parameter.copy_(torch.linspace(-4.5, -1, parameter.numel()).view_as(parameter))
            elif name.endswith(("dt_bias", "conv1d.weight")):
                parameter.normal_(0, 0.5)
            elif name.endswith("e_score_correction_bias"):
                parameter.normal_(0, 0.15)
        model.save_pretrained(folder)
        if published:
            path = folder / "config.json"
            published(saved := json.loads(path.read_text()))
            path.write_text(json.dumps(saved))
        return model

    return write


_FALCON = {
    "mamba_d_ssm": 120,
    "mamba_n_heads": 12,
    "mamba_d_state": 14,
    "mamba_chunk_size": 16,
    "embedding_multiplier": 2.5,
    "lm_head_multiplier": 0.7,
    "key_multiplier": 0.6,
    "attention_in_multiplier": 1.2,
    "attention_out_multiplier": 0.8,
    "ssm_in_multiplier": 0.9,
    "ssm_out_multiplier": 1.3,
    "ssm_multipliers": [0.75, 1.1, 1.4, 0.85, 1.25],
    "mlp_multipliers": [1.15, 0.65],
}
_FALCON_BIASES = ["attention_bias", "mlp_bias", "mamba_proj_bias", "projectors_bias"]

_NEMOTRON = {
    "num_hidden_layers": None,
    "mamba_num_heads": 12,
    "mamba_head_dim": 10,
    "n_groups": 4,
    "ssm_state_size": 18,
    "chunk_size": 16,
    "layer_norm_epsilon": 0.02,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
    "moe_intermediate_size": 28,
    "moe_shared_expert_intermediate_size": 44,
}


def _published_nemotron(config):
    del config["layers_block_type"], config["rms_norm_eps"]
    config["attention_head_dim"] = config.pop("head_dim")
    config |= {"hybrid_override_pattern": "M-*EM", "time_step_limit": [0.0, torch.inf]}


def _published_qwen(config):
    del config["layer_types"]
    config |= {"full_attention_interval": 2, "rope_theta": 500, "partial_rotary_factor": 0.4}
    config.pop("rope_parameters")


def _published_kimi(config):
    del config["layer_types"], config["mlp_layer_types"]
    config["linear_attn_config"] = {
        "full_attn_layers": [2],
        "kda_layers": [1, 3],
        "head_dim": config.pop("linear_head_dim"),
        "num_heads": config.pop("linear_num_heads"),
        "short_conv_kernel_size": config.pop("linear_conv_kernel_dim"),
    }


_KIMI = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 12,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_heads": 4,
    "linear_head_dim": 18,
    "linear_conv_kernel_dim": 3,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 6,
    "v_head_dim": 10,
    "num_local_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "n_shared_experts": 2,
    "moe_intermediate_size": 28,
}

CASES = {
    "falcon_h1": case("falcon_h1", **_FALCON, mamba_rms_norm=True, mamba_norm_before_gate=False),
    "falcon_h1_groups": case(
        "falcon_h1",
        **_FALCON | dict.fromkeys(_FALCON_BIASES, True),
        mamba_n_groups=2,
        mamba_rms_norm=True,
        mamba_d_conv=3,
    ),
    "falcon_h1_unnormed": case(
        "falcon_h1",
        **_FALCON | {"mamba_d_ssm": None, "num_hidden_layers": 1, "tie_word_embeddings": True},
        mamba_conv_bias=False,
    ),
    "nemotron_h": case(
        "nemotron_h", _published_nemotron, **_NEMOTRON, hybrid_override_pattern="M-*EM"
    ),
    "nemotron_h_latent": case(
        "nemotron_h",
        **_NEMOTRON,
        hybrid_override_pattern="*ME-",
        moe_latent_size=36,
        mlp_bias=True,
        use_bias=True,
    ),
    "qwen3_next": case(
        "qwen3_next",
        _published_qwen,
        num_hidden_layers=3,
        full_attention_interval=2,
        rope_parameters={"rope_type": "default", "rope_theta": 500, "partial_rotary_factor": 0.4},
        attention_bias=True,
        linear_num_key_heads=4,
        linear_num_value_heads=12,
        linear_key_head_dim=14,
        linear_value_head_dim=10,
        num_experts=12,
        num_experts_per_tok=3,
        moe_intermediate_size=28,
        shared_expert_intermediate_size=44,
        mlp_only_layers=[0],
    ),
    "kimi_linear": case("kimi_linear", _published_kimi, **_KIMI),
    "kimi_linear_saved": case(
        "kimi_linear",
        **_KIMI | {"num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"]},
        mlp_layer_types=["sparse", "dense"],
        norm_topk_prob=False,
    ),
}
