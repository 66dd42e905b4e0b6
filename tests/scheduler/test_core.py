"""The core's promises, one at a time."""

import math
import random

import pytest

from radixmesh.arrays import ADVANCE, unpack
from radixmesh.mesh.v1 import scheduler_pb2 as pb
from radixmesh.mesh.v1.common_pb2 import ModelInfo
from radixmesh.mesh.v1.worker_pb2 import Result
from radixmesh.services.scheduler.pacing import Pacer
from radixmesh.services.scheduler.sequence import ProtocolError
from tests.scheduler.fake_worker import VOCABULARY, capacity, expected_output
from tests.scheduler.simulator import Rig, order

CPU_MODEL = ModelInfo(device="cpu", vocab_size=VOCABULARY, context_length=4096)


def spans(plan):
    """(start, count, logits) of each span."""
    return [tuple(span[1:]) for span in unpack(plan.spans).reshape(-1, 4).tolist()]


def pages(plan, slot):
    writes = unpack(plan.page_writes).reshape(-1, 3)
    return writes[writes[:, 0] == slot, 2].tolist()


def text(seed, length):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def test_a_chunked_prompt_shares_steps_with_a_running_sequence():
    rig = Rig(capacity(max_feed_tokens=7))
    rig.submit(order(1, [1, 2], max_tokens=3))
    rig.submit(order(2, text(0, 15), max_tokens=2))
    rig.finish()
    advance = (ADVANCE, 1, 1)
    assert [spans(plan) for plan in rig.plans] == [
        [(0, 2, 1), (0, 5, 0)],
        [advance, (5, 7, 0)],
        [advance, (12, 3, 1)],
        [advance],
    ]


@pytest.mark.parametrize("max_tokens", [1, 2, 5])
def test_no_step_runs_past_max_tokens(max_tokens):
    rig = Rig(capacity(), busy_seconds=0.001)
    rig.submit(order(1, [1, 2, 3], max_tokens))
    assert rig.finish().steps == max_tokens


def test_a_burst_shares_page_numbers_in_its_first_step():
    rig = Rig(capacity(max_feed_tokens=512))
    keys = [b"a", b"a", b"a", b"b"]
    records = [rig.submit(order(n, [*text(0, 18), n], cache_key=k)) for n, k in enumerate(keys)]
    rig.finish()
    first, second, third, other = (pages(rig.plans[0], slot) for slot in range(4))
    assert first[:4] == second[:4] == third[:4]
    assert len({first[4], second[4], third[4]}) == 3
    assert not set(other) & {*first, *second, *third}
    assert [record.cached_tokens for record in records] == [0, 16, 16, 0]


@pytest.mark.parametrize(("disabled", "cached"), [(False, [12, 20]), (True, [0, 0])])
def test_prompt_and_output_are_cached_but_the_last_token_is_always_fed(disabled, cached):
    rig = Rig(capacity(), disable_radix_cache=disabled)
    first = rig.submit(order(1, text(0, 16), max_tokens=8))
    rig.finish()
    same = rig.submit(order(2, text(0, 16)))
    next_turn = rig.submit(order(3, text(0, 16) + first.tokens + [1]))
    stats = rig.finish()
    assert [same.cached_tokens, next_turn.cached_tokens] == cached
    assert (stats.evictable_pages == 0) == disabled


def test_a_sequence_may_fill_the_pool_even_beside_its_cached_twin():
    rig = Rig(capacity(num_pages=8))
    for id in range(3):
        record = rig.submit(order(id, text(0, 8), max_tokens=24))
        rig.finish()
        assert len(record.tokens) == 24


def test_pages_are_not_reserved_for_all_of_max_tokens():
    rig = Rig(capacity(num_pages=64, max_feed_tokens=512))
    for id in range(8):
        rig.submit(order(id, [id], max_tokens=255))
    rig.turn()
    assert (rig.core.stats().running, rig.core.stats().held_pages) == (8, 8)


