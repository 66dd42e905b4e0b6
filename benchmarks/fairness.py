"""One tenant's first-token time, on a full server with no queue and under another's flood.

Run as `python benchmarks/fairness.py MODEL [WORKER'S FLAGS]`. It starts a scheduler and a worker,
and speaks to the scheduler's link.
"""

import asyncio
import random
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import count

import uvloop

from radixmesh import links
from radixmesh.arrays import pack
from radixmesh.mesh.v1.common_pb2 import Hello
from radixmesh.mesh.v1.scheduler_pb2 import Orders, Sequence, Updates
from radixmesh.mesh.v1.scheduler_pb2_grpc import SchedulerStub

SLOTS = 8
PROBES = 20
PROBE_TOKENS = 32
SHAPES = {"long outputs": (32, 64), "long prompts": (512, 8)}
"""The mean lengths of the other tenant's prompts and outputs."""
rng = random.Random(0)


class Tenants:
    def __init__(self) -> None:
        self.outbox = links.Outbox[Orders]()
        self._ids = count()
        self._crowd: dict[int, tuple[int, int]] = {}
        self._probes: dict[int, asyncio.Event] = {}

    async def read(self, inbox: links.Inbox[Updates]) -> None:
        """Each request of the crowd that ends is replaced."""
        async for updates in inbox:
            for progress in updates.progress:
                for ended in progress.ended:
                    assert not ended.message, ended.message
                    if shape := self._crowd.pop(ended.id, None):
                        self._join(shape)
                    elif ended.id in self._probes:
                        self._probes.pop(ended.id).set()

    async def measure(self) -> None:
        for name, shape in SHAPES.items():
            full = await self._probe(SLOTS - 1, shape, "other")
            flooded = await self._probe(5 * SLOTS, shape, "other")
            ratio = statistics.median(flooded) / statistics.median(full)
            print(f"{name}: full {_describe(full)}; flooded {_describe(flooded)}; {ratio:.2f}x")
            unshared = await self._probe(5 * SLOTS, shape, "crowd", probes=1)
            print(f"{name}: {unshared[0]:.1f} s as the flooding tenant", flush=True)

    async def _probe(
        self, crowd: int, shape: tuple[int, int], tenant: str, probes: int = PROBES
    ) -> list[float]:
        for _ in range(crowd):
            self._join(shape)
        await asyncio.sleep(2)
        waits = []
        for _ in range(probes):
            await asyncio.sleep(rng.uniform(0, 0.3))
            began, answered = time.monotonic(), asyncio.Event()
            self._probes[self._submit(tenant, PROBE_TOKENS, 1)] = answered
            await answered.wait()
            waits.append(time.monotonic() - began)
        self.outbox.put(Orders(cancels=self._crowd))
        self._crowd.clear()
        return waits

    def _join(self, shape: tuple[int, int]) -> None:
        prompt, output = (rng.randint(mean // 2, 3 * mean // 2) for mean in shape)
        self._crowd[self._submit("crowd", prompt, output)] = shape

    def _submit(self, tenant: str, prompt: int, output: int) -> int:
        ids = pack(rng.choices(range(10, 1000), k=prompt))
        order = Sequence(id=next(self._ids), prompt=ids, max_tokens=output, tenant=tenant)
        order.sampling.top_p = 1
        self.outbox.put(Orders(submits=[order]))
        return order.id


def _describe(waits: list[float]) -> str:
    return f"median {statistics.median(waits) * 1e3:.0f} ms, worst {max(waits) * 1e3:.0f}"


async def measure(address: str) -> None:
    async with links.dial(address) as channel:
        call = SchedulerStub(channel).Link(wait_for_ready=True)
        inbox, tenants = links.Inbox[Updates]("scheduler", call, 60), Tenants()
        await call.write(Orders(hello=Hello(protocol=links.PROTOCOL)))
        await asyncio.wait_for(inbox.greeting(), 600)
        await links.until_first_ends(
            tenants.measure(), tenants.read(inbox), tenants.outbox.pump(call.write)
        )


def main(model: str, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = [sys.executable, "-m", "radixmesh", "run"]
        common = [f"--worker-address=unix:{folder}/w", "--log-level=warning"]
        commands = [
            ["scheduler", f"--scheduler-address=unix:{folder}/s"],
            ["worker", f"--model-path={model}", f"--max-running-requests={SLOTS}", *flags],
        ]
        processes = [subprocess.Popen([*run, *command, *common]) for command in commands]
        try:
            uvloop.run(measure(f"unix:{folder}/s"))
        finally:
            for process in processes:
                process.kill()
                process.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
