"""The scheduler's links and clock, around the core."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import grpc

from radixmesh.errors import StartupError
from radixmesh.links import (
    PROTOCOL,
    LinkError,
    Outbox,
    check_hello,
    dial,
    listen,
    until_first_ends,
)
from radixmesh.mesh.v1 import scheduler_pb2_grpc, worker_pb2_grpc
from radixmesh.mesh.v1.common_pb2 import Hello
from radixmesh.mesh.v1.scheduler_pb2 import Orders, Updates
from radixmesh.mesh.v1.worker_pb2 import Plans, Results
from radixmesh.services.scheduler.core import Scheduler
from radixmesh.services.scheduler.sequence import Client, ProtocolError
from radixmesh.services.scheduler.waiting import CACHE_AWARE_POLICIES
from radixmesh.settings import Settings
from radixmesh.startup import freeze_heap

log = logging.getLogger(__name__)

_REDIAL_SECONDS = 0.1
# The event loop rounds a shorter wait down to none, which would spin.
_TIMER_SECONDS = 0.001
# Steps go on while a larger frame is taken in.
_SUBMITS_AT_ONCE = 128


class Epoch:
    """One link to the worker, with the core and the clients that live as long as it does."""

    def __init__(self, settings: Settings, hello: Hello) -> None:
        self.hello = hello
        self.over = asyncio.Event()
        self.plans: Outbox[Plans] = Outbox()
        self._core = Scheduler(settings, hello.model, hello.capacity)
        self._clients: dict[Client, Outbox[Updates]] = {}
        self._wake = asyncio.Event()

    async def follow_worker(self, frames: AsyncIterator[Results]) -> None:
        async for frame in frames:
            with self._working():
                for result in frame.results:
                    self._core.apply(result)
            self._wake.set()

    async def follow_client(self, frames: AsyncIterator[Orders], outbox: Outbox[Updates]) -> None:
        core, client = self._core, Client()
        self._clients[client] = outbox
        try:
            async for frame in frames:
                arrived = time.monotonic()
                for begin in range(0, len(frame.submits), _SUBMITS_AT_ONCE):
                    if begin:
                        self._wake.set()
                        await asyncio.sleep(0)
                    with self._working():
                        for order in frame.submits[begin : begin + _SUBMITS_AT_ONCE]:
                            core.submit(client, order, arrived)
                for sequence_id in frame.cancels:
                    core.cancel(client, sequence_id)
                if frame.commands:
                    outbox.put(Updates(replies=[core.execute(one) for one in frame.commands]))
                self._wake.set()
        finally:
            del self._clients[client]
            core.disconnect(client)
            self._wake.set()

    async def drive(self) -> None:
        """Plan and report after every event. Events that come together share one turn."""
        loop = asyncio.get_running_loop()
        timer = None
        while True:
            await self._wake.wait()
            self._wake.clear()
            with self._working() as now:
                planned = self._take_turn(now)
            if planned and self._core.may_plan(now):
                # Let this plan leave before the next is built.
                self._wake.set()
                await asyncio.sleep(0)
            if timer:
                timer.cancel()
            if (delay := self._core.wake_time(now) - now) < math.inf:
                timer = loop.call_later(max(delay, _TIMER_SECONDS), self._wake.set)

    def _take_turn(self, now: float) -> bool:
        self._core.expire(now)
        if (plan := self._core.plan(now)) is not None:
            self.plans.put(Plans(plans=[plan]))
        for client, outbox in self._clients.items():
            if (progress := client.take_progress()) is not None:
                outbox.put(Updates(progress=[progress]))
        self._core.check_for_leaks()
        return plan is not None

    @contextmanager
    def _working(self) -> Iterator[float]:
        began = time.monotonic()
        yield began
        self._core.totals.scheduler_seconds += time.monotonic() - began


class Service(scheduler_pb2_grpc.SchedulerServicer):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._epoch: Epoch | None = None
        self._ready = asyncio.Event()

    async def Link(  # type: ignore[override]
        self, frames: AsyncIterator[Orders], context: grpc.aio.ServicerContext[Orders, Updates]
    ) -> None:
        frames = aiter(frames)
        try:
            check_hello((await anext(frames, Orders())).hello)
            while (epoch := self._epoch) is None:
                await self._ready.wait()
            await context.write(Updates(hello=epoch.hello))
            outbox: Outbox[Updates] = Outbox()
            await until_first_ends(
                epoch.follow_client(frames, outbox), outbox.pump(context.write), _wait(epoch.over)
            )
        except (LinkError, ProtocolError) as error:
            log.warning("closing a link: %s", error)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        if epoch.over.is_set():
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the scheduler lost its worker")

    async def keep_worker(self) -> None:
        """Run one epoch after another. Clients bring their sequences to the next."""
        while True:
            try:
                # A channel of its own, so that an epoch's call cannot outlive it.
                async with dial(self._settings.worker_address) as channel:
                    await self._run_epoch(channel)
                log.warning("the worker closed the link")
            except grpc.aio.AioRpcError as error:
                log.warning("lost the worker: %s", error.details())
            except asyncio.InvalidStateError:
                log.warning("lost the worker during a write")
            except LinkError as error:
                raise StartupError(str(error)) from error
            except Exception:
                log.exception("starting a new epoch after a fault")
            await asyncio.sleep(_REDIAL_SECONDS)

    async def _run_epoch(self, channel: grpc.aio.Channel) -> None:
        call = worker_pb2_grpc.WorkerStub(channel).Link(wait_for_ready=True)
        frames = aiter(call)
        try:
            await call.write(Plans(hello=Hello(protocol=PROTOCOL)))
            if (greeting := await anext(frames, None)) is None:
                return
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                raise LinkError(f"the worker refused the link: {error.details()}") from error
            raise
        check_hello(greeting.hello)
        epoch = self._epoch = Epoch(self._settings, greeting.hello)
        self._ready.set()
        capacity = epoch.hello.capacity
        log.info("ready with %d pages of %d tokens", capacity.num_pages, capacity.page_size)
        try:
            await until_first_ends(
                epoch.follow_worker(frames), epoch.plans.pump(call.write), epoch.drive()
            )
        finally:
            self._epoch = None
            self._ready.clear()
            epoch.over.set()


async def _wait(event: asyncio.Event) -> None:
    await event.wait()


def check_settings(settings: Settings) -> None:
    if settings.disable_radix_cache and settings.schedule_policy in CACHE_AWARE_POLICIES:
        raise StartupError(
            f"--schedule-policy {settings.schedule_policy} orders requests by their cached "
            "prefixes, so it cannot be used with --disable-radix-cache"
        )
    if settings.disable_radix_cache and settings.radix_eviction_policy != "lru":
        raise StartupError(
            f"--radix-eviction-policy {settings.radix_eviction_policy} has nothing to evict "
            "with --disable-radix-cache"
        )
    if settings.max_queued_requests < 0:
        raise StartupError("--max-queued-requests must be at least 0")


async def serve(settings: Settings) -> None:
    check_settings(settings)
    service = Service(settings)
    async with listen(
        settings.scheduler_address,
        lambda server: scheduler_pb2_grpc.add_SchedulerServicer_to_server(service, server),
    ):
        freeze_heap()
        await service.keep_worker()
