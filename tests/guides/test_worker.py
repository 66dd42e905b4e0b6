"""Guides in a real engine behind the real scheduler, which runs three steps ahead."""

import json
import random
import re
import threading
from concurrent.futures import wait
from functools import partial
from typing import Annotated

import numpy as np
import pydantic
import pytest
import torch

from radixmesh.matchers import compile_grammar, load_vocabulary
from radixmesh.mesh.v1 import scheduler_pb2 as pb
from radixmesh.mesh.v1.common_pb2 import NoRepeat
from radixmesh.services.scheduler import pacing
from radixmesh.services.worker.guides import library, workbench
from radixmesh.services.worker.guides.guide import repeating
from radixmesh.services.worker.guides.lanes import Lanes
from radixmesh.services.worker.guides.registry import Guides
from radixmesh.settings import Settings
from tests.guides.conftest import END, THINK, THOUGHT
from tests.support import replica as support
from tests.support.pace import slow
from tests.support.replica import Replica, check

FORM = r"name: [a-z]{1,3}, a long run of forced text é, [0-9]{2}( and more)?"
THINKING = {"start_ids": [THINK], "end_ids": [THOUGHT], "closing_ids": [10, THOUGHT]}
order = partial(support.order, stop_token_ids=[END], temperature=1)


def start(folder, **flags):
    sizes = {"max_total_tokens": 2048, "page_size": 16, "max_running_requests": 8}
    return Replica(folder, **{"dtype": "float32", "chunked_prefill_size": 48} | sizes | flags)


@pytest.fixture(scope="module")
def replica(folder):
    return start(folder)


@pytest.fixture(scope="module")
def mask_of(folder):
    """From a matcher of its own, which is told each token and forces none ahead."""
    vocabulary = load_vocabulary(Settings(str(folder)), 304, [END])

    def mask(grammar, output):
        matcher = compile_grammar(vocabulary, grammar)
        assert matcher.consume_tokens(output)
        return torch.tensor([0 if each else -torch.inf for each in matcher.compute_logit_bias()])

    return lambda answer: partial(mask, answer.order.guide.grammar)


def varied(guide):
    return [
        order([1, 2, 3], 60, guide=guide, top_k=3),
        order([4] * 20, 60, guide=guide, repetition_penalty=2, frequency_penalty=2, min_p=0.5),
        order([5], 60, guide=guide, top_logprobs=2, hidden_states_start=0, top_p=0.5),
        order([6], 20, guide=guide, temperature=0),
    ]


@pytest.mark.parametrize("backend", ["torch", slow("triton")])
def test_draws_are_the_models_among_what_is_allowed(
    folder, model, grammar, mask_of, backend, monkeypatch
):
    monkeypatch.setattr(pacing, "MAX_DEPTH", 2)  # each step takes the interpreter a second
    replica = start(folder, attention_backend=backend)
    guide = {"grammar": grammar(regex="[a-z]forced" if backend == "triton" else FORM)}
    top_k, penalized, scored, greedy = varied(guide)
    # With no rule and no logprobs in a step, masks go onto the logits themselves.
    batches = [top_k, order([7], 3), greedy], [penalized, scored]
    for orders in batches if backend == "torch" else [each[:-1] for each in batches]:
        for answer in replica.run(*orders):
            check(model, answer, mask=mask_of(answer) if answer.order.guide.grammar else None)


def test_jumps_preemption_and_recovery_change_no_token(folder, replica, tokenizer, grammar):
    guide = {"grammar": grammar(regex=FORM)}
    steps = replica.core.totals.steps
    jumped = replica.run(*varied(guide)[:2])
    assert replica.core.totals.steps - steps < min(len(each.tokens) for each in jumped) / 2
    assert all(re.fullmatch(FORM, tokenizer.decode(each.tokens)) for each in jumped)
    expected = [(each.tokens, each.forced) for each in jumped]

    stepped = start(folder, disable_jump_forward=True).run(*varied(guide)[:2])
    assert [(each.tokens, each.forced) for each in stepped] == expected
    tight = start(folder, max_total_tokens=112, page_size=4)
    squeezed = tight.run(*varied(guide)[:2], *varied(guide)[:2])
    assert [(each.tokens, each.forced) for each in squeezed] == expected * 2
    assert tight.core.totals.preemptions

    tokens, forced = expected[1]
    again = replica.run(*map(jumped[1].continued, range(len(tokens))))
    for kept, answer in enumerate(again):
        assert (answer.tokens, answer.forced) == (tokens[kept:], forced)
    assert not replica.engine.feature(Guides).prepared


