import random
from array import array
from collections import Counter
from zlib import crc32

import pytest

from radixmesh import prefixes
from radixmesh.arrays import pack
from radixmesh.mesh.v1.scheduler_pb2 import Prefixes, Sequence, Stats
from radixmesh.services.gateway.routing import Router

BLOCK = 16
IDLE = Counter()


def order(tokens, **fields):
    return Sequence(prompt=pack(tokens), **fields)


def report(*orders):
    digests = array("I")
    for each in orders:
        prefixes.extend(digests, crc32(prefixes.scope(each)), each.prompt, 0, BLOCK)
    return Prefixes(block_tokens=BLOCK, digests=digests.tobytes())


def router_of(names):
    router = Router()
    router.use(names)
    for name in names:
        router.report_prefixes(name, report())
    return router


def test_the_longest_cached_prefix_wins_until_its_replica_is_too_busy():
    router, chat = router_of("ab"), order(range(200))
    router.report_prefixes("a", report(order(range(32))))
    router.report_prefixes("b", report(order(range(96))))
    assert router.choose(chat, {"a": 8, "b": 12}) == "b"
    assert router.choose(chat, {"a": 8, "b": 24}) == "a"


def test_an_adapter_goes_where_its_prefix_is_or_else_where_it_went_last():
    router = router_of("ab")
    one, other = ({"adapter": {"content_id": id}} for id in "12")
    router.report_prefixes("b", report(order(range(96), **one)))
    assert router.choose(order(range(96), **other), {"a": 0, "b": 1}) == "a"
    assert router.choose(order(range(96), **one), {"a": 0, "b": 1}) == "b"
    assert router.choose(order([7], **one), {"a": 0, "b": 1}) == "b"
    assert router.choose(order([7], **one), {"a": 0, "b": 9}) == "a"


def test_another_tenants_prefix_draws_nothing():
    router = router_of("ab")
    router.report_prefixes("b", report(order(range(96), tenant="blue")))
    assert router.choose(order(range(96), tenant="red"), {"a": 0, "b": 1}) == "a"


@pytest.mark.parametrize("stats", [Stats(running=3, waiting=2), Stats(waiting_tokens=8192)])
def test_other_gateways_sequences_and_queued_prompts_are_load(stats):
    router = router_of("ab")
    router.report_load("a", stats, own_sequences=1)
    router.report_load("b", Stats(running=2), own_sequences=2)
    assert router.choose(order([1]), {"a": 1, "b": 2}) == "b"


def test_a_prompt_counts_as_cached_for_one_report_that_lacks_it():
    router, chat = router_of("ab"), order(range(64))
    assert router.choose(chat, {"a": 1, "b": 0}) == "b"
    router.report_prefixes("b", report())
    assert router.choose(chat, {"a": 0, "b": 1}) == "b"
    for _ in range(2):
        router.report_prefixes("b", report())
    assert router.choose(chat, {"a": 0, "b": 1}) == "a"


def test_a_newcomer_takes_no_chat_from_an_idle_replica():
    router = router_of("a")
    chats = [order([number] * 64) for number in range(100)]
    assert {router.choose(chat, IDLE) for chat in chats} == {"a"}
    router.use("ab")
    assert {router.choose(chat, IDLE) for chat in chats[:20]} == {"a"}


@pytest.mark.parametrize("seed", range(24))
def test_chats_with_one_system_prompt_stay_with_their_cache_and_spread(seed):
    rng = random.Random(seed)
    names, at_once = "abcd"[: rng.randint(2, 4)], rng.choice([1, 4, 32])
    router, system = router_of(names), [1] * rng.choice([0, 64, 512])
    histories = [[*system] for _ in range(48)]
    served = {name: prefixes.CachedPrefixes(report()) for name in [*names, "shared"]}
    running, shares, hits = [], Counter(), Counter()
    for history in rng.sample(histories * 6, 6 * len(histories)):
        history += rng.choices(range(1000), k=rng.randint(32, 96))
        name = router.choose(chat := order(history), Counter(running))
        running = [*running, name][1 - at_once :] if at_once > 1 else []
        shares[name] += 1
        for cache, kind in (served[name], "routed"), (served["shared"], "shared"):
            hits[kind] += cache.match(chat)
            cache.expect(chat)
        hits["all"] += len(history)
    assert hits["routed"] >= hits["shared"] - 0.1 * hits["all"]
    assert max(shares.values()) <= 1.5 * shares.total() / len(names)
