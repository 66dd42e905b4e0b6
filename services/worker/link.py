"""An engine, driven by one scheduler at a time."""

import asyncio
import gc
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import grpc
import torch

from radixmesh import tracing
from radixmesh.links import (
    HOLD_SECONDS,
    PROTOCOL,
    LinkError,
    Outbox,
    check_hello,
    listen,
    until_first_ends,
)
from radixmesh.mesh.v1.common_pb2 import Hello
from radixmesh.mesh.v1.handover_pb2_grpc import add_PagesServicer_to_server
from radixmesh.mesh.v1.scheduler_pb2 import (
    COMMAND_KIND_CHECK_WEIGHTS,
    COMMAND_KIND_HOLD,
    Command,
    Reply,
)
from radixmesh.mesh.v1.weights_pb2 import Holding
from radixmesh.mesh.v1.worker_pb2 import Fault, Plan, Plans, Preparation, Prepared, Results
from radixmesh.mesh.v1.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from radixmesh.metrics import Page, process
from radixmesh.ranks import RankLostError
from radixmesh.services.worker import layers
from radixmesh.services.worker.engine import Engine
from radixmesh.services.worker.faults import fault_of
from radixmesh.services.worker.moving.mover import Mover
from radixmesh.services.worker.profiler import Profiler
from radixmesh.services.worker.traces import Traces
from radixmesh.services.worker.watch import StuckError, log_stacks, watch_device, watch_thread
from radixmesh.settings import Settings
from radixmesh.startup import freeze_heap

log = logging.getLogger(__name__)

_GAP_SECONDS = 0.001
"""A frame for each shorter step would cost every service about as much as the step takes."""

_AWAKE_SECONDS = 1.0
"""A GPU's worker polls for this long after a step: a core that has slept starts 1 ms later."""

FOLLOWS_CRASH = "RADIXMESH_FOLLOWS_CRASH"
"""A supervisor sets this variable if the last worker crashed, and was not killed."""


class PlanQueue(Protocol):
    def put_nowait(self, plan: Plan, /) -> None: ...

    def qsize(self) -> int: ...

    async def get(self) -> Plan: ...


