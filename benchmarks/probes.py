"""How long /live and /ready take while the gateway streams to 256 clients.

Run it as `python -m benchmarks.probes`. The load is the steady case of `benchmarks.front`.
"""

import http.client
import json
import statistics
import tempfile
import time
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import closing
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.front import STEP_SECONDS, VOCAB_SIZE, Clients
from radixmesh.links import dial
from radixmesh.v1.inference_pb2_grpc import InferenceStub
from tests.gateway.front import Front

PROBES = 500


def probe(url: str) -> list[float]:
    """Milliseconds, each with a new connection as an orchestrator's has."""
    times = []
    for _, path in zip(range(PROBES), cycle(["/live", "/ready"])):
        time.sleep(0.01)
        began = time.perf_counter()
        with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
            connection.request("GET", path)
            assert connection.getresponse().status == 200
        times.append(1000 * (time.perf_counter() - began))
    return times


async def load(front: Front, kind: str, until: Future[list[float]]) -> None:
    connector = aiohttp.TCPConnector(limit=0)
    async with (
        dial(front.grpc_address) as channel,
        aiohttp.ClientSession(front.url, connector=connector) as session,
    ):
        run = getattr(Clients(InferenceStub(channel), session), kind)([[5] * 128] * 256, 800)
        while not until.done():
            await run()


def main() -> None:
    print(f"{'load':12}{'median ms':>10}{'99% ms':>10}{'most ms':>10}")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn")) as prober,
    ):
        (Path(folder) / "config.json").write_text(json.dumps({"vocab_size": VOCAB_SIZE}))
        with Front(folder, step_seconds=STEP_SECONDS) as front:
            for kind in "batch", "generate", "completions":
                uvloop.run(load(front, kind, probing := prober.submit(probe, front.url)))
                times = sorted(probing.result())
                figures = statistics.median(times), times[PROBES * 99 // 100], times[-1]
                print(f"{kind:12}" + "".join(f"{each:10.1f}" for each in figures), flush=True)


if __name__ == "__main__":
    main()
