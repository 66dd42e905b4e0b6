"""What transformers gives for SmolLM2-135M-Instruct in float32, greedily."""

W = "Monday, Tuesday, Wednesday,"
G = " Thursday, Friday, Saturday, Sunday, Monday, Tuesday, Wednesday,"
"""W's first 14 tokens."""
L = [-3.108, -4.731, -0.719, -1.236, -0.210]
"""The logprobs of W's tokens after the first."""
THURSDAY, COMMA, AND = 14963, 28, 284
C = [{"role": "user", "content": "Name a colour."}]
"""34 tokens, once templated."""
