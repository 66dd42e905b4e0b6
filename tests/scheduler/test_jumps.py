from radixmesh.mesh.v1 import scheduler_pb2 as pb
from radixmesh.mesh.v1.worker_pb2 import Fault
from tests.scheduler.fake_worker import capacity
from tests.scheduler.simulator import Rig, order

GUIDE = {"grammar": "runs"}


def test_a_forced_run_takes_one_step_with_others_planned_behind_it():
    steps = {}
    for disabled in False, True:
        rig = Rig(capacity(max_feed_tokens=64), disable_jump_forward=disabled)
        record = rig.submit(order(1, [5], 200, output=[1], guide=GUIDE))
        steps[disabled] = rig.finish().steps
        assert rig.core.totals.forced_tokens == record.forced > 100
    assert steps[True] == 199
    assert steps[False] < 199 - record.forced + record.forced // 8


def test_a_jump_fills_a_pool_to_its_last_position_with_no_preemption():
    rig = Rig(capacity(num_pages=8))
    rig.submit(order(1, [5], 31, output=[1], guide=GUIDE))
    assert rig.finish().preemptions == 0


def test_the_pages_of_a_jump_serve_the_next_turn():
    rig = Rig(capacity())
    first = rig.submit(order(1, [5], 40, output=[1], guide=GUIDE))
    rig.finish()
    second = rig.submit(order(2, [5, 1, *first.tokens, 7]))
    rig.finish()
    assert second.cached_tokens == 40


def test_a_sequence_whose_preparation_keeps_losing_the_worker_fails():
    for interruptions, reason in (0, pb.END_REASON_INTERRUPTED), (4, pb.END_REASON_CRASHED):
        rig = Rig(capacity())
        record = rig.submit(order(1, [5], guide=GUIDE, interruptions=interruptions))
        rig.core.interrupt(Fault(message="lost"), 0)
        rig.listen()
        assert record.ended.reason == reason
