"""The CPU's own paths: packed weights and their fallbacks, attention in place, and sampling."""

import errno
import json
import os
import random

import numpy as np
import psutil
import pytest
import torch
import transformers

from radixmesh.errors import StartupError
from radixmesh.kernels import reference
from radixmesh.kernels.draws import DRAW, gumbel
from radixmesh.services.worker import loading
from radixmesh.services.worker.backends import plain_layers
from radixmesh.services.worker.capacity import check_room
from radixmesh.services.worker.config import read_config
from radixmesh.services.worker.quantization.plan import choose_quantization
from radixmesh.services.worker.weights import StoredWeights, containers
from radixmesh.settings import Settings
from tests.support.checkpoints import tiny_model
from tests.support.driving import Job, logprob_error, run_jobs, shared_prefix_jobs
from tests.support.mesh import ROOT

TOLERANCES = {"float32": 1e-3, "float16": 1e-3, "bfloat16": 0.4}
"""For SmolLM2, whose bfloat16 weights float16 holds almost exactly."""


def save(folder, family="llama", **config):
    """Its weights are exact in every dtype, so that only arithmetic can err."""
    model = tiny_model(family, vocab_size=300, **config).bfloat16().half().float()
    model.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def load(folder, **settings):
    settings = Settings(str(folder), device="cpu", max_total_tokens=2048, **settings)
    return loading.load_engine(settings)


def change_pool(monkeypatch, change):
    make = loading.Pool

    def changed(caches, capacity, context, device, dtype, *rest, **named):
        for cache in caches:
            cache.tensor = change(cache.tensor)
        return make(caches, capacity, context, device, caches[0].tensor.dtype, *rest, **named)

    monkeypatch.setattr(loading, "Pool", changed)


def error_of(engine, model):
    lengths = [(40, 3), (40, 30), (0, 1), (0, 75), (0, 15)]
    return logprob_error(model, run_jobs(engine, shared_prefix_jobs(300, lengths, 4)))


def test_the_default_follows_transformers_on_smollm2(smollm2):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    texts = ["The capital of France is", "def fibonacci(n):\n", "Once upon a time, " * 9]
    engine = load(smollm2)
    jobs = run_jobs(engine, [Job(tokenizer.encode(text), 8) for text in texts])
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    assert logprob_error(model, jobs) < TOLERANCES[engine.info.dtype]


@pytest.mark.parametrize("instructions", ["avx2", "avx512_bf16", "amx_bf16"])
def test_only_amx_makes_bfloat16_the_default(monkeypatch, instructions):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {instructions: True})
    packers = {torch.bfloat16: plain_layers._onednn, torch.float16: plain_layers._fbgemm}
    monkeypatch.setattr(plain_layers, "_packer", packers.get)
    wanted = torch.bfloat16 if instructions == "amx_bf16" else torch.float16
    assert plain_layers.fastest_dtype() == wanted


def test_weights_that_exceed_the_memory_are_refused_unread(tmp_path, monkeypatch):
    size = sum(each.nbytes for each in save(tmp_path).parameters())
    memory = psutil.virtual_memory()._replace(available=size - 1)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(StartupError, match=r"the weights need .* take a smaller model"):
        load(tmp_path, dtype="float32")
    with pytest.raises(StartupError, match=r"too little memory.* take a smaller model"):
        load(tmp_path, load_format="dummy")


@pytest.mark.parametrize(
    ("flags", "ranks_on_node", "share"),
    [
        ({"tp_size": 2}, 2, 1 / 2),
        ({"tp_size": 2, "nnodes": 2}, 1, 1 / 4),
        ({"quantization": "fp8", "dtype": "float16"}, 1, 1 / 2),
        ({"torchao_config": "int4wo-128", "dtype": "bfloat16"}, 1, 1 / 8),
    ],
)
def test_divided_and_quantized_weights_need_their_share(monkeypatch, flags, ranks_on_node, share):
    settings, stored = Settings("model", **flags), torch.zeros(64, 64)
    dtype = getattr(torch, flags.get("dtype", "float16"))
    quantization = choose_quantization(settings, read_config(ROOT / "benchmarks/shapes/tiny"))
    weights = StoredWeights({"matrix": [stored]}, "", torch.device("cpu"), dtype)
    memory = psutil.virtual_memory()._replace(available=stored.nbytes * share)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    check_room(settings, weights, ranks_on_node, quantization)
    memory = memory._replace(available=memory.available - 1)
    with pytest.raises(StartupError, match="the weights need at least"):
        check_room(settings, weights, ranks_on_node, quantization)