def test_a_small_pool_preempts_but_does_not_thrash():
    rig = Rig(capacity(page_size=16, num_pages=32, num_slots=64, max_feed_tokens=512))
    records = [rig.submit(order(id, text(id, 10), 100, logprobs=True)) for id in range(100)]
    stats = rig.finish()
    assert 0 < stats.preemptions == sum(record.ended.preemptions for record in records) < 15
    assert stats.generated_tokens == 100 * 100
    # Four sequences fit side by side at their full length.
    assert stats.steps < 1.1 * 100 * 100 / 4


def test_a_cancelled_sequence_keeps_its_slot_until_its_steps_are_back():
    rig = Rig(capacity(num_slots=1))
    rig.submit(order(1, [1], 50))
    rig.submit(order(2, [2]))
    rig.step()
    rig.cancel(1)
    rig.step()
    assert len(rig.in_flight) == 1
    assert (rig.core.stats().running, rig.core.stats().held_pages) == (0, 1)
    rig.step()
    assert rig.in_flight[0].admissions
    assert rig.finish().generated_tokens == 1 + 4


def test_a_flush_right_after_a_stop_token_leaves_nothing_cached():
    rig = Rig(capacity())
    stop = expected_output(order(1, text(0, 20)))[:1]
    rig.submit(order(1, text(0, 20), 9, stop_token_ids=stop))
    assert "cannot flush" in rig.flush().error
    rig.step()
    assert rig.in_flight
    assert not rig.flush().error
    again = rig.submit(order(2, text(0, 20)))
    rig.finish()
    assert again.cached_tokens == 0


def test_deadlines_end_running_and_waiting_sequences():
    rig = Rig(capacity(num_slots=1))
    running = rig.submit(order(1, [1], 200, seconds_left=0.25))
    waiting = rig.submit(order(2, [1], 200, seconds_left=0.125))
    patient = rig.submit(order(3, [1], seconds_left=60))
    assert rig.core.wake_time(0) == 0.125
    rig.finish()
    assert running.ended.reason == waiting.ended.reason == pb.END_REASON_DEADLINE
    assert (len(running.tokens), len(waiting.tokens), len(patient.tokens)) == (25, 0, 4)


@pytest.mark.parametrize("bound", [0, 3])
def test_the_queue_is_bounded_but_free_slots_are_used(bound):
    rig = Rig(capacity(num_slots=2), max_queued_requests=bound)
    records = [rig.submit(order(id, [id])) for id in range(8)]
    rig.finish()
    refused = [record.ended.reason == pb.END_REASON_OVERLOADED for record in records]
    assert refused == [False] * (2 + bound) + [True] * (6 - bound)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (order(1, []), "at least one token"),
        (pb.Sequence(id=1, prompt=b"12345", max_tokens=1), "int32"),
        (order(1, [1], 0, output=[1]), "max_tokens is 0"),
        (order(1, [1], 2, output=[1, 1]), "max_tokens is 2"),
        (order(1, [1], 256), "KV pool holds 256"),
        (order(1, [1], 2**32 - 1), "context holds 4096"),
        (order(1, [1, VOCABULARY]), "token ids"),
        (order(1, [1], output=[-1]), "token ids"),
        (order(1, [1], sampling={"temperature": math.nan}), "temperature"),
        (order(1, [1], sampling={"top_p": math.nan}), "top_p"),
        (order(1, [1], sampling={"top_logprobs": 21}), "top_logprobs"),
        (order(1, [1], seconds_left=math.nan), "seconds_left"),
        (order(1, [1], sampling={"min_p": math.nan}), "min_p"),
        (order(1, [1], sampling={"repetition_penalty": -1}), "repetition_penalty"),
        (order(1, [1], sampling={"presence_penalty": math.inf}), "presence_penalty"),
        (order(1, [1], sampling={"frequency_penalty": math.nan}), "frequency_penalty"),
        (order(1, [1], sampling={"logit_bias": {VOCABULARY: 1}}), "logit_bias"),
        (order(1, [1], sampling={"logit_bias": {-1: 1}}), "logit_bias"),
        (order(1, [1], sampling={"logit_bias": {0: -math.inf}}), "logit_bias"),
        (order(1, [1], sampling={"chosen_ids": [1]}), "needs top_logprobs"),
        (order(1, [1], sampling={"chosen_ids": [-1], "top_logprobs": 0}), "chosen_ids"),
        (order(1, [1], sampling={"chosen_ids": [0] * 1025, "top_logprobs": 0}), "at most 1024"),
        (order(1, [1], prompt_logprobs_start=0), "at least 1"),
        (order(1, [1], prompt_embeddings=bytes(8)), "1 floats for each"),
        (order(1, [1], prompt_embeddings=b"\xff" * 4), "finite"),
        (order(1, [1], prompt_embeddings=bytes(4), prompt_logprobs_start=1), "no prompt logprobs"),
    ],
)
def test_a_bad_sequence_is_refused_with_its_cause(bad, cause):
    rig = Rig(capacity())
    refused, good = rig.submit(bad), rig.submit(order(2, [1]))
    rig.finish()
    assert refused.ended.reason == pb.END_REASON_INVALID
    assert cause in refused.ended.message
    assert len(good.tokens) == 4


