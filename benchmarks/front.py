"""What the gateway and the detokenizer cost, before a scheduler that only keeps time.

Run it as `python -m benchmarks.front`. It needs no model, and four free cores to be fair; with
fewer, read the CPU columns.
"""

import asyncio
import json
import random
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import uvloop

from radixmesh.links import dial
from radixmesh.startup import freeze_heap
from radixmesh.v1 import inference_pb2 as pb
from radixmesh.v1.inference_pb2_grpc import InferenceStub
from tests.gateway.front import Front

STEP_SECONDS = 0.003
VOCAB_SIZE = 151_936
CASES = [
    # name, requests, prompt tokens, output tokens, runs
    ("first token", 1, 128, 1, 200),
    ("burst", 256, 2112, 1, 9),
    ("long prompts", 32, 4096, 1, 9),
    ("shared prefix", 256, 2112, 128, 3),
    ("steady", 256, 128, 800, 1),
]

Run = Callable[[], Awaitable[float]]
"""Sends prepared requests and reads all answers. Returns the time of the first token."""


class Clients:
    def __init__(self, stub: Any, session: aiohttp.ClientSession) -> None:
        self._stub = stub
        self._session = session

    def batch(self, prompts: list[list[int]], length: int) -> Run:
        message = pb.GenerateBatchRequest(submits=_requests(prompts, length))

        async def run() -> float:
            return await _drain(self._stub.GenerateBatch(iter([message])))

        return run

    def generate(self, prompts: list[list[int]], length: int) -> Run:
        requests = _requests(prompts, length)

        async def run() -> float:
            calls = [self._stub.Generate(request) for request in requests]
            return min(await asyncio.gather(*map(_drain, calls)))

        return run

    def completions(self, prompts: list[list[int]], length: int) -> Run:
        fields = {"max_tokens": length, "ignore_eos": True, "stream": True}
        bodies = [json.dumps({"prompt": prompt, **fields}).encode() for prompt in prompts]

        async def post(body: bytes) -> float:
            async with self._session.post("/v1/completions", data=body) as response:
                response.raise_for_status()
                return await _drain(response.content.iter_any())

        async def run() -> float:
            return min(await asyncio.gather(*map(post, bodies)))

        return run


def _requests(prompts: list[list[int]], length: int) -> list[pb.GenerateRequest]:
    stopping = pb.Stopping(max_tokens=length, ignore_eos=True)
    return [
        pb.GenerateRequest(request_id=str(index), tokens=pb.Tokens(ids=ids), stopping=stopping)
        for index, ids in enumerate(prompts)
    ]


async def _drain(messages: Any) -> float:
    times = [time.perf_counter() async for _ in messages]
    return times[0]


async def _measure(run: Run, runs: int, processes: list[psutil.Process]) -> list[float]:
    """Milliseconds to the first and the last token, then of each process's CPU time."""
    firsts, lasts = [], []
    before = [sum(process.cpu_times()[:2]) for process in processes]
    for _ in range(runs):
        began = time.perf_counter()
        firsts.append(await run() - began)
        lasts.append(time.perf_counter() - began)
    after = [sum(process.cpu_times()[:2]) for process in processes]
    cpu = [(end - start) / runs for start, end in zip(before, after, strict=True)]
    return [1000 * value for value in (statistics.median(firsts), statistics.median(lasts), *cpu)]


async def report(front: Front) -> None:
    processes = [psutil.Process(front.processes[name].pid) for name in ("gateway", "detokenizer")]
    processes.append(psutil.Process())
    columns = "first ms", "last ms", "gateway CPU", "detok. CPU", "client CPU", "tokens/s"
    print(f"{'':28}" + "".join(f"{column:>13}" for column in columns))
    connector = aiohttp.TCPConnector(limit=0)
    async with (
        dial(front.grpc_address) as channel,
        aiohttp.ClientSession(front.url, connector=connector) as session,
    ):
        clients = Clients(InferenceStub(channel), session)
        for name, requests, prompt_length, length, runs in CASES:
            ids = range(10_000)
            prompts = [random.choices(ids, k=prompt_length) for _ in range(requests)]
            for client in clients.batch, clients.generate, clients.completions:
                await client(prompts, 1)()
                run = client(prompts, length)
                freeze_heap()
                figures = await _measure(run, runs, processes)
                rate = f"{1000 * requests * length / figures[1]:13,.0f}" if length > 1 else ""
                cells = "".join(f"{figure:13.2f}" for figure in figures)
                print(f"{name:15}{client.__name__:13}{cells}{rate}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps({"vocab_size": VOCAB_SIZE}))
        with Front(folder, context=8192, step_seconds=STEP_SECONDS) as front:
            uvloop.run(report(front))


if __name__ == "__main__":
    main()
