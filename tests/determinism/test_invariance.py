"""Engines behind the real scheduler, on whichever device there is. THOROUGH=1 runs every family."""

from functools import cache

import numpy as np
import pytest
import torch

from radixmesh.arrays import unpack
from radixmesh.errors import StartupError
from radixmesh.mesh.v1.worker_pb2 import Admission
from radixmesh.services.worker.backends import plain_invariant, plain_layers
from radixmesh.services.worker.logprobs import Scorer
from tests.families import CASES, other
from tests.families.trial import load, short_trial
from tests.guides.conftest import END, folder, grammar, model, tokenizer  # noqa: F401
from tests.lora import mixing
from tests.speculation.pairs import PAIRS, pair  # noqa: F401
from tests.support.checkpoints import tiny_encoder, tiny_model
from tests.support.drafting import always_draft
from tests.support.driving import Job, logprob_error
from tests.support.gpu import ON_GPU
from tests.support.lora import run_adapted
from tests.support.pace import THOROUGH
from tests.support.replica import Replica, order
from tests.support.sameness import difference, differences, random_orders
from tests.updates.support import hold, retrain

NAMES = "gemma2", "gpt_oss", "llama4", "deepseek_v32", "nemotron_h", "qwen3_next"
if THOROUGH:
    NAMES = sorted(CASES.keys() - other.CASES)
on_cpu = pytest.mark.skipif(ON_GPU, reason="tests the CPU's own arithmetic")


def start(path, **flags):
    return load(path, enable_deterministic_inference=True, **flags)


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    return cache(lambda name: (path := tmp_path_factory.mktemp(name), CASES[name](path)))


@on_cpu
@pytest.mark.parametrize("name", NAMES)
def test_families_are_right_and_always_alike(write, name):
    path, reference = write(name)
    engine = start(path)
    assert logprob_error(reference, short_trial(engine)) < 5e-4
    assert differences(engine, random_orders(NAMES.index(name), count=3, longest=45)) == {}


@on_cpu
def test_the_default_mode_fails_each_comparison(write):
    found = differences(load(write("llama")[0]), random_orders(0))
    assert found.keys() == {"in a batch", "from the cache", "continued", "scored as a prompt"}


@pytest.mark.parametrize(
    "flags",
    [
        {"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3"},
        {"dtype": "float16", "page_size": 16},
        {"dtype": "bfloat16", "torchao_config": "int8wo"},
    ],
    ids=lambda flags: "-".join(map(str, flags.values())),
)
def test_types(write, flags):
    assert differences(start(write("qwen3")[0], **flags), random_orders(1)) == {}


@pytest.mark.parametrize("name", ["gemma2", "deepseek_v32"])
def test_speculation(write, name):
    engine = start(write(name)[0], dtype="bfloat16", speculative_algorithm="ngram")
    assert differences(engine, random_orders(8, longest=30, steps=10)) == {}


@pytest.mark.parametrize("name", PAIRS if THOROUGH else ["eagle", "eagle3"])
def test_a_draft_model_changes_no_bit(pair, name):  # noqa: F811
    path, _, flags, _ = pair(name)
    plain, drafting = (Replica("", start(path, dtype="bfloat16", **more)) for more in ({}, flags))
    always_draft(drafting.engine)
    for one in random_orders(9, count=2, longest=30, steps=10):
        assert not difference(*drafting.run(one), *plain.run(one))
    assert drafting.core.stats().draft_tokens


def test_hidden_states_are_the_same_beside_prompts_and_drafts(write):
    engine = always_draft(start(write("llama")[0], speculative_algorithm="ngram"))
    one = order(list(range(30)), 12, hidden_states_start=0)
    (alone,) = Replica("", engine).run(one)
    crowded = Replica("", engine)
    *_, answer = crowded.run(order([5] * 9, 60, logit_bias={5: 50}), one)
    assert crowded.core.stats().accepted_tokens
    assert answer.hidden_states == alone.hidden_states != b""


@on_cpu
def test_states_in_16_bits(write):
    engine = start(write("nemotron_h")[0], mamba_ssm_dtype="bfloat16")
    assert differences(engine, random_orders(2, count=2, longest=20)) == {}


