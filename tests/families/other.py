"""Architectures that run as transformers' own modules."""

from tests.families.tiny import VOCABULARY, case
from tests.support.checkpoints import tiny_model


def gpt2(folder):
    # Its heads have an odd size, and each layer scales its scores otherwise.
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 60, "intermediate_size": None}
    model = tiny_model("gpt2", **sizes, scale_attn_by_inverse_layer_idx=True)
    for name, parameter in model.named_parameters():
        parameter += "ln_" in name and name.endswith("weight")
    model.save_pretrained(folder)
    return model


CASES = {
    "gpt2": gpt2,
    "olmo2": case("olmo2"),
    "cohere2": case(
        "cohere2",
        sliding_window=9,
        layer_types=["sliding_attention", "full_attention"],
        logit_scale=0.7,
    ),
    "vaultgemma": case(
        "vaultgemma",
        num_hidden_layers=1,
        query_pre_attn_scalar=7,
        sliding_window=13,
        attn_logit_softcapping=3.0,
        final_logit_softcapping=4.0,
    ),
    "olmoe": case("olmoe", hidden_size=240, num_experts=6, num_experts_per_tok=2),
}
