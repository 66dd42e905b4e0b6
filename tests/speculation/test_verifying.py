"""Drafts that are all right, all wrong and mixed change nothing, whatever else a request uses."""

import json
from functools import partial

import pydantic
import pytest

from radixmesh.arrays import unpack
from radixmesh.errors import StartupError
from radixmesh.services.worker.speculation.speculator import Speculator
from tests.families import CASES
from tests.families.trial import full_trial, load
from tests.guides.conftest import END, THINK, THOUGHT
from tests.support import replica as support
from tests.support.drafting import always_draft, script
from tests.support.driving import logprob_error
from tests.support.gpu import ON_GPU
from tests.support.replica import Replica, check

order = partial(support.order, temperature=1, top_logprobs=2)
NGRAM = {"speculative_algorithm": "ngram", "speculative_num_steps": 5}
FORM = r"name: [a-z]{1,9}, a long run of forced text é, [0-9]{6}( and more)?"


def start(folder, **flags):
    sizes = {"max_total_tokens": 2048, "page_size": 4, "max_running_requests": 40}
    return Replica(folder, **{"dtype": "float32", "chunked_prefill_size": 48} | sizes | flags)


@pytest.fixture(scope="module")
def plain(folder):
    return start(folder)


@pytest.fixture(scope="module")
def drafting(folder):
    return start(folder, **NGRAM)


def compare(plain, drafting, orders, right):
    """Returns the answers with speculation, and the drafts that were verified and accepted."""
    expected = plain.run(*orders)
    texts = [
        unpack(each.order.prompt + each.order.output).tolist() + each.tokens for each in expected
    ]
    script(drafting.engine, texts, right)
    before = drafting.core.stats()
    answers = drafting.run(*orders)
    for answer, wanted in zip(answers, expected, strict=True):
        assert (answer.tokens, answer.forced) == (wanted.tokens, wanted.forced)
        assert answer.ended.reason == wanted.ended.reason
        ours, theirs = ([entry.logprob for entry in each.logprobs] for each in (answer, wanted))
        assert ours == pytest.approx(theirs, abs=1e-3)
    after = drafting.core.stats()
    drafts = after.draft_tokens - before.draft_tokens
    return answers, drafts, after.accepted_tokens - before.accepted_tokens


def sampled(steps=30):
    return [
        order([1, 2, 3], steps, temperature=0),
        order([4] * 20, steps + 3, seed=7, top_k=20, top_p=0.9, prompt_logprobs_start=1),
        order([5], steps, repetition_penalty=2, frequency_penalty=2, presence_penalty=1, min_p=0.2),
        order([6], steps, min_tokens=9, stop_token_ids=[8], logit_bias={8: 30, 9: 3}),
        order([7], steps, hidden_states_start=0, chosen_ids=[3]),
    ]


@pytest.mark.parametrize("right", [1, 0, 0.7])
def test_draws_rules_stops_and_readouts(plain, drafting, model, right):
    answers, drafts, accepted = compare(plain, drafting, sampled(), right)
    for answer in answers:
        check(model, answer)
    assert len(answers[3].tokens) == 10
    assert drafts > 50
    assert {1: accepted == drafts, 0: not accepted}.get(right, 0 < accepted < drafts)


@pytest.mark.parametrize("right", [1, 0, 0.7])
def test_guides(plain, drafting, grammar, right):
    form, free = {"grammar": grammar(regex=FORM)}, partial(support.order, temperature=1)
    schema = json.dumps(
        pydantic.create_model("Some", a=pydantic.conset(int, min_length=9)).model_json_schema()
    )
    thinking = {"start_ids": [THINK], "end_ids": [THOUGHT], "closing_ids": [10, THOUGHT]}
    budget = {"thinking": thinking | {"open": True}, "thinking_budget": 7}
    orders = [
        free([1], 80, guide=form, top_k=3, stop_token_ids=[END]),
        order([2], 80, guide=form, frequency_penalty=2, stop_token_ids=[END]),
        free([3], 50, guide={"grammar": grammar(json_schema=schema)}, logit_bias={ord(","): 9}),
        order([4], 20, guide=budget),
        order([5], 30, guide={"no_repeat": {"size": 1, "window": 20}}, temperature=0),
        free([6], 30),
    ]
    answers, drafts, accepted = compare(plain, drafting, orders, right)
    assert all(answers[index].forced for index in range(4))
    assert drafts > 100
    # No guide goes past its end token.
    assert {1: accepted >= drafts - 2, 0: not accepted}.get(right, 0 < accepted < drafts)


