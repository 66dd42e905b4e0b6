"""Adapters in the scheduler. The fake worker gives wrong tokens for a wrong adapter in a slot."""

from itertools import count

import pytest

from radixmesh.mesh.v1 import scheduler_pb2 as pb
from radixmesh.mesh.v1.worker_pb2 import Fault
from radixmesh.prefixes import CachedPrefixes
from radixmesh.services.scheduler import sequence
from radixmesh.services.scheduler.adapters import Adapter
from tests.scheduler.fake_worker import capacity
from tests.scheduler.simulator import Rig, adapter, order, simulate

LONG = list(range(20)) * 2


def make_rig(slots=2, host=4, **sizes):
    return Rig(capacity(num_adapter_slots=slots, num_host_adapters=host, **sizes))


def step(rig):
    rig.turn()
    while rig.preparing:
        rig.core.take_prepared(rig.preparing.pop(0))
    rig.turn()
    rig.step()


def use(rig, *names):
    """One after another. Returns how often an adapter was copied to the device."""
    before = rig.core.totals.adapter_loads
    for name in names:
        rig.submit(order(0, [1], adapter=adapter(name)))
        rig.finish()
    return rig.core.totals.adapter_loads - before


def test_every_sequence_gets_its_own_adapters_output():
    runs = []
    for seed in range(30):
        print("seed", seed)
        runs.append(simulate(seed, kinds=seed % 4 == 0, adapters=True))
    for total in "preemptions", "cached_tokens", "adapter_loads", "adapter_reads":
        assert sum(getattr(stats, total) for stats in runs) > 30


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (Adapter, "is_idle", property(lambda one: not (one.credit and one.called))),
        (sequence, "scope", lambda order: order.tenant.encode() + order.cache_key),
    ],
)
def test_a_slot_taken_early_or_a_shared_cache_is_caught(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match=r"wrong (tokens|readouts)"):
        [simulate(seed, adapters=True) for seed in range(200)]


@pytest.mark.parametrize(("slots", "host"), [(1, 2), (2, 3), (3, 12)])
def test_no_adapter_starves_while_each_always_has_requests(slots, host):
    rig, ids = make_rig(slots, host), count()
    clients = [(name, 5 + 3 * at) for name in ["", *"123456"] for at in range(3)]
    latest, served = dict.fromkeys(clients), dict.fromkeys(clients, 0)
    for _ in range(400):
        for client, record in latest.items():
            if not (record and record.live):
                served[client] += record is not None
                named = {"adapter": adapter(client[0])} if client[0] else {}
                latest[client] = rig.submit(order(next(ids), [1], client[1], **named))
        step(rig)
    assert min(served.values()) >= 3
    rig.finish()


def test_the_base_model_passes_those_that_wait_for_an_adapter():
    rig = make_rig(slots=1)
    rig.submit(order(0, [1], 100, adapter=adapter("1")))
    step(rig)
    blocked = rig.submit(order(1, [1], adapter=adapter("2")))
    plain = rig.submit(order(2, [1]))
    for _ in range(10):
        step(rig)
    assert (plain.live, blocked.tokens, rig.core.stats().waiting) == (False, [], 1)
    rig.finish()


def test_a_tenants_adapter_does_not_wait_for_anothers_whole_flood():
    rig = make_rig(slots=1, num_slots=4)
    flood = [rig.submit(order(id, [1], 8, adapter=adapter("1"), tenant="a")) for id in range(100)]
    step(rig)
    other = rig.submit(order(100, [1], adapter=adapter("2"), tenant="b"))
    while other.live:
        step(rig)
    assert sum(not record.live for record in flood) <= 8
    rig.finish()


def test_the_least_recently_used_goes_unless_it_is_pinned():
    rig = make_rig(slots=2)
    assert use(rig, "1", "2", "1", "3") == 3
    assert use(rig, "1", "3") == 0
    rig.expect_adapters("123", pinned="13")  # The second pin would leave no slot.
    assert use(rig, "2", "4", "5", "6") == 4
    assert use(rig, "1") == 0


def test_the_cache_and_the_router_go_by_content():
    rig = make_rig()
    rig.worker.files["copy"] = "1"
    named = adapter("1"), pb.Adapter(path="copy", content_id="1"), adapter("2"), None
    orders, cached = [order(0, LONG, adapter=each) for each in named], []
    for each in orders:
        cached.append(rig.submit(each))
        rig.finish()
        if each is orders[0]:
            list(rig.core.list_prefixes(report := pb.Prefixes()))
    assert [record.cached_tokens for record in cached] == [0, 36, 0, 0]
    assert list(map(CachedPrefixes(report).match, orders)) == [32, 32, 0, 0]


def test_changed_files_fail_only_those_that_need_them_read():
    rig = make_rig(slots=1, host=2)
    running = rig.submit(order(0, [1], 30, adapter=adapter("1")))
    step(rig)
    rig.worker.files["1"] = "new"
    replies = rig.read_adapter("1")
    replaced = rig.submit(order(1, [1], adapter=pb.Adapter(path="1", content_id="new")))
    rig.finish()
    assert (replies[0].content_id, len(running.tokens), len(replaced.tokens)) == ("new", 30, 4)
    use(rig, "2", "3")
    late = rig.submit(order(0, [1], adapter=adapter("1")))
    rig.finish()
    assert (late.ended.reason, late.tokens) == (pb.END_REASON_ADAPTER_FAILED, [])


def test_an_adapter_that_kills_the_worker_as_it_is_read_fails_in_the_end():
    reasons = []
    for interruptions in range(5):
        rig = make_rig()
        record = rig.submit(order(0, [1], adapter=adapter("1"), interruptions=interruptions))
        rig.turn()
        rig.core.interrupt(Fault(message="crashed"), 0)
        rig.listen()
        reasons.append(record.ended.reason)
    assert reasons == [pb.END_REASON_INTERRUPTED] * 4 + [pb.END_REASON_CRASHED]


def test_a_replica_without_slots_refuses_adapters():
    rig = Rig(capacity())
    record = rig.submit(order(0, [1], adapter=adapter("1")))
    rig.finish()
    assert "--enable-lora" in record.ended.message
    assert "--enable-lora" in rig.read_adapter("1")[0].error
