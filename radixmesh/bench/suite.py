"""Time the standard workloads on a running Radixmesh server.

From Python, `run("http://127.0.0.1:30000", ["W1", "W2"], repeats=1)` gives a dict per workload.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from random import Random
from statistics import median, median_low
from typing import Any
from urllib.parse import urlsplit

import grpc
import uvloop

from radixmesh import links
from radixmesh.bench.transports import TRANSPORTS, Target
from radixmesh.bench.workloads import SEEDS, Request, Workload, draw_ids, standard
from radixmesh.errors import CommandError
from radixmesh.http_client import Server
from radixmesh.settings import host_and_port

Result = dict[str, Any]

FIRST_TOKEN = "first-token"
NAMES = (*SEEDS, FIRST_TOKEN)

_COUNTERS = ("steps", "fed_tokens", "preemptions")
_CLOCKS = ("device_busy_seconds", "device_idle_seconds", "scheduler_seconds")
_FIRST_TOKEN_SAMPLES_PER_REPEAT = 7
_FLUSH_SECONDS = 5.0


def run(
    url: str,
    workloads: Sequence[str] = NAMES,
    transports: Sequence[str] = ("batch",),
    *,
    repeats: int = 3,
    prefixes: int = 1,
    timeout: float = 600,
    api_key: str | None = None,
    on_result: Callable[[Result], None] = lambda result: None,
) -> list[Result]:
    """Each workload over each transport. One that fails has an `error`, and the others go on."""
    if unknown := sorted({*workloads} - {*NAMES} | {*transports} - {*TRANSPORTS}):
        raise CommandError(f"there is no workload or transport called {unknown[0]}")

    async def run_all() -> list[Result]:
        results = []
        async with connect(url, api_key) as target:
            for name in workloads:
                workload = None if name == FIRST_TOKEN else standard(name, prefixes)
                for transport in transports:
                    result: Result = {"workload": name, "transport": transport}
                    if name == "W4":
                        result["prefixes"] = prefixes
                    bench = Bench(target, transport, timeout)
                    try:
                        if workload:
                            result |= await bench.workload(workload, repeats)
                        else:
                            result |= await bench.first_token(repeats)
                    except CommandError as error:
                        result["error"] = str(error)
                    on_result(result)
                    results.append(result)
        return results

    return uvloop.run(run_all())


@asynccontextmanager
async def connect(url: str, api_key: str | None = None) -> AsyncIterator[Target]:
    async with aclosing(Server(url, api_key)) as http:
        model = await http.first_model()
        try:
            port = (await http.get("/server_info"))["grpc_port"]
        except (CommandError, KeyError) as error:
            raise CommandError(
                f"the standard workloads need a ready Radixmesh server ({error}): "
                "for another server, give --concurrency or --request-rate"
            ) from error
        parts, trust = urlsplit(url), None
        if parts.scheme == "https":
            trust = grpc.ssl_channel_credentials(
                http.authority.encode() if http.authority else None
            )
        async with links.connect(host_and_port(parts.hostname or "", port), trust) as channel:
            metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
            yield Target(http, channel, model, metadata)


class Bench:
    """Measurements over one transport. `timeout` is the most seconds for one burst."""

    def __init__(self, target: Target, transport: str, timeout: float) -> None:
        self._target = target
        self._transport = TRANSPORTS[transport]
        self._timeout = timeout

    async def workload(self, workload: Workload, repeats: int) -> Result:
        """The median figure, with the details of the middle run and of every run."""
        await self._send(workload.warm_up())
        runs = []
        for _ in range(repeats):
            await self._flush_cache()
            if workload.primers:
                await self._send(workload.primers)
            measured = await self._measure(workload.requests)
            runs.append({"figure": workload.figure(measured["seconds"]), **measured})
        return {
            "unit": workload.unit,
            "requests": len(workload.requests),
            "prompt_tokens": workload.prompt_tokens,
            "output_tokens": workload.output_tokens,
            **_summarise(runs),
        }

    async def first_token(self, repeats: int) -> Result:
        """A lone request's first-token time, and how far it exceeds that step's device time."""
        random = Random(FIRST_TOKEN)
        await self._send([Request(draw_ids(random, 128), 1)])
        await self._flush_cache()
        runs = []
        for _ in range(repeats * _FIRST_TOKEN_SAMPLES_PER_REPEAT):
            measured = await self._measure([Request(draw_ids(random, 128), 1)])
            runs.append({"figure": 1000 * measured["first_token_seconds"], **measured})
        device_ms = [1000 * run["device_busy_seconds"] for run in runs]
        return {
            "unit": "ms",
            "device_ms": median(device_ms),
            "overhead_ms": median(
                run["figure"] - ms for run, ms in zip(runs, device_ms, strict=True)
            ),
            **_summarise(runs),
        }

    async def _measure(self, requests: list[Request]) -> Result:
        before = await self._stats()
        result = await self._send(requests)
        after = await self._stats()
        return result | {name: after[name] - before[name] for name in after}

    async def _send(self, requests: list[Request]) -> Result:
        try:
            async with asyncio.timeout(self._timeout):
                burst, answers = await self._transport(self._target, requests)
        except TimeoutError:
            raise CommandError(f"not done after {self._timeout:g} s: see --timeout") from None
        ends = []
        for request, answer in zip(requests, answers, strict=True):
            if answer.tokens != request.output_tokens or answer.finished_at is None:
                raise CommandError(
                    f"a request for {request.output_tokens} tokens got {answer.tokens}"
                    + (" and no finish" if answer.finished_at is None else "")
                )
            ends.append(answer.finished_at)
        return {
            "seconds": max(ends) - burst.began_at,
            "first_token_seconds": min(each.first_token_at for each in answers) - burst.began_at,
            "cached_tokens": sum(answer.cached_tokens for answer in answers),
            "characters": sum(answer.characters for answer in answers),
            "messages": sum(map(len, burst.streams)),
            "client_cpu_seconds": burst.client_cpu_seconds,
        }

    async def _stats(self) -> dict[str, float]:
        match await self._target.http.get("/server_info"):
            case {"internal_states": [dict(stats), *_]}:
                counters = {name: int(stats.get(name, 0)) for name in _COUNTERS}
                return {**counters, **{name: float(stats.get(name, 0)) for name in _CLOCKS}}
        raise CommandError("/server_info has no scheduler's state: is the server ready?")

    async def _flush_cache(self) -> None:
        """The server refuses until the last steps of the run before are acknowledged."""
        deadline = time.monotonic() + _FLUSH_SECONDS
        while True:
            try:
                async with self._target.http.call("/flush_cache", b"") as content:
                    await content.read()
                    return
            except CommandError:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.02)


def _summarise(runs: list[Result]) -> Result:
    figures = [run["figure"] for run in runs]
    middle = runs[figures.index(median_low(figures))]
    return {**middle, "figure": median(figures), "runs": runs}