def test_drafts_from_a_stop_token_on_do_not_count(plain, drafting):
    (whole,) = plain.run(order([1], 20))
    script(drafting.engine, [[1, *whole.tokens]], right=1)
    for length in 2, 4:
        (cut,) = drafting.run(order([1], 20, stop_token_ids=[whole.tokens[length - 1]]))
        assert cut.tokens == whole.tokens[:length]
        # The first token follows the prompt, and the last is its step's own draw.
        counted = [(step.offset, step.drafts, step.accepted) for step in cut.verified]
        assert counted == [(1, 2, 2)] * (length == 4)


def test_preemption_recovery_and_the_cache(folder, plain):
    tight = start(folder, max_total_tokens=96, **NGRAM)
    answers, _, accepted = compare(plain, tight, sampled(50)[:3], 0.8)
    assert accepted
    assert tight.core.totals.preemptions
    compare(plain, tight, [answers[2].continued(kept) for kept in (1, 17)], 0.8)
    (first,), _, _ = compare(plain, tight, [order([9], 40)], 0.5)
    (second,), _, _ = compare(plain, tight, [order([9, *first.tokens, 1], 9)], 0.5)
    assert second.cached_tokens == 40


def test_the_kernels_verify_in_one_span(folder, plain, model, grammar):
    flags = {"attention_backend": "triton", "max_running_requests": 2, "speculative_num_steps": 2}
    fused, steps = start(folder, **NGRAM | flags), 150 if ON_GPU else 11
    guide = {"grammar": grammar(regex="[a-z]{200}")}
    orders = [order([1, 2, 3], steps, frequency_penalty=1), order([4], steps, guide=guide)]
    answers, drafts, accepted = compare(plain, fused, orders, 0.7)
    check(model, answers[0])
    assert 0 < accepted < drafts


FAMILIES = "gemma3", "gpt_oss", "llama4", "deepseek_v3", "deepseek_v32", "gpt2"


@pytest.mark.parametrize("name", FAMILIES)
def test_families_with_windows_experts_and_latents(tmp_path, name):
    reference = CASES[name](tmp_path)
    expected = full_trial(load(tmp_path))
    engine = load(tmp_path, **NGRAM)
    script(engine, [job.prompt + job.tokens for job in expected], 0.7)
    jobs = full_trial(engine)
    assert engine.feature(Speculator).drafter.drafted > 50
    assert [job.tokens for job in jobs] == [job.tokens for job in expected]
    assert logprob_error(reference, jobs) < 5e-4


def test_ngrams_take_a_loop_in_few_steps(folder, plain):
    replica, looping = start(folder, **NGRAM), order([1], 60, logit_bias={5: 50})
    always_draft(replica.engine)
    assert replica.run(looping)[0].tokens == plain.run(looping)[0].tokens == [5] * 60
    assert replica.core.totals.steps < 22


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("qwen3_next", NGRAM, "recurrent layers"),
        ("llama", NGRAM | {"is_embedding": True}, "generates no text"),
        ("llama", {"speculative_num_steps": 3}, "needs --speculative-algorithm"),
    ],
)
def test_refusals(tmp_path, name, flags, cause):
    CASES[name](tmp_path)
    with pytest.raises(StartupError, match=cause):
        load(tmp_path, **flags)
