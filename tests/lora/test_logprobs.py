"""Mixed batches against PEFT: in plain torch, and on a GPU through kernels and graphs."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from radixmesh.arrays import pack
from radixmesh.services.worker.parts.matrix import Matrix
from radixmesh.services.worker.quantization.recipes import RECIPES
from tests.families import CASES, other
from tests.families.tiny import VOCABULARY, case
from tests.families.trial import load
from tests.lora.mixing import LORA, SLOTS, check, linear_modules, mixed_trial, write_three
from tests.support.driving import logprob_error, make_plans, shared_prefix_jobs
from tests.support.gpu import needs_gpu
from tests.support.lora import prepare, run_adapted, write_adapter
from tests.support.pace import THOROUGH
from tests.updates.support import hold, retrain

NAMES = "llama", "phi3", "gemma3", "minicpm", "deepseek_v3", "falcon_h1"
if THOROUGH:  # Two references are other families, whose modules have other names.
    NAMES = sorted(CASES.keys() - other.CASES - {"internlm2", "grok1"})


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    return path, write_three(CASES["llama"](path), path)


@pytest.mark.parametrize("name", NAMES)
def test_a_mixed_batch_matches_peft(tmp_path, name):
    models = write_three(CASES[name](tmp_path), tmp_path)
    check(models, mixed_trial(tmp_path, load(tmp_path, **LORA)))


def test_through_the_kernels(tmp_path):
    sizes = {"hidden_size": 40, "intermediate_size": 24, "num_attention_heads": 2, "head_dim": 8}
    models = write_three(case("llama", num_hidden_layers=1, **sizes)(tmp_path), tmp_path)
    engine = load(tmp_path, attention_backend="triton", **LORA)
    check(models, mixed_trial(tmp_path, engine, lengths=(2, 1, 1, 2), steps=1))
    # Capturing again runs every size, and the kernels write to the rows that tiles name.
    with torch.inference_mode():
        engine.backend.forget_graphs()
    assert all(words.max() < 1 for words in engine.backend._adapters._words)


def test_adapters_work_after_a_release_that_follows_a_large_step(llama):
    path, models = llama
    mixed_trial(path, engine := load(path, **LORA), lengths=(9, 5, 6), steps=1)
    assert not hold(engine, released=["kv_cache", "weights"])
    assert not hold(engine)
    check(models, mixed_trial(path, engine))


@needs_gpu
def test_bfloat16_is_nearer_to_its_adapter_than_to_any_other(llama):
    path, models = llama
    jobs = mixed_trial(path, load(path, dtype="bfloat16", **LORA))
    for slot, job in zip(SLOTS, jobs, strict=True):
        errors = {model: logprob_error(model, [job]) for model in models}
        assert errors.pop(models[slot]) < min(0.25, min(errors.values()) / 2)


def test_over_quantized_weights(tmp_path):
    model = CASES["llama"](tmp_path)
    engine = load(tmp_path, torchao_config="int8wo", **LORA)
    device = torch.device(engine.info.device)  # A GPU rounds each row's largest number otherwise.
    for name in linear_modules(model):
        weight = model.get_submodule(name).weight
        weight.copy_(RECIPES["int8wo"].apply(Matrix.of(name, weight)).values(device))
    models = write_three(model, tmp_path)
    check(models, mixed_trial(tmp_path, engine))


def test_after_an_update_adapters_apply_to_the_new_weights(llama, tmp_path):
    """One that has a copy of the old head stays loaded, but cannot be loaded anew."""
    path, _ = llama
    mixed_trial(path, engine := load(path, **LORA))
    model = AutoModelForCausalLM.from_pretrained(retrain(path, tmp_path))
    models = write_three(model, tmp_path)
    loaded = prepare(engine, 7, path / "3").content_id
    assert not hold(engine, tmp_path)
    assert prepare(engine, 8, path / "3", loaded).error == ""
    assert "of its own" in prepare(engine, 9, path / "3").error
    check(models, mixed_trial(tmp_path, engine))


def test_a_slot_takes_a_smaller_adapter_and_keeps_it_once_forgotten(llama):
    path, models = llama
    mixed_trial(path, engine := load(path, **LORA))
    for loads in [(2, 3)], []:
        jobs = run_adapted(engine, shared_prefix_jobs(VOCABULARY, [(0, 6)], 2), [2], loads)
        assert logprob_error(models[3], jobs) < 5e-4
        engine.forget([3])
        assert not prepare(engine, 4, path / "1").error


@torch.inference_mode()
def test_prompt_logprobs_follow_an_adapter_of_the_head(llama):
    path, models = llama
    mixed_trial(path, engine := load(path, **LORA))
    jobs = shared_prefix_jobs(VOCABULARY, [(0, 5), (0, 7), (0, 4)], 1)
    [(plan, _)] = make_plans(engine.capacity, jobs)
    for admission, job, slot in zip(plan.admissions, jobs, [1, 3, 0], strict=True):
        admission.adapter_slot, extras = slot, admission.extras
        extras.tokens, extras.prompt_length = pack(job.prompt), len(job.prompt)
        extras.prompt_logprobs_start = 1
    engine.launch(plan)
    while not (results := engine.collect()):
        pass
    for readout, job, slot in zip(results[0].readouts, jobs, [1, 3, 0], strict=True):
        ids = torch.tensor([job.prompt])
        expected = models[slot](ids).logits[0, :-1].log_softmax(1).gather(1, ids.T[1:])[:, 0]
        got = torch.tensor([entry.logprob for entry in readout.prompt_logprobs])
        torch.testing.assert_close(got, expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "kv"), [("llama", "auto"), ("llama", "fp8_e4m3"), ("kimi_linear", "auto")]
)
def test_an_overflow_harms_no_other_request(tmp_path, name, kv):
    """Neither one beside it, nor one that gets its pages and its slot afterwards."""
    model = CASES[name](tmp_path)
    write_adapter(model, tmp_path / "huge", deviation=1e18, target_modules=linear_modules(model))
    write_adapter(model, tmp_path / "large", deviation=1e3, target_modules=linear_modules(model))
    engine, outcomes = load(tmp_path, kv_cache_dtype=kv, **LORA), []
    assert not prepare(engine, 1, tmp_path / "huge").error
    assert not prepare(engine, 2, tmp_path / "large").error
    for slots in [0] * 5, [1, 0, 2, 1, 1]:
        jobs = shared_prefix_jobs(VOCABULARY, [(0, 9), (0, 5), (0, 4), (0, 1), (0, 1)], 4)
        jobs[0].sampling.temperature = jobs[3].sampling.temperature = 1
        jobs[3].sampling.top_k, jobs[3].sampling.top_p = 5, 0.5
        run_adapted(engine, jobs, slots, [(1, 1), (2, 2)])
        assert all(0 <= token < VOCABULARY for job in jobs for token in job.tokens)
        later = run_adapted(engine, shared_prefix_jobs(VOCABULARY, [(0, 2)] * 6, 2, 1), [0] * 6)
        outcomes.append([entry.top_logprobs for job in (jobs[1], *later) for entry in job.logprobs])
    torch.testing.assert_close(*map(torch.tensor, outcomes), atol=5e-4, rtol=0)