@on_cpu
def test_neither_threads_nor_chunks_nor_pages_show(write):
    """Long enough for several tiles of rows and of keys, and for torch to divide tensors."""
    path, _ = write("llama")
    sizes = {"max_total_tokens": 1024, "context_length": 600}
    one = random_orders(3, count=1, longest=590, steps=3)[0]
    [expected] = Replica("", start(path, **sizes, chunked_prefill_size=49)).run(one)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        engine = start(path, **sizes, chunked_prefill_size=600, page_size=32)
        assert not difference(*Replica("", engine).run(one), expected)
    finally:
        torch.set_num_threads(threads)


@on_cpu
def test_a_processor_without_fbgemm(write, monkeypatch):
    monkeypatch.setattr(plain_layers, "_invariant_heights", list)
    path, reference = write("llama")
    assert logprob_error(reference, short_trial(engine := start(path))) < 5e-4
    assert differences(engine, random_orders(4)) == {}


def test_after_an_update(write, tmp_path):
    path, _ = write("llama")
    assert not hold(engine := start(path), retrain(path, tmp_path))
    assert differences(engine, random_orders(5, count=2)) == {}


@pytest.mark.parametrize(
    ("name", "adapters", "flags"),
    [
        ("llama", mixing.write_three, mixing.LORA),
        ("qwen3_moe", mixing.write_for_experts, mixing.EXPERTS),
    ],
    ids=["dense", "experts"],
)
def test_adapters_do_not_touch_each_other(write, tmp_path, name, adapters, flags):
    path, reference = write(name)
    models, engine = adapters(reference, tmp_path), start(path, **flags)
    mixing.check(models, together := mixing.mixed_trial(tmp_path, engine))
    for job, slot in zip(together, mixing.SLOTS, strict=True):
        assert run_adapted(engine, [Job(job.prompt, job.steps)], [slot]) == [job]


@pytest.mark.parametrize("kind", ["embedder", "reranker", "decoder"])
def test_pooled_results(tmp_path, kind):
    made = (
        tiny_model(vocab_size=304)
        if kind == "decoder"
        else tiny_encoder(labels=int(kind == "reranker"))
    )
    made.save_pretrained(tmp_path)
    flags = {"is_embedding": True, "chunked_prefill_size": 23} if kind == "decoder" else {}
    engine = Replica(tmp_path, enable_deterministic_inference=True, **flags).engine
    orders = [order(unpack(one.prompt).tolist()) for one in random_orders(6, 9, 60)]
    assert differences(engine, orders) == {}


def test_jumps_change_no_token(folder, grammar):  # noqa: F811
    form = {"grammar": grammar(regex=r"name: [a-z]{1,3}, a long run of forced text, [a-z]{9}")}
    fields = {"temperature": 1, "frequency_penalty": 0.4, "stop_token_ids": [END], "guide": form}
    engine = start(folder)
    orders = [order([5, 6, seed], 60, seed=seed, **fields) for seed in range(3)]
    expected = [Replica("", engine, disable_jump_forward=True).run(one)[0] for one in orders]
    for crowd in [], random_orders(7):
        answers = Replica("", engine).run(*orders, *crowd)[:3]
        assert [one.tokens for one in answers] == [one.tokens for one in expected]
        assert all(one.forced for one in answers)


def test_equal_logprobs_are_ranked_by_id():
    logits = torch.randint(4, (2, 301), generator=torch.Generator().manual_seed(0)).bfloat16()
    scorer = Scorer(2, deterministic=True)
    for slot, count in enumerate([3, 20]):
        scorer.admit(Admission(slot=slot, sampling={"top_logprobs": count}))
    entries = scorer.score(logits, torch.zeros(2), np.arange(2))
    for row, count, entry in zip(logits, [3, 20], entries, strict=True):
        assert entry["top_ids"] == (row == 3).nonzero()[:count, 0].tolist()


def test_transformers_modules_are_refused(write):
    with pytest.raises(StartupError, match=r"deterministic-inference.*transformers' modules"):
        start(write("llama")[0], model_impl="transformers")


@on_cpu
def test_a_processor_that_cannot_keep_the_promise_is_refused(write, monkeypatch):
    def uneven(a, b):
        return plain_invariant.matmul(a, b) * (1 + 2**-22)

    monkeypatch.setitem(plain_invariant._STAND_INS, torch.Tensor.matmul, uneven)
    with pytest.raises(StartupError, match="on this processor"):
        start(write("llama")[0])
