"""The worker's end of its link, with this test as the scheduler."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from types import SimpleNamespace

import grpc
import pytest

from radixmesh.arrays import ADVANCE, pack, unpack
from radixmesh.links import PROTOCOL, dial
from radixmesh.mesh.v1.common_pb2 import Hello
from radixmesh.mesh.v1.worker_pb2 import Plan, Plans
from radixmesh.mesh.v1.worker_pb2_grpc import WorkerStub
from radixmesh.ranks import RankLostError
from radixmesh.services.worker import engine
from radixmesh.services.worker.backends.plain import PlainBackend
from radixmesh.services.worker.feature import Feature
from radixmesh.services.worker.loading import load_engine
from radixmesh.services.worker.main import serve
from radixmesh.services.worker.ranks import leader
from radixmesh.services.worker.watch import StuckError
from radixmesh.settings import Settings
from tests.support.checkpoints import tiny_model
from tests.support.driving import make_plans, shared_prefix_jobs
from tests.support.ports import free_ports


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny_model(vocab_size=300, max_position_embeddings=64).save_pretrained(path)
    return path


@asynccontextmanager
async def worker(folder):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    settings = Settings(str(folder), device="cpu", max_total_tokens=256, worker_address=address)
    task = asyncio.create_task(serve(settings))
    async with dial(address) as channel:
        yield WorkerStub(channel)
    assert not task.done()
    task.cancel()


async def greet(stub, protocol=PROTOCOL):
    call = stub.Link(wait_for_ready=True)
    await call.write(Plans(hello=Hello(protocol=protocol)))
    while not (frame := await call.read()).HasField("hello"):
        pass
    return call, frame.hello


async def read_to_end(call):
    while await call.read() is not grpc.aio.EOF:
        pass


async def generate(call, hello):
    plans = [plan for plan, _ in make_plans(hello.capacity, shared_prefix_jobs(300, [(0, 9)], 6))]
    await call.write(Plans(plans=plans))
    results = []
    while len(results) < len(plans):
        results += (await call.read()).results
    assert [result.step for result in results] == list(range(len(plans)))
    return [unpack(result.tokens).tolist() for result in results]


def test_a_new_link_ends_the_old_one_and_gives_the_same_tokens(folder):
    async def scenario():
        async with worker(folder) as stub:
            old, hello = await greet(stub)
            tokens = await generate(old, hello)
            await old.write(Plans(plans=[Plan(step=6, spans=pack([0, ADVANCE, 1, 1]))] * 20))
            assert await generate(*await greet(stub)) == tokens
            await read_to_end(old)

    asyncio.run(scenario())


def test_a_bad_greeting_or_plan_ends_only_its_link(folder):
    bad_plans = {
        "than it may have drafts": Plan(spans=pack([0, ADVANCE, 2, 2])),
        "outside the pool": Plan(page_writes=pack([0, 0, 16]), spans=pack([0, ADVANCE, 1, 1])),
        "context's limit": Plan(spans=pack([0, 64, 1, 1]), tokens=pack([1])),
    }

    async def scenario():
        async with worker(folder) as stub:
            tokens = await generate(*await greet(stub))
            with pytest.raises(grpc.aio.AioRpcError, match="same version"):
                await greet(stub, PROTOCOL + 1)
            for cause, plan in bad_plans.items():
                call, _ = await greet(stub)
                await call.write(Plans(plans=[plan]))
                with pytest.raises(grpc.aio.AioRpcError, match=cause):
                    await read_to_end(call)
            assert await generate(*await greet(stub)) == tokens

    asyncio.run(scenario())


def test_a_worker_whose_device_never_finishes_says_so_and_exits(folder, monkeypatch):
    monkeypatch.setattr(PlainBackend, "asynchronous", True)
    monkeypatch.setattr(engine._Mark, "reached", lambda mark: False)
    address = f"127.0.0.1:{free_ports(1)[0]}"
    settings = Settings(str(folder), device="cpu", worker_address=address, freeze_timeout=0.3)

    async def scenario():
        serving = asyncio.create_task(serve(settings))
        async with dial(address) as channel:
            call, _ = await greet(WorkerStub(channel))
            await call.write(Plans(plans=[Plan(spans=pack([0, 0, 1, 1]), tokens=pack([1]))]))
            while not (faults := (await call.read()).faults):
                pass
            assert "the device has not finished a step" in faults[0].message
            with pytest.raises(StuckError):
                await serving

    asyncio.run(scenario())


@pytest.mark.parametrize(("kind", "cause"), [(RuntimeError, "halfway"), (RankLostError, "rank 1")])
def test_the_leader_of_ranks_ends_if_a_step_fails_after_its_epoch(folder, monkeypatch, kind, cause):
    """A failed exchange waits for word of the rank that has gone."""
    monkeypatch.setattr(leader, "LOSS_SECONDS", 30)
    address, begun, may_fail = f"127.0.0.1:{free_ports(1)[0]}", threading.Event(), threading.Event()
    settings = Settings(str(folder), device="cpu", max_total_tokens=256, worker_address=address)
    loaded, thread = load_engine(settings), ThreadPoolExecutor(1)

    def launch(plan):
        begun.set()
        may_fail.wait()
        raise kind("halfway")

    async def hear_of_the_rank():
        await asyncio.to_thread(may_fail.wait)
        await asyncio.sleep(0.2 if kind is RankLostError else 30)
        raise RankLostError("rank 1 has gone")

    async def scenario():
        loaded.launch = launch
        worker = leader.Leader(loaded, thread)
        serving = asyncio.create_task(worker.serve(settings, hear_of_the_rank()))
        async with dial(address) as channel:
            call, _ = await greet(WorkerStub(channel))
            await call.write(Plans(plans=[Plan()]))
            await asyncio.to_thread(begun.wait)
            await call.done_writing()
            await read_to_end(call)
            may_fail.set()
            with pytest.raises(kind, match=cause):
                await asyncio.wait_for(serving, 20)

    asyncio.run(scenario())


def test_a_step_that_nobody_collects_is_not_taken_for_a_stuck_one(folder):
    loaded = load_engine(Settings(str(folder), device="cpu", max_total_tokens=256))
    (plan, _), *_ = make_plans(loaded.capacity, shared_prefix_jobs(300, [(0, 5)], 1))
    loaded.launch(plan)
    assert (loaded.in_flight, loaded.oldest()) == (1, None)


def test_a_step_is_watched_during_its_launch_and_after_its_epoch(folder, monkeypatch):
    loaded = load_engine(Settings(str(folder), device="cpu", max_total_tokens=256))
    (plan, _), *_ = make_plans(loaded.capacity, shared_prefix_jobs(300, [(0, 5)], 1))
    device, seen = SimpleNamespace(device=-1, query=lambda: False), []

    class Drafting(Feature):
        def revise(self, plan, jumps):
            with monkeypatch.context() as patch:
                patch.setattr(loaded, "_stream", device)
                seen.append(loaded.oldest())
            return jumps

    monkeypatch.setattr(loaded, "_features", [Drafting()])
    loaded.launch(plan)
    assert [tokens for _, tokens in seen] == [loaded.capacity.max_feed_tokens]
    with monkeypatch.context() as patch:
        patch.setattr("radixmesh.services.worker.engine._Mark.reached", lambda mark: False)
        before = loaded.oldest()
        loaded.reset()
        assert (loaded.in_flight, loaded.oldest()) == (0, before) != (0, None)
    assert loaded.oldest() is None
