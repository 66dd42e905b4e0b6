"""What the scheduler costs, against a worker that only keeps time. Needs no model.

Run it as `python benchmarks/scheduler.py`.
"""

import asyncio
import multiprocessing
import random
import statistics
import tempfile
import time
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import numpy as np
import uvloop

from radixmesh.arrays import pack, unpack
from radixmesh.links import PROTOCOL, Inbox, dial, listen
from radixmesh.mesh.v1 import scheduler_pb2 as pb
from radixmesh.mesh.v1 import scheduler_pb2_grpc, worker_pb2_grpc
from radixmesh.mesh.v1.common_pb2 import Capacity, Hello, ModelInfo, Sampling
from radixmesh.mesh.v1.worker_pb2 import Plan, Plans, Result, Results
from radixmesh.services.scheduler.core import Scheduler
from radixmesh.services.scheduler.main import serve
from radixmesh.services.scheduler.sequence import Client
from radixmesh.settings import Settings
from radixmesh.startup import freeze_heap

MODEL = ModelInfo(device="cuda", vocab_size=32000, context_length=32768)
CAPACITY = Capacity(page_size=64, num_pages=8192, num_slots=512, max_feed_tokens=8192)
rng = random.Random(0)


def tokens(count: int) -> bytes:
    return pack(rng.randint(0, 10000) for _ in range(count))


def answer(plan: Plan, busy_seconds: float) -> Result:
    counts = unpack(plan.spans)[3::4]
    sampled = np.full(counts.sum(), plan.step % 10000, "<i4").tobytes()
    return Result(
        step=plan.step, counts=counts.tobytes(), tokens=sampled, busy_seconds=busy_seconds
    )


def orders(shapes: list[tuple[bytes, int]]) -> list[pb.Sequence]:
    return [
        pb.Sequence(id=number, prompt=prompt, max_tokens=length, sampling=Sampling(top_p=1))
        for number, (prompt, length) in enumerate(shapes)
    ]


def time_core(core: Scheduler, batch: list[pb.Sequence]) -> str:
    """Run `batch` to its end. The clock is this thread's, so other programs do not count."""
    client, clock = Client(), time.thread_time
    before = core.stats()
    began = clock()
    for order in batch:
        core.submit(client, order, 0)
    submitting = clock() - began
    in_flight: deque[Plan] = deque()
    feeding: list[float] = []
    advancing: list[float] = []
    while client.sequences:
        result = answer(in_flight.popleft(), 0.004) if in_flight else None
        began, feeds = clock(), False
        if result is not None:
            core.apply(result)
        while (plan := core.plan(float("inf"))) is not None:
            plan.SerializeToString()
            in_flight.append(plan)
            feeds = feeds or bool(plan.tokens)
        if (progress := client.take_progress()) is not None:
            progress.SerializeToString()
        (feeding if feeds else advancing).append((clock() - began) * 1e3)
    after = core.stats()
    return (
        f"submit {submitting * 1e3:.1f} ms; {len(feeding)} turns that feed, {sum(feeding):.1f} ms "
        f"in all, worst {max(feeding):.2f}; {len(advancing)} others, median "
        f"{statistics.median(advancing):.2f} ms, worst {max(advancing):.2f}; "
        f"{after.preemptions - before.preemptions} preemptions, "
        f"{after.fed_tokens - before.fed_tokens} tokens fed"
    )


def measure_core() -> None:
    prefix = tokens(2048)
    shared = orders([(prefix + tokens(64), 128) for _ in range(256)])
    mixed = orders([(tokens(rng.randint(100, 1024)), rng.randint(100, 1024)) for _ in range(256)])
    steady = orders([(tokens(rng.randint(100, 1024)), 512) for _ in range(256)])
    freeze_heap()
    policies: tuple[Any, ...] = ("fcfs", "lpm", "dfs-weight")
    for policy in policies:
        core = Scheduler(Settings(schedule_policy=policy), MODEL, CAPACITY)
        time_core(core, orders([(prefix + tokens(64), 4)]))
        print(f"256 on one prefix, {policy}:", time_core(core, shared))
    print("256 of 512 tokens:", time_core(Scheduler(Settings(), MODEL, CAPACITY), steady))
    for name, kind in {
        "a window": Capacity(window=512, num_window_pages=4096),
        "states": Capacity(num_states=1025),
    }.items():
        kind.MergeFrom(CAPACITY)
        print(f"The same with {name}:", time_core(Scheduler(Settings(), MODEL, kind), steady))
    for tenants in (1, 2, 64):
        rivals = orders(
            [(tokens(rng.randint(100, 1024)), rng.randint(64, 192)) for _ in range(768)]
        )
        for order in rivals:
            order.tenant = str(order.id % tenants)
        capacity = Capacity(page_size=64, num_pages=8192, num_slots=256, max_feed_tokens=8192)
        core = Scheduler(Settings(), MODEL, capacity)
        print(f"768 of {tenants} tenants in 256 slots:", time_core(core, rivals))
    began = time.thread_time()
    list(core.list_prefixes(report := pb.Prefixes()))
    print(f"{len(report.digests) // 4} digests: {(time.thread_time() - began) * 1e3:.1f} ms")
    for pages in (8192, 2048, 512):
        capacity = Capacity(page_size=64, num_pages=pages, num_slots=512, max_feed_tokens=8192)
        core = Scheduler(Settings(), MODEL, capacity)
        print(f"256 of mixed lengths, {pages} pages:", time_core(core, mixed))


