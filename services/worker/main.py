"""The worker service: one engine, driven by one scheduler at a time."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from radixmesh.links import PROTOCOL, LinkError, Outbox, check_hello, listen, until_first_ends
from radixmesh.mesh.v1.common_pb2 import Hello
from radixmesh.mesh.v1.worker_pb2 import Plan, Plans, Results
from radixmesh.mesh.v1.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from radixmesh.services.worker.engine import Engine
from radixmesh.services.worker.loading import load_engine
from radixmesh.settings import Settings
from radixmesh.startup import freeze_heap

log = logging.getLogger(__name__)

_GAP_SECONDS = 0.001
"""A frame for each shorter step would cost every service about as much as the step takes."""

_AWAKE_SECONDS = 1.0
"""A GPU's worker polls for this long after a step: a core that has slept starts 1 ms later."""


class Worker(WorkerServicer):
    def __init__(self, engine: Engine, thread: ThreadPoolExecutor) -> None:
        self._engine, self._thread = engine, thread
        self._superseded = asyncio.Event()
        self._epoch = asyncio.Lock()
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def Link(  # type: ignore[override]
        self, frames: AsyncIterator[Plans], context: "grpc.aio.ServicerContext[Plans, Results]"
    ) -> None:
        try:
            check_hello((await anext(frames, Plans())).hello)
            self._superseded.set()
            self._superseded = superseded = asyncio.Event()
            async with self._epoch:
                await self._serve_epoch(frames, context, superseded)
        except LinkError as error:
            log.error("ending the scheduler's link: %s", error)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    async def _serve_epoch(
        self,
        frames: AsyncIterator[Plans],
        context: "grpc.aio.ServicerContext[Plans, Results]",
        superseded: asyncio.Event,
    ) -> None:
        engine = self._engine
        # In the engine's thread, so after any step that the last epoch left running there.
        await asyncio.wrap_future(self._thread.submit(engine.reset))
        hello = Hello(protocol=PROTOCOL, model=engine.info, capacity=engine.capacity)
        await context.write(Results(hello=hello))
        plans: asyncio.Queue[Plan] = asyncio.Queue()
        outbox: Outbox[Results] = Outbox()

        async def read() -> None:
            async for frame in frames:
                for plan in frame.plans:
                    plans.put_nowait(plan)

        async def yield_to_next() -> None:
            await superseded.wait()

        await until_first_ends(
            read(),
            self._drive(plans, outbox),
            outbox.pump(context.write, _GAP_SECONDS),
            yield_to_next(),
        )

    async def _drive(self, plans: asyncio.Queue[Plan], outbox: Outbox[Results]) -> None:
        """Poll the device while it works: a thread that waits for it wakes up too late."""
        engine, awake_until = self._engine, 0.0
        try:
            while True:
                if plans.qsize() or not (engine.in_flight or time.monotonic() < awake_until):
                    plan = await plans.get()
                    if engine.backend.asynchronous:
                        engine.launch(plan)
                        awake_until = time.monotonic() + _AWAKE_SECONDS
                    else:
                        await asyncio.wrap_future(self._thread.submit(engine.launch, plan))
                if results := engine.collect():
                    outbox.put(Results(results=results))
                await asyncio.sleep(0)
        except LinkError:
            raise
        except Exception as error:
            # A device's state is unknown after a fault: only a restart helps.
            self.failure.set_exception(error)


async def serve(settings: Settings) -> None:
    # One thread does all synchronous torch work, so that there is one team of OpenMP threads.
    thread = ThreadPoolExecutor(1, "engine")
    engine = await asyncio.wrap_future(thread.submit(load_engine, settings))
    worker = Worker(engine, thread)
    freeze_heap()
    async with listen(
        settings.worker_address, lambda server: add_WorkerServicer_to_server(worker, server)
    ):
        await worker.failure
