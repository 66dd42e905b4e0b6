"""Whole models through the kernels: in CUDA graphs on a GPU, and else in the interpreter."""

import pytest
import torch
import transformers

from radixmesh.services.worker.backends import lanes
from radixmesh.services.worker.loading import load_engine
from radixmesh.settings import Settings
from tests.support.checkpoints import tiny_model
from tests.support.driving import Job, logprob_error, run_jobs, shared_prefix_jobs
from tests.support.gpu import ON_GPU
from tests.support.pace import slow


def load(folder, dtype, **settings):
    sizes = {"max_total_tokens": 1024, "page_size": 16, "max_running_requests": 8}
    dtype = str(dtype).removeprefix("torch.")
    return load_engine(
        Settings(str(folder), attention_backend="triton", dtype=dtype, **sizes, **settings)
    )


@pytest.mark.parametrize(("family", "exact"), [("qwen2", True), slow("qwen3", False)])
def test_mixed_steps_and_shared_prefixes(tmp_path, monkeypatch, half, family, exact):
    monkeypatch.setattr(lanes, "CASCADE_BYTES", 1)
    model = tiny_model(family, vocab_size=304, hidden_size=128, intermediate_size=128)
    model.save_pretrained(tmp_path)
    dtype = torch.float32 if exact else half
    engine = load(tmp_path, dtype, chunked_prefill_size=70, cuda_graph_max_bs=32)
    jobs = shared_prefix_jobs(304, [(130, 1), (130, 11), (130, 3), (130, 2), (0, 1)], 5)
    jobs[0].steps = 8
    tolerance = {torch.float32: 1e-4, torch.float16: 0.05, torch.bfloat16: 0.4}[dtype]
    assert logprob_error(model, run_jobs(engine, jobs)) < tolerance


@pytest.mark.thorough
def test_smollm2_goes_on_with_the_week(smollm2, monkeypatch):
    # The interpreter's time goes by the number of programs, so give each more rows.
    if not ON_GPU:
        monkeypatch.setattr("radixmesh.kernels.matvec._tiling", lambda k: (2**19 // k, 4))
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    job = Job(tokenizer.encode("Monday, Tuesday, Wednesday"), 2)
    run_jobs(load(smollm2, torch.float32), [job])
    assert tokenizer.decode(job.tokens) == ", Thursday"
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    assert logprob_error(model, [job]) < 1e-3
