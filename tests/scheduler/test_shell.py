"""The service over real sockets, between a client and a fake worker."""

import asyncio
import tempfile
from contextlib import asynccontextmanager, suppress

import grpc
import pytest

from radixmesh.arrays import pack
from radixmesh.errors import StartupError
from radixmesh.links import PROTOCOL, Inbox, dial, listen
from radixmesh.mesh.v1 import scheduler_pb2 as pb
from radixmesh.mesh.v1 import scheduler_pb2_grpc, worker_pb2_grpc
from radixmesh.mesh.v1.common_pb2 import Hello
from radixmesh.mesh.v1.worker_pb2 import Results
from radixmesh.services.scheduler import main
from radixmesh.settings import Settings
from tests.scheduler.fake_worker import MODEL, FakeWorker, capacity, expected_output
from tests.scheduler.simulator import Record, hear, order

CAPACITY = capacity(num_pages=1024)


class WorkerService(worker_pb2_grpc.WorkerServicer):
    def __init__(self, protocol=PROTOCOL, refuses=False):
        self.protocol = protocol
        self.refuses = refuses
        self.epochs = 0
        self.running = asyncio.Event()
        self.running.set()
        self.spoil_next = False

    async def Link(self, frames, context):
        self.epochs += 1
        worker = FakeWorker(CAPACITY)
        async for frame in frames:
            if frame.HasField("hello"):
                if self.refuses:
                    await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "same version, please")
                yield Results(hello=Hello(protocol=self.protocol, model=MODEL, capacity=CAPACITY))
            for plan in frame.plans:
                await self.running.wait()
                result = worker.run(plan)
                if self.spoil_next:
                    self.spoil_next, result.tokens = False, b""
                yield Results(results=[result])

    def listen(self, settings):
        return listen(
            settings.worker_address,
            lambda server: worker_pb2_grpc.add_WorkerServicer_to_server(self, server),
        )


class Link:
    def __init__(self, channel):
        self.call = scheduler_pb2_grpc.SchedulerStub(channel).Link(wait_for_ready=True)
        self.inbox = Inbox("scheduler", self.call, 60)
        self.records = {}

    async def greet(self, protocol=PROTOCOL):
        await self.call.write(pb.Orders(hello=Hello(protocol=protocol)))
        self.hello = await self.inbox.greeting()
        return self

    async def submit(self, *orders):
        self.records |= {one.id: Record(one) for one in orders}
        await self.call.write(pb.Orders(submits=orders))

    async def read(self):
        frame = await anext(self.inbox)
        for progress in frame.progress:
            hear(self.records, progress)
        return frame

    async def finish(self):
        while any(record.live for record in self.records.values()):
            await self.read()
        for record in self.records.values():
            record.check()

    async def command(self, kind):
        await self.call.write(pb.Orders(commands=[pb.Command(id=7, kind=kind)]))
        while not (frame := await self.read()).replies:
            pass
        assert frame.replies[0].id == 7
        return frame.replies[0]

    async def error(self):
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await self._read_for_ever()
        return caught.value

    async def _read_for_ever(self):
        while True:
            await self.read()


@pytest.fixture
def settings(monkeypatch):
    # The test process must keep its own collector settings.
    monkeypatch.setattr(main, "freeze_heap", lambda: None)
    with tempfile.TemporaryDirectory() as folder:
        yield Settings(
            freeze_timeout=60,
            scheduler_address=f"unix:{folder}/s",
            worker_address=f"unix:{folder}/w",
        )


@asynccontextmanager
async def scheduler(settings):
    task = asyncio.create_task(main.serve(settings))
    try:
        async with asyncio.timeout(60), dial(settings.scheduler_address) as channel:
            yield channel
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


def test_two_links_with_equal_ids_get_their_own_tokens(settings):
    async def run():
        async with WorkerService().listen(settings), scheduler(settings) as channel:
            links = [await Link(channel).greet() for _ in range(2)]
            assert (links[0].hello.model, links[0].hello.capacity) == (MODEL, CAPACITY)
            for seed, link in enumerate(links):
                await link.submit(
                    *(order(id, [1] * 40 + [id], 20, seed=seed, logprobs=True) for id in range(9)),
                    order(99, []),
                )
            await asyncio.gather(*(link.finish() for link in links))
            assert links[0].records[99].ended.reason == pb.END_REASON_INVALID
            stats = (await links[0].command(pb.COMMAND_KIND_STATS)).stats
            assert (stats.generated_tokens, stats.cached_tokens) == (18 * 20, 17 * 40)
            assert stats.scheduler_seconds > 0
            assert not (await links[0].command(pb.COMMAND_KIND_FLUSH_CACHE)).error
            assert (await links[1].command(pb.COMMAND_KIND_STATS)).stats.free_pages == 1024

    asyncio.run(run())


