"""The order in which waiting sequences start."""

import itertools

import pytest

from radixmesh.services.scheduler.waiting import PATIENCE, WINDOW
from tests.scheduler.fake_worker import capacity
from tests.scheduler.simulator import POLICIES, Rig, order

A, B, C = [1] * 4, [2] * 4, [3] * 4


def starts(policy, shapes, **flags):
    """Indices of `shapes`, (prompt, max_tokens) each, as they start with A+B+C and B cached."""
    rig = Rig(
        capacity(num_pages=1024, num_slots=512, max_feed_tokens=4096),
        schedule_policy=policy,
        **flags,
    )
    rig.submit(order(1000, A + B + C, 1))
    rig.submit(order(1001, B, 1))
    rig.finish()
    rig.plans.clear()
    for id, (prompt, max_tokens) in enumerate(shapes):
        rig.submit(order(id, [*prompt, 9], max_tokens, seed=id))
    rig.finish()
    return [admission.sampling.seed for plan in rig.plans for admission in plan.admissions]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("fcfs", [0, 1, 2, 3, 4, 5]),
        ("lpm", [4, 3, 1, 2, 5, 0]),
        ("dfs-weight", [4, 3, 2, 1, 5, 0]),
        ("lof", [2, 5, 0, 3, 1, 4]),
    ],
)
def test_order(policy, expected):
    shapes = [(C, 3), (B, 1), (A, 9), (A + B, 3), (A + B + C, 1), (B, 5)]
    assert starts(policy, shapes) == expected


def test_dfs_weight_prefers_many_waiters_to_a_long_prefix():
    assert starts("dfs-weight", [(A + B + C, 1), (B, 1), (B, 1)]) == [1, 2, 0]


def test_the_random_order_follows_the_seed():
    first, again, other = (starts("random", [(C, 1)] * 10, random_seed=n) for n in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("policy", POLICIES)
def test_a_queue_longer_than_the_window_starts_in_one_step(policy):
    count = 2 * WINDOW + 5
    assert sorted(starts(policy, [(A, 1)] * count)) == list(range(count))


@pytest.mark.parametrize("policy", POLICIES)
def test_a_flood_of_favourites_starves_nobody(policy):
    """The victim has no cached prefix and the shortest output, and needs nearly the whole pool."""
    rig = Rig(capacity(num_pages=32, num_slots=4), schedule_policy=policy)
    ids = itertools.count(1)
    rig.submit(order(next(ids), A * 3, 4))
    rig.step()
    victim = rig.submit(order(0, C * 30, 1))
    while victim.live:
        while rig.core.stats().waiting < 30:
            rig.submit(order(next(ids), A * 3, 4))
        rig.step()
        assert sum(bool(record.tokens) for record in rig.records) <= PATIENCE + 2 + 4
    assert len(victim.tokens) == 1