def test_the_end_is_held_off_only_while_the_grammar_allows_more(replica, grammar):
    guide, eager = {"grammar": grammar(regex="[ab]{0,6}")}, {"logit_bias": {END: 100}}
    answers = replica.run(
        order([1], 9, guide=guide, **eager),
        order([1], 9, guide=guide, min_tokens=3, **eager),
        order([1], 9, guide=guide, min_tokens=9, **eager),
        order([1], 9, guide=guide | {"ignore_eos": True}, **eager),
        order([1], 9, guide=guide, stop_token_ids=[END, THINK], logit_bias={THINK: 100}),
    )
    assert [(len(each.tokens), each.tokens[-1]) for each in answers] == [
        *[(1, END), (4, END), (7, END), (7, END)],
        (1, THINK),
    ]


def test_a_grammar_that_fails_later_fails_only_its_sequence(replica, grammar):
    good = order([1], 30, guide={"grammar": grammar(regex="[a-z]{9}")})
    (alone,) = replica.run(good)
    empty = Annotated[str, pydantic.Field(max_length=0)]
    pair = Annotated[set[empty], pydantic.Field(min_length=2)]
    twice = pydantic.create_model("Twice", a=bool, b=pair).model_json_schema()
    answers = replica.run(
        order([1], 30, guide={"grammar": grammar(lark='start: /[ab]{2}/ "c" /[^\\s\\S]/')}),
        order([1], 30, guide={"grammar": grammar(json_schema=json.dumps(twice))}),
        order([1], 30, guide=good.guide, output=b"\0\0\0\0"),
        good,
        may_fail=True,
    )
    assert [each.ended.reason for each in answers[:3]] == [
        *[pb.END_REASON_GUIDE_FAILED] * 2,
        pb.END_REASON_INVALID,
    ]
    assert not any(END in each.tokens for each in answers[:3])
    assert answers[3].tokens == alone.tokens


def test_the_sequence_whose_masks_are_slow_is_ended(replica, grammar, monkeypatch):
    monkeypatch.setattr(workbench, "MASK_SECONDS", 0.002)
    monkeypatch.setattr(workbench, "OVERTIME_SECONDS", 0.03)
    monkeypatch.setattr(workbench, "_TIMED_SHARE", 1)
    ambiguous = grammar(lark="start: e\ne: e e | /[a-z ]/")
    slow, quick = replica.run(
        order([1], 900, guide={"grammar": ambiguous, "ignore_eos": True}),
        order([1], 900, guide={"grammar": grammar(regex="[a-z]{150}")}),
        may_fail=True,
    )
    assert "too costly" in slow.ended.message
    assert (len(quick.tokens), quick.tokens[-1]) == (151, END)


def test_a_cheap_grammar_passes_the_queue_of_a_costly_one():
    lanes, gate, done = Lanes(1), threading.Event(), []

    def job(name):
        gate.wait()
        done.append(name)
        return sum(range(1_000_000 * (name == "costly")))

    futures = [lanes.submit(name, partial(job, name)) for name in ["costly"] * 3 + ["cheap"] * 2]
    gate.set()
    wait(futures)
    assert done == ["costly", "cheap", "cheap", "costly", "costly"]


def test_a_set_gets_no_item_twice_and_a_list_may(replica, tokenizer, grammar):
    class Lists(pydantic.BaseModel):
        größen: set[str] = pydantic.Field(min_length=4)
        numbers: set[int] = pydantic.Field(min_length=3)
        plain: list[str] = pydantic.Field(min_length=2)

    guide = {"grammar": grammar(json_schema=json.dumps(Lists.model_json_schema()))}
    liked = dict(zip(b'"],1[a', range(100, 0, -15), strict=False))
    (answer,) = replica.run(order([1], 99, guide=guide, logit_bias=liked, temperature=0))
    assert answer.tokens[-1] == END
    strings, numbers, plain = json.loads(tokenizer.decode(answer.tokens)).values()
    assert (len(set(strings)), numbers, plain) == (4, [1, 11, 111], [""] * 2)
    indented = Lists.model_json_schema() | {"x-guidance": {"whitespace_flexible": True}}
    guide, liked = {"grammar": grammar(json_schema=json.dumps(indented))}, liked | {32: 60}
    (spaced,) = replica.run(order([1], 400, guide=guide, logit_bias=liked, temperature=0))
    assert json.loads(tokenizer.decode(spaced.tokens))["numbers"] == numbers
    for kept in 15, 24, 45:
        assert replica.run(answer.continued(kept))[0].tokens == answer.tokens[kept:]


