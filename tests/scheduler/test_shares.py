"""Tenants: their shares of tokens, slots, pages and queue, their priorities and their caches."""

import itertools
import random

import pytest

from radixmesh.mesh.v1 import scheduler_pb2 as pb
from tests.scheduler.fake_worker import VOCABULARY, capacity
from tests.scheduler.simulator import Rig, order


class Load:
    """Keeps a number of sequences of one tenant in the scheduler, each with a new prompt."""

    ids = itertools.count()

    def __init__(self, rig, tenant, count, prompt=8, output=20, weight=1):
        self.rig, self.count, self.shape = rig, count, (prompt, output)
        self.fields = {"tenant": tenant, "weight": weight}
        self.rng, self.live, self.records = random.Random(tenant), [], []

    def submit(self):
        prompt = self.rng.choices(range(VOCABULARY), k=self.shape[0])
        self.records.append(
            self.rig.submit(order(next(self.ids), prompt, self.shape[1], **self.fields))
        )
        return self.records[-1]

    def top_up(self):
        self.live = [record for record in self.live if record.live]
        self.live += [self.submit() for _ in range(self.count - len(self.live))]

    @property
    def tokens(self):
        return sum(self.shape[0] + len(each.tokens) for each in self.records if each.tokens)


def run(rig, loads, steps):
    for _ in range(steps):
        for load in loads:
            load.top_up()
        rig.step()


BOTTLENECKS = {
    "slots": (capacity(num_pages=1024, max_feed_tokens=256), 8, 20),
    "one slot": (capacity(num_slots=1), 8, 6),
    "pages": (capacity(num_pages=120, num_slots=64, max_feed_tokens=256), 20, 20),
    "feeding": (capacity(num_pages=1024, num_slots=64), 50, 1),
}


@pytest.mark.parametrize("bottleneck", BOTTLENECKS)
@pytest.mark.parametrize("weight", [1, 3])
def test_tokens_follow_the_weights_however_many_requests_each_sends(bottleneck, weight):
    size, *shape = BOTTLENECKS[bottleneck]
    rig = Rig(size)
    flood, other = Load(rig, "flood", 100, *shape), Load(rig, "other", 20, *shape, weight)
    run(rig, [flood, other], 400)
    assert other.tokens / flood.tokens == pytest.approx(weight, rel=0.2)
    assert rig.core.stats().preemptions < len(flood.records + other.records) / 10


def test_a_tenant_earns_no_credit_while_it_is_away_or_asks_for_little():
    rig = Rig(BOTTLENECKS["feeding"][0])
    early, late = Load(rig, "early", 20, 50, 1), Load(rig, "late", 20, 50, 1)
    rig.submit(order(10**9, [1], 1000, tenant="late"))
    run(rig, [early], 200)
    before = early.tokens
    run(rig, [early, late], 100)
    assert late.tokens / (early.tokens - before) == pytest.approx(1, rel=0.2)


@pytest.mark.parametrize(
    ("size", "prompt", "output"),
    [
        (capacity(num_pages=1024), 8, 300),
        (capacity(num_pages=200, num_slots=64), 40, 100),
        (capacity(num_pages=4096, num_slots=64), 1000, 1),
    ],
    ids=["slots", "pages", "feeding"],
)
@pytest.mark.parametrize("weight", [1, 0.01])
def test_a_newcomer_starts_at_once_under_a_flood(size, prompt, output, weight):
    rig = Rig(size)
    flood, other = Load(rig, "flood", 80, prompt, output), Load(rig, "other", 0, 24, 3, weight)
    run(rig, [flood], 60)
    for _ in range(5):
        record = other.submit()
        # One step is in flight, one gives its slot back, and one feeds it.
        run(rig, [flood], 4)
        assert record.tokens
        run(rig, [flood], 10)
    for record in flood.live:
        rig.cancel(record.order.id)
    rig.finish()


def test_a_burst_within_its_share_starts_together():
    rig = Rig(capacity(num_pages=1024, max_feed_tokens=256))
    flood, other = Load(rig, "flood", 40, 8, 300), Load(rig, "other", 6, 8, 50)
    run(rig, [flood], 10)
    run(rig, [flood, other], 4)
    assert [bool(record.tokens) for record in other.records] == [True] * 4 + [False] * 2


def test_a_full_queue_still_has_places_for_another_tenant_and_for_what_was_accepted():
    rig = Rig(capacity(num_slots=2), max_queued_requests=10)

    def accepted(first, **fields):
        records = [rig.submit(order(first + id, [1], 9, **fields)) for id in range(30)]
        rig.listen()
        assert {each.ended.reason for each in records if each.ended} <= {pb.END_REASON_OVERLOADED}
        return sum(record.live for record in records)

    assert accepted(0, tenant="flood") == 12
    assert accepted(100, tenant="other", weight=3) == 9
    assert accepted(200, tenant="flood") == 0
    assert accepted(300, tenant="flood", continued=True) == 30
    rig.finish()


def test_priority_orders_one_tenant_and_gains_nothing_on_another():
    rig = Rig(capacity(num_slots=1))
    shapes = [("a", 0), ("a", 9), ("a", -1), ("a", 9), ("b", -5)]
    for id, (tenant, priority) in enumerate(shapes):
        rig.submit(order(id, [id], seed=id, tenant=tenant, priority=priority))
    rig.finish()
    starts = [admission.sampling.seed for plan in rig.plans for admission in plan.admissions]
    assert starts == [1, 4, 3, 0, 2]


def test_the_lowest_priority_gives_way_when_the_pool_fills():
    rig = Rig(capacity(num_pages=24))
    low = rig.submit(order(0, [1], 80))
    rig.step()
    high = rig.submit(order(1, [2], 80, priority=1))
    rig.finish()
    assert (low.ended.preemptions, high.ended.preemptions) == (1, 0)


@pytest.mark.parametrize("extras", [{}, {"min_tokens": 1}])
def test_no_tenant_hits_the_cache_of_another(extras):
    rig, hits = Rig(capacity()), []
    scopes = [("a", b"bc"), ("ab", b"c"), ("", b"1:abc"), ("A", b"bc"), ("a", b"bc")]
    for id, (tenant, key) in enumerate(scopes):
        record = rig.submit(order(id, [1] * 9, tenant=tenant, cache_key=key, **extras))
        rig.finish()
        hits.append(record.cached_tokens)
    assert hits == [0, 0, 0, 0, 8]


@pytest.mark.parametrize("weight", [-1, 1e-9, 1e9, float("nan")])
def test_a_weight_out_of_range_is_refused(weight):
    rig = Rig(capacity())
    record = rig.submit(order(1, [1], weight=weight))
    rig.finish()
    assert "weight must be from 0.001 to 1000" in record.ended.message
