from tests.families.tiny import case

CASES = {
    "llama": case("llama", attention_bias=True, mlp_bias=True),
    "qwen2": case("qwen2", tie_word_embeddings=True),
    "qwen3": case("qwen3"),
}
