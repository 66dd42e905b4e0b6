"""What a router learns of a scheduler: its load, and its cached prefixes."""

import random

import pytest

from radixmesh.mesh.v1 import scheduler_pb2 as pb
from radixmesh.prefixes import CachedPrefixes, scope
from radixmesh.services.scheduler import core
from tests.scheduler.fake_worker import capacity
from tests.scheduler.simulator import Rig, order


def listed(rig):
    list(rig.core.list_prefixes(report := pb.Prefixes()))
    return report


def random_orders(rng, count):
    prompts = [[]]
    for id in range(count):
        base = rng.choice(prompts)
        prompts.append(base[: rng.randint(0, 200)] + rng.choices(range(3), k=rng.randint(1, 90)))
        yield order(id, prompts[-1], rng.choice([1, 20]), tenant=rng.choice("aab"))


@pytest.mark.parametrize("page_size", [1, 4, 32])
def test_digests_say_what_the_tree_holds_to_the_block(page_size):
    rig = Rig(capacity(page_size, 1024 // page_size, max_feed_tokens=512))
    orders = list(random_orders(random.Random(page_size), 60))
    for one in orders[::2]:
        rig.submit(one)
    rig.finish()
    report = listed(rig)
    found = list(map(CachedPrefixes(report).match, orders))
    held = [rig.core._pool.tree.match(scope(one), one.prompt).end * page_size for one in orders]
    assert found == [count - count % report.block_tokens for count in held]
    assert len(set(found)) > 3


def test_a_listing_survives_a_changing_tree_and_invents_nothing():
    rig = Rig(capacity(4, 200, max_feed_tokens=512))
    orders, ever = random_orders(random.Random(0), 10_000), set()

    def change():
        rig.submit(next(orders))
        while rig.turn() or rig.in_flight:
            rig.acknowledge()
            ever.update(memoryview(listed(rig).digests).cast("I"))

    for _ in range(30):
        change()
    for _ in rig.core.list_prefixes(report := pb.Prefixes()):
        change()
    assert set() < set(memoryview(report.digests).cast("I")) <= ever


def test_blocks_grow_so_that_a_large_pool_has_few_digests(monkeypatch):
    monkeypatch.setattr(core, "MAX_DIGESTS", 8)
    rig = Rig(capacity(4, 256))
    rig.submit(cached := order(1, [1] * 1000))
    rig.finish()
    assert CachedPrefixes(listed(rig)).match(cached) == 7 * 128


def test_a_routed_prompt_counts_as_cached_for_its_tenant():
    prefixes = CachedPrefixes(listed(Rig(capacity())))
    prefixes.expect(order(1, [1] * 40, tenant="a"))
    assert [prefixes.match(order(2, [1] * 50, tenant=name)) for name in "ab"] == [32, 0]


def test_waiting_tokens_are_those_not_yet_fed():
    rig = Rig(capacity(max_feed_tokens=10))
    for id in range(3):
        rig.submit(order(id, [id] * 25))
    rig.turn()
    assert rig.core.stats().waiting_tokens == 75 - 2 * 10
    assert rig.finish().waiting_tokens == 0
