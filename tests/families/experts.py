from tests.families import grok
from tests.families.tiny import case

LLAMA4 = {
    "num_hidden_layers": 4,
    "num_local_experts": 12,
    "num_experts_per_tok": 2,
    "interleave_moe_layer_step": 2,
    "intermediate_size_mlp": 136,
    "no_rope_layer_interval": 3,
    "attention_chunk_size": 13,
    "floor_scale": 7,
    "attn_scale": 0.3,
    # As in Scout, the two factors are equal.
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500.0,
        "factor": 16.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 1.0,
        "original_max_position_embeddings": 64,
    },
}

CASES = {
    "mixtral": case("mixtral", num_local_experts=12, num_experts_per_tok=3, sliding_window=37),
    "qwen3_moe": case(
        "qwen3_moe",
        num_hidden_layers=4,
        num_experts=20,
        num_experts_per_tok=5,
        moe_intermediate_size=44,
        decoder_sparse_step=2,
        mlp_only_layers=[1],
    ),
    "gpt_oss": case(
        "gpt_oss",
        num_local_experts=12,
        num_experts_per_tok=3,
        sliding_window=11,
        swiglu_limit=1.3,
        swiglu_alpha=1.4,
        max_position_embeddings=131072,
    ),
    "llama4": case("llama4_text", **LLAMA4),
    # In three pieces, so that two or four ranks each need parts of several.
    "grok1": grok.case(
        pieces=3,
        architectures=["Grok1ForCausalLM"],
        residual_moe=True,
        rope_type="original",
        rope_rotate_half_dims=True,
        attn_temperature_len=9,
        attn_logit_softcapping=4.0,
        router_logit_softcapping=5.0,
        final_logit_softcapping=6.0,
    ),
}
