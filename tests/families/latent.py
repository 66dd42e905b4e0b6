from tests.families.tiny import AWKWARD
from tests.support.checkpoints import tiny_model

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 8.0,
    "original_max_position_embeddings": 256,
    "mscale": 1.3,
    "mscale_all_dim": 0.7,
}
_SIZES = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 12,
    "q_lora_rank": 44,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 12,
    "v_head_dim": 18,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "moe_intermediate_size": 28,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
}


def deepseek(family, **config):
    def write(folder):
        sizes = AWKWARD | _SIZES | {"rope_parameters": dict(_YARN)} | config
        model = tiny_model(family, **sizes | {"head_dim": sizes["qk_rope_head_dim"]})
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.15)
        model.save_pretrained(folder)
        return model

    return write


CASES = {
    "deepseek_v2": deepseek("deepseek_v2", topk_method="group_limited_greedy", attention_bias=True),
    "deepseek_v2_lite": deepseek("deepseek_v2", q_lora_rank=None, rope_parameters=None),
    "deepseek_v3": deepseek("deepseek_v3"),
    # With few heads in the indexer, many scores would be zero, and ties would decide.
    "deepseek_v32": deepseek("deepseek_v32", index_topk=11, index_n_heads=28, index_head_dim=22),
}
