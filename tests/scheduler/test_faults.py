"""Suspects and lack of memory, across epochs."""

from radixmesh.arrays import unpack
from radixmesh.links import TRIAL_TOKENS
from radixmesh.mesh.v1 import scheduler_pb2 as pb
from radixmesh.mesh.v1.worker_pb2 import Fault
from radixmesh.services.scheduler.faults import UNLIMITED, Allowance, Lessons
from tests.scheduler.fake_worker import capacity
from tests.scheduler.simulator import Rig, order


def spans(plan):
    return len(unpack(plan.spans)) // 4


def test_a_suspect_runs_alone_for_its_first_tokens_and_then_with_the_others():
    rig = Rig(capacity(), disable_overlap_schedule=True)
    for id in range(3):
        rig.submit(order(id, [id], 30))
    rig.step(2)
    rig.plans.clear()
    rig.submit(order(9, [9], 30, interruptions=2))
    rig.finish()
    assert list(map(spans, rig.plans[: TRIAL_TOKENS + 1])) == [1] * TRIAL_TOKENS + [4]


def test_a_worker_that_goes_without_a_word_fails_a_suspect_only_at_its_fifth_interruption():
    def reasons(interruptions, steps):
        rig = Rig(capacity(), disable_overlap_schedule=True)
        records = [rig.submit(order(id, [id], 30, interruptions=interruptions)) for id in (0, 1)]
        rig.turn()
        rig.step(steps)
        rig.core.interrupt(None, rig.now)
        rig.listen()
        return [record.ended and record.ended.reason for record in records]

    interrupted, crashed = pb.END_REASON_INTERRUPTED, pb.END_REASON_CRASHED
    assert reasons(3, steps=0) == [interrupted, None]
    assert reasons(4, steps=0) == [crashed, None]
    assert reasons(4, steps=2 * TRIAL_TOKENS + 1) == [interrupted, interrupted]


def test_a_shortage_passes_ever_more_slowly_if_it_returns():
    allowance = Allowance(2)
    allowance.shrink(100, now=0)
    assert [allowance.at(now) for now in (1, 6, 11)] == [50, 100, 200]
    allowance.shrink(100, now=11)
    assert [allowance.at(now) for now in (17, 22)] == [50, 100]
    assert allowance.at(1e6) >= UNLIMITED


def test_an_encoder_that_is_short_of_memory_fails_only_the_prompt_that_never_fits():
    size, lessons = capacity(64, 8, 8, 64), Lessons()
    size.whole_prompts = True
    pending = {id: order(id, [1] * length, 0) for id, length in enumerate([20, 40, 5, 30])}
    reasons = {}
    while pending:
        rig = Rig(size, lessons=lessons)
        records = [rig.submit(one) for one in pending.values()]
        rig.now = 1
        rig.turn()
        while rig.in_flight and len(unpack(rig.in_flight[0].tokens)) <= 32:
            rig.step()
        if rig.in_flight:
            rig.core.interrupt(Fault(out_of_memory=True, step=rig.in_flight[0].step), rig.now)
            rig.listen()
        for record in filter(lambda each: each.ended, records):
            if record.ended.reason == pb.END_REASON_INTERRUPTED:
                record.order.interruptions += 1
            else:
                reasons[pending.pop(record.order.id).id] = record.ended.reason
    assert reasons == dict.fromkeys(range(4), pb.END_REASON_LENGTH) | {1: pb.END_REASON_CRASHED}
