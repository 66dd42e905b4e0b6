"""A real detokenizer and scheduler before a fake worker: who is blamed for a silence."""

import asyncio
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager

import grpc
import pytest

from radixmesh import links
from radixmesh.mesh.v1 import scheduler_pb2 as pb
from radixmesh.mesh.v1.common_pb2 import Hello
from radixmesh.mesh.v1.detokenizer_pb2 import TextOrders, TextSequence
from radixmesh.mesh.v1.detokenizer_pb2_grpc import (
    DetokenizerStub,
    add_DetokenizerServicer_to_server,
)
from radixmesh.mesh.v1.scheduler_pb2_grpc import add_SchedulerServicer_to_server
from radixmesh.mesh.v1.worker_pb2 import Fault, Results
from radixmesh.mesh.v1.worker_pb2_grpc import add_WorkerServicer_to_server
from radixmesh.prefixes import CachedPrefixes
from radixmesh.services.detokenizer import text
from radixmesh.services.detokenizer.main import Detokenizer
from radixmesh.services.scheduler import core
from radixmesh.services.scheduler.main import Service
from radixmesh.settings import Settings
from tests.faults.simulator import PIECES
from tests.scheduler.fake_worker import MODEL, FakeWorker, capacity
from tests.scheduler.simulator import order

TIMEOUT = 0.3


@pytest.fixture(autouse=True)
def _quick_beats(monkeypatch):
    monkeypatch.setattr(links, "BEAT_SECONDS", 0.02)


class Worker:
    def __init__(self, step_seconds=0, fault=None):
        self.step_seconds, self.fault = step_seconds, fault

    async def Link(self, frames, context):
        worker, outbox = FakeWorker(capacity()), links.Outbox()

        async def work():
            await asyncio.sleep(self.step_seconds)
            outbox.put(
                Results(hello=Hello(protocol=links.PROTOCOL, model=MODEL, capacity=capacity()))
            )
            async for frame in frames:
                for plan in frame.plans:
                    await asyncio.sleep(self.step_seconds)
                    results = Results(results=[worker.run(plan)])
                    outbox.put(Results(faults=[self.fault]) if self.fault else results)

        await links.until_first_ends(work(), outbox.pump(context.write), outbox.beat(Results))


@asynccontextmanager
async def replica(worker):
    """Gives what dials its detokenizer."""
    async with AsyncExitStack() as stack, asyncio.timeout(60):
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        settings = Settings(freeze_timeout=TIMEOUT, worker_address=f"unix:{folder}/w")
        onward = await stack.enter_async_context(links.dial(f"unix:{folder}/s"))
        for name, add, service in [
            ("w", add_WorkerServicer_to_server, worker),
            ("s", add_SchedulerServicer_to_server, scheduler := Service(settings)),
            ("d", add_DetokenizerServicer_to_server, Detokenizer(PIECES, onward, TIMEOUT)),
        ]:
            listening = links.listen(f"unix:{folder}/{name}", lambda s, a=add, o=service: a(o, s))
            await stack.enter_async_context(listening)
        stack.callback(asyncio.create_task(scheduler.keep_worker()).cancel)
        yield DetokenizerStub(await stack.enter_async_context(links.dial(f"unix:{folder}/d")))


async def ask(stub, orders, enough, on_greeting=lambda: None):
    """The first frame that is `enough`, on a new link."""
    call, frames = stub.Link(wait_for_ready=True), []
    inbox = links.Inbox("detokenizer", call, TIMEOUT)

    async def follow():
        await inbox.greeting()
        on_greeting()
        await call.write(orders)
        while not enough(frame := await anext(inbox)):
            pass
        frames.append(frame)

    await call.write(TextOrders(hello=Hello(protocol=links.PROTOCOL)))
    try:
        await inbox.guard(follow())
    finally:
        call.cancel()
    return frames[0]


async def generate(stub, sequence, on_greeting=lambda: None):
    def has_ended(frame):
        return frame.chunks and frame.chunks[-1].HasField("ended")

    orders = TextOrders(submits=[TextSequence(sequence=sequence)])
    return (await ask(stub, orders, has_ended, on_greeting)).chunks[-1].ended


def test_a_slow_start_and_a_slow_step_are_no_freeze():
    async def run():
        async with replica(Worker(step_seconds=3 * TIMEOUT)) as stub:
            assert (await generate(stub, order(2, [1], 1))).reason == pb.END_REASON_LENGTH

    asyncio.run(run())


@pytest.mark.parametrize(
    ("service", "frame"),
    [("worker", "Results"), ("scheduler", "Updates"), ("detokenizer", "TextUpdates")],
)
def test_only_the_silent_service_is_blamed(monkeypatch, caplog, service, frame):
    put = links.Outbox.put

    def silence():
        monkeypatch.setattr(
            links.Outbox, "put", lambda box, one: type(one).__name__ == frame or put(box, one)
        )

    async def run():
        async with replica(Worker()) as stub:
            with pytest.raises((links.SilenceError, grpc.aio.AioRpcError)) as raised:
                await ask(stub, TextOrders(), lambda _: False, silence)
        return str(raised.value) + caplog.text

    said = asyncio.run(run())
    names = ["worker", "scheduler", "detokenizer"]
    assert [name for name in names if f"the {name} was silent" in said] == [service]


def test_a_long_replay_through_stop_patterns_lets_the_heart_beat(monkeypatch):
    beats, screened = [], []
    beat = links.Outbox.beat
    monkeypatch.setattr(
        links.Outbox, "beat", lambda box, empty: beat(box, lambda: beats.append(1) or empty())
    )

    def screen(stops, new):
        time.sleep(0.002)
        screened.append(len(beats))
        return new

    monkeypatch.setattr(text.Stops, "screen", screen)
    submit = TextSequence(sequence=order(2, [1], 101, [1] * 100), options={"stop_patterns": ["x"]})

    async def run():
        async with replica(Worker()) as stub:
            await ask(stub, TextOrders(submits=[submit]), lambda frame: frame.chunks)

    asyncio.run(run())
    assert screened[0] < screened[99]


def test_the_last_words_of_an_epoch_reach_the_gateway():
    async def run():
        async with replica(Worker(fault=Fault(message="no"))) as stub:
            return [(await generate(stub, order(2, [1], interruptions=n))).reason for n in range(3)]

    assert asyncio.run(run()) == [pb.END_REASON_INTERRUPTED] * 2 + [pb.END_REASON_CRASHED]


@pytest.mark.parametrize(
    ("service", "owner", "name"),
    [("scheduler", core, "needs_extras"), ("detokenizer", text.TextStream, "feed")],
)
def test_a_request_on_which_a_service_fails_is_ended(monkeypatch, service, owner, name):
    async def run():
        async with replica(Worker()) as stub:
            with monkeypatch.context() as patch:
                patch.setattr(owner, name, lambda *_: 1 / 0)
                ended = await generate(stub, order(2, [1]))
            assert ended.message == f"the {service} failed on this request"
            assert (await generate(stub, order(2, [1]))).reason == pb.END_REASON_LENGTH

    asyncio.run(run())


def test_prefixes_come_through_the_detokenizer():
    async def run():
        async with replica(Worker()) as stub:
            await generate(stub, order(2, [1] * 40))
            orders = TextOrders(commands=[{"id": 7, "kind": pb.COMMAND_KIND_PREFIXES}])
            return (await ask(stub, orders, lambda frame: frame.replies)).replies[0]

    reply = asyncio.run(run())
    assert (reply.id, reply.stats.generated_tokens) == (7, 4)
    assert CachedPrefixes(reply.prefixes).match(order(4, [1] * 99)) == 32