def test_a_large_frame_is_taken_whole_and_before_its_cancels(settings):
    async def run():
        async with WorkerService().listen(settings), scheduler(settings) as channel:
            link = await Link(channel).greet()
            batch = [order(id, [id % 20], 2) for id in range(300)]
            link.records = {one.id: Record(one) for one in batch[:-1]}
            await link.call.write(pb.Orders(submits=batch, cancels=[299]))
            await link.finish()
            stats = (await link.command(pb.COMMAND_KIND_STATS)).stats
            assert (stats.generated_tokens, stats.cancellations) == (299 * 2, 1)

    asyncio.run(run())


def test_cancels_and_a_closed_link_free_everything(settings):
    async def run():
        async with WorkerService().listen(settings), scheduler(settings) as channel:
            leaver, stayer = await Link(channel).greet(), await Link(channel).greet()
            await leaver.submit(*(order(id, [id], 4000) for id in range(12)))
            await leaver.call.write(pb.Orders(cancels=[0, 11, 12345]))
            await leaver.command(pb.COMMAND_KIND_STATS)
            assert "cannot flush" in (await stayer.command(pb.COMMAND_KIND_FLUSH_CACHE)).error
            leaver.call.cancel()
            while (stats := (await stayer.command(pb.COMMAND_KIND_STATS)).stats).held_pages:
                pass
            assert (stats.running, stats.waiting, stats.cancellations) == (0, 0, 12)

    asyncio.run(run())


def test_a_deadline_passes_while_the_worker_is_stuck(settings):
    async def run():
        worker = WorkerService()
        async with worker.listen(settings), scheduler(settings) as channel:
            link = await Link(channel).greet()
            worker.running.clear()
            await link.submit(order(1, [1, 2], seconds_left=0.05))
            await link.finish()
            assert link.records[1].ended.reason == pb.END_REASON_DEADLINE

    asyncio.run(run())


def test_a_sequence_continues_on_a_new_worker(settings):
    async def run():
        whole = order(1, [1, 2, 3], 600)
        async with scheduler(settings) as channel:
            first = Link(channel)
            greeting = asyncio.create_task(first.greet())
            await asyncio.sleep(0.3)
            assert not greeting.done()
            async with (worker := WorkerService()).listen(settings):
                await greeting
                await first.submit(whole)
                while not first.records[1].tokens:
                    await first.read()
                worker.running.clear()
            assert (await first.error()).code() == grpc.StatusCode.UNAVAILABLE
            heard = first.records[1].tokens
            rest = order(1, [1, 2, 3], 600)
            rest.output = pack(heard)
            async with WorkerService().listen(settings):
                second = await Link(channel).greet()
                await second.submit(rest)
                await second.finish()
        assert heard + second.records[1].tokens == expected_output(whole)

    asyncio.run(run())


def test_a_malformed_result_starts_a_new_epoch(settings):
    async def run():
        worker = WorkerService()
        async with worker.listen(settings), scheduler(settings) as channel:
            link = await Link(channel).greet()
            worker.spoil_next = True
            await link.submit(order(1, [1]))
            assert (await link.error()).code() == grpc.StatusCode.UNAVAILABLE
            link = await Link(channel).greet()
            await link.submit(order(1, [1]))
            await link.finish()
            assert worker.epochs == 2

    asyncio.run(run())


def test_a_client_that_breaks_the_protocol_loses_only_its_own_link(settings):
    async def run():
        async with WorkerService().listen(settings), scheduler(settings) as channel:
            good, repeater = await Link(channel).greet(), await Link(channel).greet()
            await good.submit(order(1, [1], 200))
            with pytest.raises(grpc.aio.AioRpcError, match="same version"):
                await Link(channel).greet(PROTOCOL + 1)
            await repeater.submit(order(1, [1]), order(1, [2]))
            assert "id 1 is in use" in (await repeater.error()).details()
            await good.finish()

    asyncio.run(run())


@pytest.mark.parametrize("refuses", [False, True])
def test_a_worker_of_another_version_fails_the_start(settings, refuses):
    async def run():
        async with WorkerService(PROTOCOL + 1, refuses).listen(settings):
            await main.serve(settings)

    with pytest.raises(StartupError, match="same version"):
        asyncio.run(run())


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"schedule_policy": "lpm"}, "--schedule-policy lpm"),
        ({"schedule_policy": "dfs-weight"}, "--schedule-policy dfs-weight"),
        ({"radix_eviction_policy": "lfu"}, "--radix-eviction-policy lfu"),
    ],
)
def test_what_needs_the_cache_is_refused_without_it(flags, named):
    with pytest.raises(StartupError, match=f"{named} .* --disable-radix-cache"):
        asyncio.run(main.serve(Settings(disable_radix_cache=True, **flags)))
