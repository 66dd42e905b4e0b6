"""What windows and snapshots reuse and hold. The rig checks every token, window and state."""

import random
from unittest.mock import patch

import pytest

from radixmesh.arrays import unpack
from radixmesh.services.scheduler.companions import Shelf
from radixmesh.services.scheduler.pages import LeakError
from tests.scheduler.fake_worker import VOCABULARY, capacity
from tests.scheduler.simulator import Rig, order

WINDOWS = {"window": 9, "num_window_pages": 40}
STATES = {"num_states": 8 + 1 + 24}
EACH_KIND = pytest.mark.parametrize(
    "kinds", [WINDOWS, STATES, WINDOWS | STATES], ids=["windows", "states", "both"]
)


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def run(rig, prompt, max_tokens=1):
    record = rig.submit(order(len(rig.plans), prompt, max_tokens))
    rig.finish()
    return record


@EACH_KIND
def test_a_repeated_prompt_and_the_next_turn_hit(kinds):
    rig = Rig(capacity(**kinds))
    first = run(rig, text(30), 41)
    assert run(rig, text(30)).cached_tokens == 28
    assert run(rig, text(30) + first.tokens + text(9)).cached_tokens == 68


@EACH_KIND
def test_what_was_once_a_branch_stays_through_long_prompts_and_outputs(kinds):
    rig = Rig(capacity(num_pages=512, **kinds))
    for seed in 1, 2:
        run(rig, text(20) + text(30, seed))
    run(rig, text(400, 3), 400)
    assert run(rig, text(20) + text(30, 4)).cached_tokens == 20


def test_a_hit_needs_a_snapshot_and_the_window_before_it():
    rig = Rig(capacity(window=9, num_window_pages=4, **STATES))
    run(rig, text(30))
    run(rig, text(30, 1))
    assert rig.core.stats().snapshots == 2
    assert run(rig, text(30)).cached_tokens == 0
    assert run(rig, text(30)).cached_tokens == 28


@pytest.mark.parametrize(("own", "misses"), [(0, 1), (10, 2)])
def test_a_burst_waits_for_the_snapshot_of_its_prefix(own, misses):
    rig = Rig(capacity(max_feed_tokens=512, **STATES))
    records = [rig.submit(order(id, text(41) + text(own, id + 1))) for id in range(8)]
    rig.finish()
    assert [record.cached_tokens for record in records] == [0] * misses + [40] * (8 - misses)


def test_cuts_for_snapshots_cost_a_burst_only_one_step():
    rig = Rig(capacity(max_feed_tokens=512, **STATES))
    for id in range(8):
        rig.submit(order(id, text(22, id), 1))
    rig.finish()
    assert [len(unpack(plan.tokens)) for plan in rig.plans] == [8 * 20, 8 * 2]


def test_a_long_prompt_has_snapshots_on_its_way():
    rig = Rig(capacity(num_pages=512, max_feed_tokens=150, **STATES))
    run(rig, text(700))
    assert run(rig, text(650) + [0] * 9).cached_tokens == 600


@pytest.mark.parametrize("pages", [3, 4, 12])
@pytest.mark.parametrize("grammar", ["", "runs"])
def test_a_context_may_be_far_longer_than_the_window_pool(pages, grammar):
    rig = Rig(capacity(num_pages=256, window=9, num_window_pages=pages), busy_seconds=0.0005)
    rig.submit(order(0, text(300), 200, guide={"grammar": grammar} if grammar else None))
    stats = rig.finish()
    assert (stats.preemptions, stats.fed_tokens) == (0, 300)


def test_a_sequence_holds_little_more_than_its_window():
    rig = Rig(capacity(**WINDOWS))
    rig.submit(order(0, text(60), 100))
    rig.step(3)
    for _ in range(80):
        assert rig.core.stats().held_window_pages in (3, 4)
        rig.step()


def test_a_page_costs_the_same_whatever_the_window():
    rig = Rig(capacity(window=100, num_window_pages=60))
    with patch.object(Shelf, "keep", autospec=True, side_effect=Shelf.keep) as keep:
        run(rig, text(60), 100)
    assert 0 < keep.call_count <= 2 * 160 // 4


def test_a_preempted_sequence_goes_on_from_its_latest_snapshot():
    rig = Rig(capacity(num_pages=48, **STATES))
    for id in range(2):
        rig.submit(order(id, text(10, id), 90))
    rig.step(60)
    rig.core._batch.clear()
    stats = rig.finish()
    assert stats.preemptions >= 2
    assert stats.fed_tokens <= 20 + 2 * 4 + 12


def test_a_tenant_gets_its_share_of_the_window_pool():
    rig = Rig(capacity(num_pages=4096, num_slots=32, window=9, num_window_pages=16))
    for id in range(8):
        rig.submit(order(id, text(20, id), 200, tenant="first"))
    rig.step(20)
    late = rig.submit(order(8, text(20, 8), 4, tenant="second"))
    rig.step(12)
    assert late.ended
    assert rig.finish().preemptions


@EACH_KIND
def test_without_the_prefix_cache_nothing_is_kept_cut_or_copied(kinds):
    rig = Rig(capacity(**kinds), disable_radix_cache=True)
    assert [run(rig, text(30), 9).cached_tokens for _ in range(2)] == [0, 0]
    assert not any(plan.state_copies for plan in rig.plans)
    stats = rig.core.stats()
    assert (stats.steps, stats.snapshots, stats.evictable_window_pages) == (18, 0, 0)


@EACH_KIND
def test_a_lost_unit_is_a_leak(kinds):
    rig = Rig(capacity(**kinds))
    rig.core._pool.kinds[0].shelf.take()
    with pytest.raises(LeakError, match=r"1 (windows|snapshots) are held"):
        rig.core.check_for_leaks()
