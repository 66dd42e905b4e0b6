"""A batch job with no server to start: `python engine_batch.py [MODEL]`."""

import sys

from radixmesh import Engine

model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
prompts = ["Monday, Tuesday, Wednesday,", "One, two, three,", "January, February, March,"]

with Engine(model_path=model) as engine:
    results = engine.generate(prompts, {"temperature": 0, "max_new_tokens": 4})

for prompt, result in zip(prompts, results, strict=True):
    print(prompt + result["text"])