@pytest.mark.parametrize(
    "result", [Result(step=1, tokens=bytes(4)), Result(step=0), Result(step=0, tokens=bytes(4))]
)
def test_a_result_that_does_not_fit_its_plan_is_an_error(result):
    rig = Rig(capacity())
    rig.submit(order(1, [1], logprobs=True))
    rig.turn()
    with pytest.raises(ProtocolError):
        rig.core.apply(result)


@pytest.mark.parametrize(
    ("busy_seconds", "options", "depth"),
    [
        (0.0001, {}, 6),
        (0.002, {}, 3),
        (0.005, {}, 2),
        (0.2, {}, 2),
        (0.02, {"model": CPU_MODEL}, 2),
        (0.2, {"model": CPU_MODEL}, 1),
        (0.001, {"disable_overlap_schedule": True}, 1),
    ],
)
def test_run_ahead_follows_the_length_of_a_step(busy_seconds, options, depth):
    rig = Rig(capacity(), busy_seconds=busy_seconds, **options)
    rig.submit(order(1, [1], 50))
    rig.step(9)
    assert len(rig.in_flight) == depth


@pytest.mark.parametrize(("on_cpu", "depth"), [(False, 3), (True, 2)])
def test_guides_keep_a_gpu_one_more_step_ahead(on_cpu, depth):
    pacer = Pacer(overlap=True, on_cpu=on_cpu)
    pacer.observe(64, busy_seconds=0.008, guide_seconds=0.003)
    assert pacer.depth == depth


def test_the_first_plan_leaves_at_once_and_the_second_waits_for_the_burst():
    rig = Rig(capacity(), busy_seconds=0.01)
    rig.submit(order(0, [0] * 8))
    rig.finish()
    began = rig.now
    for id in range(1, 5):
        rig.submit(order(id, [id]))
        rig.turn()
        assert len(rig.in_flight) == 1
        rig.now += 0.001
    rig.now = rig.core.wake_time(rig.now)
    assert rig.now - began == pytest.approx(0.005)
    rig.turn()
    assert [len(plan.admissions) for plan in rig.in_flight] == [1, 3]


def test_time_without_work_is_not_the_device_s_idle_time():
    rig = Rig(capacity())
    for id in range(2):
        rig.submit(order(id, [id], max_tokens=3))
        stats = rig.finish()
    assert stats.device_busy_seconds == pytest.approx(6 * 0.01)
    assert stats.device_idle_seconds == pytest.approx(4 * 0.001)
