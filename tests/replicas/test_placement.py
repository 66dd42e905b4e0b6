"""Which processes there are, where they listen, and who has replaced whom."""

import asyncio
import threading

import pytest

from radixmesh import members, startup
from radixmesh.cli import layout, placement
from radixmesh.errors import StartupError
from radixmesh.metrics import process
from radixmesh.settings import Settings
from radixmesh.v1alpha.admin_pb2 import Member
from tests.support.redis_server import RedisServer


def workers_get(variable, environment, **settings):
    places = layout.places(Settings(**settings), "/sockets", environment)
    return [place.environment.get(variable) for place in places if place.service == "worker"]


@pytest.mark.parametrize(
    ("visible", "wanted"), [("3, 1,0", ["3", "1"]), ("0,0", ["0", "0"]), ("", ["", ""])]
)
def test_each_worker_gets_one_of_the_visible_gpus(visible, wanted):
    variable = "CUDA_VISIBLE_DEVICES"
    assert workers_get(variable, {variable: visible}, dp_size=2) == wanted
    assert workers_get(variable, {variable: visible}) == [visible]


def test_too_few_gpus_are_refused_and_do_not_matter_on_a_cpu():
    environment = {"CUDA_VISIBLE_DEVICES": "0"}
    with pytest.raises(StartupError, match="--dp-size 2 needs as many GPUs"):
        workers_get("", environment, dp_size=2)
    assert workers_get("OMP_NUM_THREADS", environment, dp_size=64, device="cpu")[0].isdigit()


def test_addresses_are_the_known_ones_or_found_through_redis():
    known = placement.with_addresses("scheduler", Settings(worker_address="unix:/w"))
    assert (known.scheduler_address, known.worker_address) == ("127.0.0.1:30004", "unix:/w")
    found = placement.with_addresses("scheduler", Settings(redis_url="unix:///redis"))
    assert (found.scheduler_address[:10], found.worker_address) == ("127.0.0.1:", "")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (Settings(replica="a"), "needs --redis-url"),
        (Settings(worker_address="a:1,b:1"), "only one"),
    ],
)
def test_what_a_service_could_not_follow_is_refused(settings, cause):
    with pytest.raises(StartupError, match=cause):
        placement.with_addresses("scheduler", settings)


def test_a_process_is_replaced_once_a_later_one_in_its_place_has_started():
    def worker(pid, state, replica="a"):
        return Member(service="worker", pid=pid, started_at=pid, state=state, replica=replica)

    listed = [
        worker(1, "ready"),
        worker(2, "ready"),
        worker(3, "starting"),
        worker(0, "ready", "b"),
    ]
    assert {member.pid for member in members.current(listed)} == {0, 2, 3}


@pytest.mark.parametrize("address", ["unix:/w", "127.0.0.1:1", "[::1]:1", "worker-1:1"])
def test_another_hosts_local_address_is_not_dialled(address):
    assert members.can_be_dialled(Member(host=members.HOST, address=address))
    elsewhere = Member(host=f"not {members.HOST}", address=address)
    assert members.can_be_dialled(elsewhere) == (address == "worker-1:1")


def test_a_service_announces_its_address_and_is_ready_only_once_redis_answers(monkeypatch):
    redis, asked = RedisServer(), []
    settings = Settings(redis_url=redis.url, tokenizer_address="0.0.0.0:1", freeze_timeout=0.5)
    monkeypatch.setattr(placement, "_advertised", lambda *_: asked.append(1) or "10.1.2.3:1")
    monkeypatch.setattr(startup, "settled", threading.Event())
    monkeypatch.setattr(process, "unlisted", False)

    async def serve(_):
        startup.settled.set()
        await asyncio.sleep(0.3)
        assert process.unlisted
        assert not asked
        with redis:
            while process.unlisted:
                await asyncio.sleep(0.05)
            await (roster := members.Roster(settings)).refresh()
        assert [(each.state, each.address) for each in roster.members] == [("ready", "10.1.2.3:1")]

    asyncio.run(placement.Listed("tokenizer", settings).run(serve, asyncio.Event()))
