import torch

from tests.families.tiny import AWKWARD
from tests.support.checkpoints import tiny_model


def case(family, **config):
    """Its states fade over anything from a few tokens to a hundred, and outweigh the skips."""

    def write(folder):
        model = tiny_model(family, **(AWKWARD | config))
        for name, parameter in model.state_dict().items():
            if name.endswith("A_log"):
                parameter.copy_(torch.linspace(-4.5, -1, parameter.numel()).view_as(parameter))
            elif name.endswith(("dt_bias", "conv1d.weight")):
                parameter.normal_(0, 0.5)
        model.save_pretrained(folder)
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
}
