"""Drive any OpenAI-compatible server at a set concurrency or arrival rate."""

import asyncio
import json
import time
from collections import Counter
from contextlib import aclosing
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate, pairwise
from random import Random
from typing import Any

import numpy as np
import uvloop
from tqdm import tqdm

from radixmesh.errors import CommandError
from radixmesh.http_client import Completion, Server

PERCENTILES = (50, 90, 95, 99)

# Each is one token in common English vocabularies, so no tokenizer is needed to size a prompt.
_WORDS = (  # noqa: SIM905
    "time year people way day man thing woman life child world school state family student group "
    "country problem hand part place case week company system program question work night point "
    "home water room mother area money story fact month book eye job word business side kind head "
    "house service friend father power hour game line end member law car city name team idea body"
).split()


@dataclass(frozen=True)
class Load:
    """With both a concurrency and a rate, an arrival waits, untimed, for a free client."""

    concurrency: int | None = None
    request_rate: float | None = None
    """The mean of Poisson arrivals, in requests a second."""
    num_prompts: int = 64
    input_len: int = 128
    output_len: int = 128
    api: str = "completions"
    model: str | None = None
    disable_ignore_eos: bool = False
    seed: int = field(default_factory=lambda: Random().randrange(1 << 31))
    """New by default, or a second run would find its prompts in the server's cache."""
    timeout: float = 600


@dataclass(frozen=True)
class Sample:
    """One request that succeeded. Times are in seconds since it was sent."""

    text_times: list[float]
    seconds: float
    prompt_tokens: int
    output_tokens: int

    def token_gaps(self) -> list[float]:
        """An event may hold several tokens, so gaps are divided by the mean number in one."""
        events = len(self.text_times)
        tokens_per_event = max((self.output_tokens - 1) / max(events - 1, 1), 1)
        return [
            (later - earlier) / tokens_per_event for earlier, later in pairwise(self.text_times)
        ]


@dataclass(frozen=True)
class Outcome:
    load: Load
    seconds: float
    samples: list[Sample]
    errors: Counter[str]

    def latencies_ms(self) -> dict[str, list[float]]:
        seconds = {
            "first_token_ms": [each.text_times[0] for each in self.samples if each.text_times],
            "inter_token_ms": [gap for each in self.samples for gap in each.token_gaps()],
            "request_ms": [each.seconds for each in self.samples],
        }
        return {name: [1000 * value for value in values] for name, values in seconds.items()}

    def summary(self) -> dict[str, Any]:
        prompt_tokens = sum(sample.prompt_tokens for sample in self.samples)
        output_tokens = sum(sample.output_tokens for sample in self.samples)
        return {
            "load": asdict(self.load),
            "seconds": self.seconds,
            "completed": len(self.samples),
            "failed": self.errors.total(),
            "errors": dict(self.errors),
            "prompt_tokens": prompt_tokens,
            "output_tokens": output_tokens,
            "requests_per_second": len(self.samples) / self.seconds,
            "prompt_tokens_per_second": prompt_tokens / self.seconds,
            "output_tokens_per_second": output_tokens / self.seconds,
            **{name: _spread(values) for name, values in self.latencies_ms().items()},
        }


def run(url: str, load: Load, api_key: str | None = None) -> Outcome:
    async def connected() -> Outcome:
        async with aclosing(Server(url, api_key)) as server:
            model = load.model or await server.first_model()
            return await _drive(server, replace(load, model=model))

    return uvloop.run(connected())


async def _drive(server: Server, load: Load) -> Outcome:
    random = Random(load.seed)
    # Besides warming up, this stops a load that the server refuses before it begins.
    await _request(server, load, _body(replace(load, output_len=min(load.output_len, 8)), random))
    bodies = [_body(load, random) for _ in range(load.num_prompts)]
    gaps = [random.expovariate(load.request_rate) if load.request_rate else 0 for _ in bodies[1:]]
    clients = asyncio.Semaphore(load.concurrency or load.num_prompts)
    samples: list[Sample] = []
    errors: Counter[str] = Counter()

    async def client(body: bytes) -> None:
        try:
            samples.append(await _request(server, load, body))
        except CommandError as error:
            errors[str(error)] += 1
        clients.release()
        progress.update()

    with tqdm(total=load.num_prompts, unit="request") as progress:
        began = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for body, arrival in zip(bodies, accumulate(gaps, initial=0.0), strict=True):
                await asyncio.sleep(max(began + arrival - time.perf_counter(), 0))
                await clients.acquire()
                group.create_task(client(body))
        return Outcome(load, time.perf_counter() - began, samples, errors)


def _body(load: Load, random: Random) -> bytes:
    prompt = " ".join(random.choices(_WORDS, k=load.input_len))
    body: dict[str, Any] = {
        "model": load.model,
        "max_tokens": load.output_len,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if load.api == "chat":
        body["messages"] = [{"role": "user", "content": prompt}]
    else:
        body["prompt"] = prompt
    if not load.disable_ignore_eos:
        body["ignore_eos"] = True
    return json.dumps(body).encode()


async def _request(server: Server, load: Load, body: bytes) -> Sample:
    path = "/v1/chat/completions" if load.api == "chat" else "/v1/completions"
    completion = Completion()
    text_times: list[float] = []
    began = time.perf_counter()
    try:
        async with asyncio.timeout(load.timeout), server.call(path, body) as content:
            async for data in content.iter_any():
                seconds = time.perf_counter() - began
                text_times += [seconds] * len(completion.feed(data))
    except TimeoutError:
        raise CommandError(f"not done after {load.timeout:g} s: see --timeout") from None
    completion.close()
    return Sample(
        text_times,
        time.perf_counter() - began,
        # A server that reports no usage is taken to count a token a word, and send one an event.
        prompt_tokens=completion.usage.get("prompt_tokens") or load.input_len,
        output_tokens=completion.usage.get("completion_tokens") or len(text_times),
    )


def _spread(values: list[float]) -> dict[str, float] | None:
    if not values:
        return None
    percentiles = {f"p{rank}": float(np.percentile(values, rank)) for rank in PERCENTILES}
    return {"mean": float(np.mean(values)), **percentiles, "max": max(values)}