class TimedWorker(worker_pb2_grpc.WorkerServicer):
    """Steps follow each other on a device that is only a clock."""

    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds

    async def Link(self, frames: AsyncIterator[Plans], context: Any) -> None:  # type: ignore[override]
        queue: asyncio.Queue[tuple[Plan, float]] = asyncio.Queue()

        async def read() -> None:
            async for frame in frames:
                for plan in frame.plans:
                    queue.put_nowait((plan, time.monotonic()))

        await context.write(Results(hello=Hello(protocol=PROTOCOL, model=MODEL, capacity=CAPACITY)))
        reader, free_at = asyncio.create_task(read()), 0.0
        while not reader.done():
            plan, arrived = await queue.get()
            result = answer(plan, self._step_seconds)
            result.idle_seconds = max(arrived - free_at, 0)
            free_at = max(arrived, free_at) + self._step_seconds
            while time.monotonic() < free_at:
                # The loop's own timers are too coarse, and spinning would take a core.
                time.sleep(0.00005)
                await asyncio.sleep(0)
            await context.write(Results(results=[result]))


def run_worker(address: str, step_seconds: float) -> None:
    async def run() -> None:
        worker = TimedWorker(step_seconds)
        async with listen(
            address, lambda server: worker_pb2_grpc.add_WorkerServicer_to_server(worker, server)
        ):
            await asyncio.Future()

    uvloop.run(run())


def run_scheduler(settings: Settings) -> None:
    uvloop.run(serve(settings))


async def measure_link(address: str, batch: list[pb.Sequence]) -> str:
    async with dial(address) as channel:
        call = scheduler_pb2_grpc.SchedulerStub(channel).Link(wait_for_ready=True)
        frames = Inbox[pb.Updates]("scheduler", call, 60)
        await call.write(pb.Orders(hello=Hello(protocol=PROTOCOL)))
        await frames.greeting()
        await call.write(pb.Orders(submits=batch))
        left = len(batch)
        while left:
            left -= sum(len(progress.ended) for progress in (await anext(frames)).progress)
        await call.write(pb.Orders(commands=[pb.Command(kind=pb.COMMAND_KIND_STATS)]))
        while not (replies := (await anext(frames)).replies):
            pass
        stats = replies[0].stats
    return (
        f"device idle {stats.device_idle_seconds / stats.device_busy_seconds:.1%} of busy time; "
        f"core {stats.scheduler_seconds / stats.steps * 1e3:.3f} ms a step"
    )


def measure_links() -> None:
    for count, step_seconds in ((1, 0.0007), (256, 0.002), (256, 0.004)):
        with tempfile.TemporaryDirectory() as folder:
            settings = Settings(
                scheduler_address=f"unix:{folder}/s", worker_address=f"unix:{folder}/w"
            )
            spawn = multiprocessing.get_context("spawn")
            processes = [
                spawn.Process(target=run_scheduler, args=(settings,)),
                spawn.Process(target=run_worker, args=(settings.worker_address, step_seconds)),
            ]
            for process in processes:
                process.start()
            try:
                batch = orders([(tokens(128), 512) for _ in range(count)])
                figures = uvloop.run(measure_link(settings.scheduler_address, batch))
            finally:
                for process in processes:
                    process.kill()
                    process.join()
        print(f"{count} over sockets, steps of {step_seconds * 1e3:g} ms:", figures)


if __name__ == "__main__":
    measure_core()
    measure_links()
