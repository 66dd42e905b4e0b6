from tests.families.tiny import case

CASES = {
    "mixtral": case("mixtral", num_local_experts=12, num_experts_per_tok=3),
    "qwen3_moe": case(
        "qwen3_moe",
        num_hidden_layers=4,
        num_experts=20,
        num_experts_per_tok=5,
        moe_intermediate_size=44,
        decoder_sparse_step=2,
        mlp_only_layers=[1],
    ),
}
