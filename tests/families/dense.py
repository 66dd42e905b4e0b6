import json

import torch
from safetensors.torch import load_file, save_file

from tests.families.tiny import AWKWARD, case, edit_config
from tests.support.checkpoints import tiny_model

THETA = {"rope_type": "default", "rope_theta": 500.0}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.1, 1.3, 1.5, 1.7, 1.9, 2.1],
    "long_factor": [1.7, 2.9, 4.1, 5.3, 6.5, 7.7],
}
PHI3 = {"hidden_size": 192, "head_dim": 16, "rope_parameters": LONGROPE}
GEMMA = {"query_pre_attn_scalar": 7, "sliding_window": 13, "tie_word_embeddings": True}
GEMMA3 = GEMMA | {
    "num_hidden_layers": 3,
    "sliding_window_pattern": 3,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 3.0, "rope_theta": 900.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
    },
}


def edit_tensors(folder, edit):
    save_file(edit(load_file(path := folder / "model.safetensors")), path)


def renamed(tensors, *changes):
    for old, new in changes:
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def drop_keys(folder, *keys):
    config = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps({key: config[key] for key in config if key not in keys}))


def internlm2(folder):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}
    model = tiny_model("llama", **AWKWARD, attention_bias=True, rope_parameters=rope)
    model.save_pretrained(folder)

    def repack(tensors):
        for name in [name for name in tensors if "q_proj" in name]:
            parts = [tensors.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
            groups = [part.unflatten(0, (AWKWARD["num_key_value_heads"], -1)) for part in parts]
            tensors[name.replace("q_proj", "wqkv")] = torch.cat(groups, 1).flatten(0, 1)
        return renamed(
            tensors,
            *[("embed_tokens", "tok_embeddings"), ("lm_head", "output"), ("o_proj", "wo")],
            *[("input_layernorm", "attention_norm"), ("post_attention_layernorm", "ffn_norm")],
            *[("self_attn", "attention"), ("mlp", "feed_forward")],
            *[("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")],
        )

    edit_tensors(folder, repack)
    drop_keys(folder, "rope_parameters", "attention_bias")
    edit_config(folder, architectures=["InternLM2ForCausalLM"], model_type="internlm2", bias=True)
    edit_config(folder, rope_theta=500, rope_scaling={"type": "dynamic", "factor": 2.0})
    return model


def minicpm(folder):
    factors = {
        "embedding_multiplier": 12,
        "residual_multiplier": 1.7 / 2**0.5,
        "logits_scaling": AWKWARD["hidden_size"] / 48,
        "attention_multiplier": AWKWARD["head_dim"] ** -0.5,
    }
    model = case("granite", tie_word_embeddings=True, **factors)(folder)
    drop_keys(folder, "model_type", "tie_word_embeddings", *factors)
    edit_config(folder, architectures=["MiniCPMForCausalLM"])
    edit_config(folder, scale_emb=12, scale_depth=1.7, dim_model_base=48)
    return model


CASES = {
    "llama": case("llama", attention_bias=True, mlp_bias=True),
    "qwen2": case("qwen2", tie_word_embeddings=True),
    "qwen3": case("qwen3", use_sliding_window=True, sliding_window=9, max_window_layers=1),
    "mistral": case("mistral", sliding_window=11, rope_parameters=THETA),
    "ministral": case(
        "ministral", sliding_window=11, layer_types=["full_attention", "sliding_attention"]
    ),
    # The trial's context is within this length, so the short factors apply.
    "phi3": case("phi3", **PHI3, original_max_position_embeddings=256, sliding_window=17),
    "gemma2": case("gemma2", **GEMMA, attn_logit_softcapping=3.0, final_logit_softcapping=4.0),
    "gemma3": case("gemma3_text", **GEMMA3),
    "internlm2": internlm2,
    "minicpm": minicpm,
}