class Worker(WorkerServicer):
    def __init__(
        self, engine: Engine, thread: ThreadPoolExecutor, profiles: str | None = None
    ) -> None:
        self._engine, self._thread = engine, thread
        self._profiler = Profiler(engine, thread, profiles)
        self._traces = Traces() if tracing.exporter else None
        self._superseded = asyncio.Event()
        self._epoch = asyncio.Lock()
        self._follows_crash = bool(os.environ.get(FOLLOWS_CRASH))
        self._outbox: Outbox[Results] | None = None
        self._step: asyncio.Future[None] | None = None
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def serve(self, settings: Settings, *jobs: Awaitable[None]) -> None:
        process.describe = self.describe
        async with listen(settings.worker_address, self._register, settings):
            freeze_heap()
            await self.run(settings.freeze_timeout, *jobs)

    def _register(self, server: grpc.aio.Server) -> None:
        add_WorkerServicer_to_server(self, server)
        if (mover := self._engine.feature(Mover)) and mover.counter:
            add_PagesServicer_to_server(mover.counter, server)

    async def run(self, freeze_seconds: float, *jobs: Awaitable[None]) -> None:
        """Until a step fails or is stuck. The device's state is then unknown, so this raises."""
        if self._engine.backend.asynchronous:
            watch = watch_device(self._oldest, freeze_seconds)
        else:
            watch = watch_thread(self._mark, freeze_seconds)
        try:
            await until_first_ends(self._failure, watch, *jobs)
        except RankLostError:
            raise  # Without a word, as if this one had been killed.
        except Exception as error:
            if isinstance(error, StuckError):
                log_stacks()
            if outbox := self._outbox:
                outbox.put(Results(faults=[fault_of(error)]))
                await outbox.drain()
            raise

    async def Link(  # type: ignore[override]
        self, frames: AsyncIterator[Plans], context: "grpc.aio.ServicerContext[Plans, Results]"
    ) -> None:
        try:
            check_hello((await anext(frames, Plans())).hello)
            self._superseded.set()
            self._superseded = superseded = asyncio.Event()
            outbox: Outbox[Results] = Outbox()
            await until_first_ends(
                self._serve_epoch(frames, outbox),
                outbox.pump(context.write, _GAP_SECONDS),
                outbox.beat(Results),
                superseded.wait(),
            )
        except LinkError as error:
            log.error("ending the scheduler's link: %s", error)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    async def _serve_epoch(self, frames: AsyncIterator[Plans], outbox: Outbox[Results]) -> None:
        engine, changes = self._engine, list[Holding]()
        async with self._epoch:
            # In the engine's thread, so after any step that the last epoch left running there.
            await asyncio.wrap_future(self._thread.submit(engine.reset))
            if self._failure.done():
                return
            plans = self._new_queue()
            mover = engine.feature(Mover)
            role = mover.role if mover else None
            hello = Hello(protocol=PROTOCOL, model=engine.info, capacity=engine.capacity, role=role)
            hello.follows_crash, self._follows_crash = self._follows_crash, False
            outbox.put(Results(hello=hello))
            self._outbox = outbox
            if mover:
                later = asyncio.get_running_loop().call_soon_threadsafe
                mover.answer = lambda one: later(outbox.put, Results(copied=[one]))
            try:
                # No step may touch memory that is released.
                drive = [] if engine.info.holding.released else [self._drive(plans, outbox)]
                await until_first_ends(self._read(frames, plans, changes, outbox), *drive)
                for wanted in changes:
                    await asyncio.shield(self._hold(wanted))
            finally:
                self._outbox = None
                if self._traces:
                    self._traces.end_epoch()

    async def _read(
        self,
        frames: AsyncIterator[Plans],
        plans: PlanQueue,
        changes: list[Holding],
        outbox: Outbox[Results],
    ) -> None:
        """Until the link ends, or a change is asked for."""
        engine = self._engine
        async for frame in frames:
            if self._traces:
                self._traces.received(frame)
            if frame.pings:
                outbox.put(Results(pings=frame.pings))
            for plan in frame.plans:
                plans.put_nowait(plan)
            if frame.forgotten:
                engine.forget(frame.forgotten)
            for preparation in frame.preparations:
                _prepare(engine, preparation, outbox)
            for command in frame.commands:
                if command.kind == COMMAND_KIND_HOLD:
                    changes.append(command.holding)
                    return
                if command.kind == COMMAND_KIND_CHECK_WEIGHTS:
                    _check(engine, command, outbox)
                else:
                    await self._profiler.obey(command, outbox)

    async def _hold(self, wanted: Holding) -> None:
        """It goes on if the link ends, and the next epoch waits for it in the engine's thread."""
        try:
            async with asyncio.timeout(HOLD_SECONDS):
                await asyncio.wrap_future(self._thread.submit(self._engine.hold, wanted))
        except TimeoutError:
            self._fail(StuckError(f"an update has not ended in {HOLD_SECONDS} s"))
        except Exception as error:
            self._fail(error)

    def _new_queue(self) -> PlanQueue:
        return asyncio.Queue[Plan]()

    async def _drive(self, plans: PlanQueue, outbox: Outbox[Results]) -> None:
        """Poll the device while it works: a thread that waits for it wakes up too late."""
        engine, awake_until, plan = self._engine, 0.0, Plan()
        profiler, traces = self._profiler, self._traces

        def report() -> None:
            if results := engine.collect():
                outbox.put(Results(results=results))
                if traces:
                    traces.collected(results)

        try:
            while True:
                if engine.unfinished:
                    engine.finish()
                elif plans.qsize() or not (engine.in_flight or time.monotonic() < awake_until):
                    plan = await plans.get()
                    if engine.needs_results(plan):
                        while engine.in_flight:
                            await asyncio.sleep(0)
                            report()
                    launch = profiler.launch if profiler.wanted and plan.spans else engine.launch
                    if engine.backend.asynchronous:
                        launch(plan)
                        awake_until = time.monotonic() + _AWAKE_SECONDS
                    else:
                        self._step = asyncio.wrap_future(self._thread.submit(launch, plan))
                        # Other ranks may count on it, even if the epoch ends now.
                        await asyncio.shield(self._step)
                report()
                if profiler.wanted:
                    await profiler.follow(outbox)
                await asyncio.sleep(0)
        except LinkError:
            raise
        except Exception as error:
            if (fault := fault_of(error, plan.step)).out_of_memory:
                log.warning("out of memory in a step: %s", fault.message)
                self._lack_memory(fault, outbox)
            else:
                self._fail(error)
        # The error's traceback holds the step's tensors.
        self._step = None
        gc.collect()
        # Later plans build on the one that failed. The scheduler ends the link once it has heard.
        await asyncio.Future()

    def _lack_memory(self, fault: Fault, outbox: Outbox[Results]) -> None:
        outbox.put(Results(faults=[fault]))

    def _fail(self, error: Exception) -> None:
        if not self._failure.done():
            self._failure.set_exception(error)

    async def describe(self, page: Page) -> None:
        info = self._engine.info
        facts = {"weights": info.weights_id, "device": info.device, "dtype": info.dtype}
        page.gauge("radixmesh_worker_info", "What the worker has loaded.", 1, **facts)
        if info.device == "cuda":
            help = "GPU memory that torch holds: weights, the KV pool, graphs and scratch."
            page.gauge("radixmesh_device_memory_bytes", help, torch.cuda.memory_reserved())

    def _oldest(self) -> tuple[object, int] | None:
        return self._engine.oldest()

    def _mark(self) -> object:
        return (self._step, layers.layers_begun) if self._step and not self._step.done() else None


def _check(engine: Engine, command: Command, outbox: Outbox[Results]) -> None:
    version = command.holding.weights

    def answer(done: asyncio.Future[str]) -> None:
        outbox.put(Results(replies=[Reply(id=command.id, error=done.result(), weights=version)]))

    checking = asyncio.get_running_loop().run_in_executor(None, engine.keeper.check, version)
    checking.add_done_callback(answer)


def _prepare(engine: Engine, preparation: Preparation, outbox: Outbox[Results]) -> None:
    def answer(prepared: Prepared) -> None:
        outbox.put(Results(prepared=[prepared]))

    if isinstance(outcome := engine.prepare(preparation), Prepared):
        answer(outcome)
    else:
        asyncio.wrap_future(outcome).add_done_callback(lambda done: answer(done.result()))