def test_a_file_that_is_too_large_to_map_is_read(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError(f"unable to mmap: {os.strerror(errno.ENOMEM)} (12)")

    model = save(tmp_path)
    monkeypatch.setattr(containers, "safe_open", refuse)
    jobs = run_jobs(load(tmp_path, dtype="float32"), [Job([5, 6, 7], 2)])
    assert logprob_error(model, jobs) < TOLERANCES["float32"]


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_an_allocation_that_fails_says_what_to_do(tmp_path, monkeypatch, model_impl):
    memory = psutil.virtual_memory()._replace(available=2**60)  # so that no check comes first
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    save(tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_text())
    sizes = {"intermediate_size": 2**30, "hidden_size": 2**16, "vocab_size": 32}
    path.write_text(json.dumps(config | sizes))  # One matrix exceeds the address space.
    with pytest.raises(StartupError, match=r"^the machine has too little memory: end") as raised:
        load(tmp_path, load_format="dummy", model_impl=model_impl)
    assert f"allocate {2**48} bytes" in str(raised.value.__cause__)


@pytest.mark.skipif("fbgemm" not in torch.backends.quantized.supported_engines, reason="not x86")
@pytest.mark.parametrize(
    ("family", "config"),
    [("llama", {"attention_bias": True, "mlp_bias": True}), ("qwen3", {"intermediate_size": 75})],
)
def test_float16_weights_get_float32_arithmetic(tmp_path, family, config):
    model = save(tmp_path, family, **config)
    assert error_of(load(tmp_path, dtype="float16"), model) < 1e-4


def missing(weight, bias):
    raise AttributeError("this torch has no such operator")


def wrong(weight, bias):
    return lambda x: x @ weight.float().T


@pytest.mark.parametrize("broken", [missing, wrong])
@pytest.mark.parametrize(("dtype", "tolerance"), [("auto", 1e-4), ("float16", 0.04)])
def test_a_torch_without_packed_products_still_serves(
    tmp_path, monkeypatch, broken, dtype, tolerance
):
    monkeypatch.setattr(plain_layers, "_fbgemm", broken)
    monkeypatch.setattr(plain_layers, "_onednn", broken)
    model = save(tmp_path)
    engine = load(tmp_path, dtype=dtype)
    assert engine.info.dtype == dtype.replace("auto", "float32")
    assert error_of(engine, model) < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.3)])
def test_a_model_left_unprepared_as_on_a_gpu_works(tmp_path, monkeypatch, dtype, tolerance):
    monkeypatch.setattr("radixmesh.services.worker.backends.plain.prepare", lambda *_: None)
    change_pool(monkeypatch, lambda cache: cache.to(getattr(torch, dtype)))
    model = save(tmp_path, "qwen3")
    assert error_of(load(tmp_path, dtype=dtype), model) < tolerance


@pytest.mark.parametrize("seed", range(6))
def test_no_step_depends_on_a_cell_that_it_has_not_written(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    model = save(tmp_path, num_key_value_heads=rng.choice([1, 2, 4]))
    sizes = {"page_size": rng.choice([1, 4, 16]), "chunked_prefill_size": rng.choice([5, 33, 512])}
    change_pool(monkeypatch, lambda cache: cache.fill_(torch.nan))
    engine = load(tmp_path, dtype="float32", **sizes)
    lengths = [(rng.choice([0, 37]), rng.randint(1, 90)) for _ in range(9)]
    assert logprob_error(model, run_jobs(engine, shared_prefix_jobs(300, lengths, 6, seed))) < 1e-4


@pytest.mark.parametrize("spread", [0.01, 1, 8])
def test_sampling_draws_what_a_full_sort_would(spread):
    rng = np.random.default_rng(0)
    logits = (rng.normal(size=(200, 999)) * spread).astype(np.float32).round(2)  # With ties.
    draws = np.zeros(len(logits), DRAW)
    draws["key"] = rng.integers(2**63, size=len(logits))
    draws["temperature"] = rng.choice([0.3, 1, 2], len(logits))
    draws["top_p"] = rng.choice([1e-6, 0.3, 0.9, 0.999, 1], len(logits))
    draws["top_k"] = rng.choice([1, 5, 998, 2**31 - 1], len(logits))
    expected = []
    for row, (key, temperature, top_p, top_k, _) in zip(logits, draws.tolist(), strict=True):
        scaled = (row - row.max()) / temperature
        ranked = np.sort(scaled)[::-1]
        mass = np.exp(ranked.astype(float)).cumsum()
        least = ranked[min(top_k - 1, (mass < top_p * mass[-1]).sum())]
        noisy = scaled + gumbel(key, np.arange(len(row), dtype=np.uint32))
        expected.append(np.where(scaled >= least, noisy, -np.inf).argmax())
    assert reference.sample(torch.from_numpy(logits), draws).tolist() == expected
