"""How long a call near the limits pauses another stream, with no model.

Run as `python -m benchmarks.pauses`.
"""

import json
import multiprocessing
import random
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from tests.gateway.front import Front

_PROMPT = [5] * 30_000
_BYTES = (16 << 20) - 100
_SCORED = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 20}


def _filled(field: str, entry: bytes) -> bytes:
    return b'{"%s": [%s]}' % (field.encode(), b",".join([entry] * (_BYTES // (len(entry) + 1))))


def calls() -> Iterator[tuple[str, str, Any]]:
    yield "an ordinary call", "/generate", {"text": "a"}
    for entry in b"1", b"[]", b"{}", b'"a"', b"[1]":
        yield f"16 MiB of {entry.decode()}", "/generate", _filled("input_ids", entry)
    keys = {f"k{number}": None for number in range(130_000)}
    yield "130,000 fields", "/generate", keys
    yield "2,048 prompts of 512 ids", "/generate", {"input_ids": [[]] + [[300] * 512] * 2047}
    yield "130,000 lists", "/generate", {"input_ids": [[300] * 7] * 130_000}
    yield "30,000 x 20 prompt logprobs", "/generate", {"input_ids": _PROMPT} | _SCORED
    echo = {"prompt": _PROMPT, "echo": True, "logprobs": 20, "max_tokens": 0}
    yield "the same, as an echo", "/v1/completions", echo
    chat = {"input_ids": [5], "logprobs": True, "top_logprobs": 20, "n": 64, "max_tokens": 400}
    yield "64 x 400 x 20 output logprobs", "/v1/chat/completions", chat
    texts = [random.Random(seed).choices(range(256, 1000), k=40) for seed in range(128)]
    for name, pattern in ("wide", r"(.?){120}\d"), ("never repeating", r"[a-m].{120}\d"):
        params = {"stop_regex": pattern, "max_new_tokens": 40}
        yield (
            f"128 x a {name} pattern",
            "/generate",
            {"input_ids": texts, "sampling_params": params},
        )


def post(url: str, body: Any) -> Any:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return urllib.request.urlopen(url, data)


def send(url: str, body: Any) -> None:
    with suppress(urllib.error.HTTPError), post(url, body) as response:
        response.read()


def main() -> None:
    steady = {"prompt": [300], "max_tokens": 32_000, "stream": True}
    with (
        tempfile.TemporaryDirectory() as model,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as caller,
    ):
        (Path(model) / "config.json").write_text('{"vocab_size": 1000}')
        with Front(model, context=32_768, step_seconds=0.005) as front:
            for name, path, body in calls():
                data = body if isinstance(body, bytes) else json.dumps(body).encode()
                with post(f"{front.url}/v1/completions", steady) as stream:
                    call, longest = caller.submit(send, front.url + path, data), 0.0
                    start = time.monotonic()
                    while not call.done():
                        before = time.monotonic()
                        stream.readline()
                        longest = max(longest, time.monotonic() - before)
                call.result()
                seconds = time.monotonic() - start
                print(f"{name:32} took {seconds:5.2f} s, and paused a stream for {longest:.2f} s")


if __name__ == "__main__":
    main()
