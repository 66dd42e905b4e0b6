"""Quantized models in CUDA graphs, against transformers with the same weights unpacked."""

import pytest
import torch

from radixmesh.services.worker.parts.matrix import Matrix
from radixmesh.services.worker.quantization.packing import pack
from radixmesh.services.worker.quantization.recipes import RECIPES
from tests.families import CASES
from tests.families.tiny import VOCABULARY
from tests.families.trial import load
from tests.support.driving import logprob_error, run_jobs, shared_prefix_jobs
from tests.support.gpu import ON_GPU


def round_weights(model, recipe):
    for name, weight in model.model.layers.named_parameters():
        if "proj" in name and weight.ndim > 1:
            matrix = recipe.apply(Matrix.of(name, weight.data.flatten(0, -2)))
            weight.data = pack([[matrix]], False, weight.device).dequantize().view_as(weight)


@pytest.mark.skipif(not ON_GPU, reason="takes a minute in the interpreter")
@pytest.mark.parametrize(
    ("family", "recipe", "dtype", "tolerance"),
    [
        ("llama", "int4wo-32", "bfloat16", 0.4),
        ("llama", "fp8dq-per_row", "bfloat16", 1.5),
        ("qwen3_moe", "int4wo-32", "float32", 1e-3),
        ("qwen3_moe", "fp8wo", "float32", 1e-3),
    ],
)
def test_logprobs(tmp_path, family, recipe, dtype, tolerance):
    model = CASES[family](tmp_path).to(getattr(torch, dtype)).float()
    round_weights(model, RECIPES[recipe])
    sizes = {"max_running_requests": 2, "chunked_prefill_size": 46}
    engine = load(tmp_path, attention_backend="triton", dtype=dtype, torchao_config=recipe, **sizes)
    jobs = shared_prefix_jobs(VOCABULARY, [(0, 2), (0, 50)], 3)
    jobs[0].steps = 5
    error = logprob_error(model, run_jobs(engine, jobs))
    print(error)
    assert error < tolerance