@pytest.mark.parametrize(("size", "window"), [(1, 3), (2, 50), (3, 9)])
def test_no_ngram_in_the_window_repeats(replica, model, size, window):
    prompt, liked = [7, 8, 7, 8, 9], {7: 30, 8: 30, 9: 30}
    rule = {"size": size, "window": window, "allowed_ids": [9] * (size == 3)}

    def mask(output):
        recent = (prompt + output)[-window:]
        grams = [recent[at : at + size] for at in range(len(recent) - size + 1)]
        banned = {gram[-1] for gram in grams if gram[:-1] == recent[len(recent) - size + 1 :]}
        banned = torch.tensor([*banned - set(rule["allowed_ids"])], dtype=torch.long)
        return torch.zeros(304).index_fill(0, banned, -torch.inf)

    (answer,) = replica.run(order(prompt, 30, guide={"no_repeat": rule}, logit_bias=liked))
    for each in answer, *replica.run(answer.continued(11)):
        check(model, each, mask=mask)


def test_long_ngrams_are_found_as_short_ones_are():
    rng = random.Random(0)
    for size in [*range(2, 12), 40, 256] * 9:
        recent = rng.choices([0, 1, 2], [size, 1, 1], k=rng.randrange(1, 99)) * rng.randint(1, 9)
        ends = range(size - 1, len(recent))
        expected = [recent[at] for at in ends if recent[at - size + 1 : at] == recent[1 - size :]]
        assert repeating(np.array(recent, np.int32), NoRepeat(size=size)).tolist() == expected


def test_a_ban_gives_way_to_a_grammar(replica, tokenizer, grammar):
    guide = {"grammar": grammar(regex="[ab]{4}"), "no_repeat": {"size": 1, "window": 9}}
    (answer,) = replica.run(order([1], 9, guide=guide))
    assert re.fullmatch("(ab|ba)[ab]{2}", tokenizer.decode(answer.tokens))


def test_a_budget_ends_the_reasoning_once(replica, grammar):
    def run(budget, is_open, bias, **more):
        guide = {"thinking": THINKING | {"open": is_open}, "thinking_budget": budget, **more}
        (answer,) = replica.run(order([1], 7, guide=guide, logit_bias=bias))
        assert replica.run(answer.continued(4))[0].tokens == answer.tokens[4:]
        return answer.tokens

    assert run(3, True, {65: 100}) == [65, 65, 65, 10, THOUGHT, 65, 65]
    assert run(0, True, {65: 100}) == [10, THOUGHT, *[65] * 5]
    assert run(2, True, {10: 100}) == [10, 10, THOUGHT, *[10] * 4]
    assert run(1, False, {THINK: 100}) == [THINK, THINK, 10, THOUGHT, *[THINK] * 3]
    assert run(1, False, {65: 100}) == [65] * 7
    assert run(1, True, {THOUGHT: 100}) == [THOUGHT] * 7
    # The budget ends inside a character, which is first completed.
    framed = grammar(lark='start: /(?s:.*)/ </think> "A"')
    tokens = run(1, True, {0xC3: 100, 0xA9: 90}, grammar=framed)
    assert tokens == [0xC3, 0xA9, 10, THOUGHT, 65, END]


def test_processors_see_every_token_and_fail_alone(folder, grammar, monkeypatch):
    def counting(params):
        step = int(params["step"])

        def process(prompt, output, logits):
            logits[[*prompt, *output][-1] + step] = 1000
            assert step != 2 or len(output) < 2, "too long"

        return process

    monkeypatch.setattr(library, "_installed", lambda: {"count": counting})

    def counted(params, **guide):
        processors = [{"name": "count", "params_json": json.dumps(params)}]
        return order([96], 4, guide={"processors": processors, **guide})

    free, bound, broken, refused = start(folder).run(
        counted({"step": 1}),
        counted({"step": 1}, grammar=grammar(regex="[a-z]xp[a-z]")),
        counted({"step": 2}),
        counted({}),
        may_fail=True,
    )
    assert (bytes(free.tokens), bytes(bound.tokens)) == (b"abcd", b"axpq")
    assert (broken.tokens, broken.ended.reason) == ([98, 100], pb.END_REASON_GUIDE_FAILED)
    assert "count failed: AssertionError: too long" in broken.ended.message
    assert "count refused its parameters: 'step'" in refused.ended.message
