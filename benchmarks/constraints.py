"""What constraints cost and what jump-forward gains, through the whole mesh with random weights.

python -m benchmarks.constraints benchmarks/shapes/llama-3.1-8b [WORKER'S FLAGS]

The model loads once: only the scheduler starts again, to turn jump-forward on.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from statistics import median

from benchmarks.vocabulary import words_and_tokenizer
from radixmesh import Client, Request
from radixmesh.client import Result
from tests.support.mesh import RADIXMESH, ROOT, wait_until
from tests.support.ports import free_ports

PROMPT_TOKENS = 64
_COUNTERS = "steps", "device_busy_seconds", "device_idle_seconds", "guide_seconds"


class Services:
    def __init__(self, folder: Path, worker_flags: list[str]) -> None:
        port, self.grpc_port = free_ports(2)
        self._url = f"http://127.0.0.1:{port}"
        names = "tokenizer", "detokenizer", "scheduler", "worker"
        at = {name: f"--{name}-address=unix:{folder}/{name}" for name in names}
        model = [str(folder), "--load-format=dummy"]
        public = [f"--port={port}", f"--grpc-port={self.grpc_port}", "--shutdown-timeout=0"]
        self._flags = {
            "worker": [*model, at["worker"], *worker_flags],
            "scheduler": [at["scheduler"], at["worker"]],
            "detokenizer": [*model, at["detokenizer"], at["scheduler"]],
            "tokenizer": [*model, at["tokenizer"]],
            "gateway": [
                *public,
                at["tokenizer"],
                at["detokenizer"],
                f"--store-path={folder}/store",
            ],
        }
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, jump_forward: bool) -> None:
        """Or, if they run, only another scheduler."""
        for name in ["scheduler"] if self._processes else self._flags:
            self.stop(name)
            flags = [*self._flags[name], "--log-level=warning"]
            flags += ["--disable-jump-forward"] * (name == "scheduler" and not jump_forward)
            self._processes[name] = subprocess.Popen([*RADIXMESH, "run", name, *flags], cwd=ROOT)
        wait_until(self._answers, 400)

    def stop(self, *names: str) -> None:
        for name in names or list(self._processes):
            if process := self._processes.pop(name, None):
                process.kill()
                process.wait()

    def get(self, path: str) -> bytes:
        with urllib.request.urlopen(self._url + path, timeout=60) as response:
            return response.read()

    def counters(self) -> list[float]:
        (state,) = json.loads(self.get("/server_info"))["internal_states"]
        return [state[name] for name in _COUNTERS]

    def _answers(self) -> bool:
        if dead := [name for name, each in self._processes.items() if each.poll() is not None]:
            sys.exit(f"the {dead[0]} has ended")
        with suppress(OSError):
            return self.get("/health_generate") is not None
        return False


def closed(properties: dict[str, object]) -> dict[str, object]:
    rest = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **rest}


def text(most: int) -> dict[str, object]:
    """Random weights seldom close a string, so it runs to its limit, where masks cost most."""
    return {"type": "string", "maxLength": most}


def records_schema(words: list[str], tokens: int) -> dict[str, object]:
    """What extraction asks for: short keys, texts of several lengths, a number and choices."""
    values = [text(40), text(120), {"type": "integer", "minimum": 0, "maximum": 9999}]
    values += [{"enum": [f" {word}" for word in words[-6:]]}, {"type": "boolean"}, text(400)]
    record = closed({f" {word}": value for word, value in zip(words, values, strict=False)})
    count = max(tokens // 105, 1)
    return {"type": "array", "items": record, "minItems": count, "maxItems": count}


def form_schema(words: list[str], tokens: int) -> dict[str, object]:
    """Keys that make forced runs of 8 to 16 tokens, and answers of as many."""
    rng, fields = random.Random(0), {}
    for index in range(max(tokens // 23, 1)):
        key = "".join(f" {word}" for word in rng.sample(words, 13 - index * 4 % 9))
        fields[key] = text(rng.randint(45, 90))
    return closed(fields)


def follows(value: object, schema: dict) -> bool:
    """For the two schemas above, so that the benchmark needs no further package."""
    match schema:
        case {"enum": choices}:
            return value in choices
        case {"type": "object", "properties": fields}:
            same = isinstance(value, dict) and list(value) == list(fields)
            return same and all(follows(value[key], each) for key, each in fields.items())
        case {"type": "array", "items": item, "maxItems": count}:
            return len(value) == count and all(follows(each, item) for each in value)
        case {"type": "string", "maxLength": most}:
            return isinstance(value, str) and len(value) <= most
        case {"type": "integer", "maximum": most}:
            return type(value) is int and 0 <= value <= most
    return type(value) is bool


class Runs:
    def __init__(self, services: Services, client: Client, requests: int, repeats: int) -> None:
        self._services, self._client, self._repeats = services, client, repeats
        rng = random.Random(0)
        self._prompts = [rng.choices(range(10_000), k=PROMPT_TOKENS) for _ in range(requests)]
        self.figures: dict[str, dict[str, float]] = {}
        self.invalid = 0

    def constrained(self, name: str, schema: dict[str, object]) -> list[Result]:
        results = self._time(name, [{"json_schema": json.dumps(schema)}] * len(self._prompts))
        for result in results:
            stopped = result.finish_reason == "stop"
            self.invalid += not (stopped and follows(json.loads(result.text), schema))
        return results

    def free(self, name: str, like: list[Result]) -> None:
        self._time(name, [{"max_tokens": each.usage.output, "ignore_eos": True} for each in like])

    def warm_up(self, schema: dict[str, object]) -> None:
        self._client.generate_batch(self._prompts, json_schema=schema, max_tokens=24, temperature=1)

    def _time(self, name: str, options: list[dict]) -> list[Result]:
        requests = [
            Request(prompt, seed=seed, **own)
            for seed, (prompt, own) in enumerate(zip(self._prompts, options, strict=True))
        ]
        rates, before = [], self._services.counters()
        for repeat in range(self._repeats):
            began = time.perf_counter()
            # The salt keeps each run from the last one's prefixes.
            results = self._client.generate_batch(
                requests, temperature=1, cache_salt=f"{name} {repeat}", timeout=240
            )
            tokens = sum(result.usage.output for result in results)
            rates.append(tokens / (time.perf_counter() - began))
        steps, *seconds = (b - a for a, b in zip(before, self._services.counters(), strict=True))
        busy, idle, guides = (1e3 * each / steps for each in seconds)
        forced = sum(result.usage.forced for result in results) / tokens
        self.figures[name] = {"tokens_per_second": median(rates), "forced": forced}
        self.figures[name] |= {"busy_ms": busy, "idle_ms": idle, "guides_ms": guides}
        print(
            f"{name:22} {median(rates):8.0f} {tokens / len(results):7.0f} {forced:7.0%}"
            f"{steps / self._repeats:7.0f} {busy:8.2f} {idle:8.2f} {guides:10.2f}   "
            + " ".join(f"{rate:.0f}" for rate in rates),
            flush=True,
        )
        return results


def measure(services: Services, words: list[str], options: argparse.Namespace) -> dict[str, object]:
    records, form = records_schema(words, options.tokens), form_schema(words, options.tokens)
    services.start(jump_forward=False)
    with Client(f"127.0.0.1:{services.grpc_port}") as client:
        runs = Runs(services, client, options.requests, options.repeats)
        runs.warm_up(records)
        runs.warm_up(form)
        print("For each step: the device's busy and idle time, and the host's time on guides.")
        print(f"{'':22} tokens/s  length  forced  steps  busy ms  idle ms  guides ms   each run")
        runs.free("unconstrained", runs.constrained("records", records))
        stepped = runs.constrained("form", form)
        services.start(jump_forward=True)
        runs.warm_up(form)
        jumped = runs.constrained("form, jumping", form)
        runs.warm_up(records)
        runs.constrained("records, jumping", records)
    rate = {name: each["tokens_per_second"] for name, each in runs.figures.items()}
    same = sum(a.text == b.text for a, b in zip(stepped, jumped, strict=True))
    return {
        "constrained_over_unconstrained": rate["records"] / rate["unconstrained"],
        "jumping_over_stepping": rate["form, jumping"] / rate["form"],
        "forced_tokens_per_key": median(r.usage.forced for r in jumped) / len(form["properties"]),
        "invalid_outputs": runs.invalid,
        # In 16 bits a batch's shape changes the rounding, and so now and then a token.
        "same_text_when_jumping": f"{same} of {len(jumped)}",
        "runs": runs.figures,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=512, help="about how long an output is")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--json", type=Path)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        config = Path(shutil.copy(options.shape / "config.json", name))
        words, tokenizer = words_and_tokenizer(json.loads(config.read_text())["vocab_size"])
        tokenizer.save(f"{name}/tokenizer.json")
        Path(name, "tokenizer_config.json").write_text(
            '{"tokenizer_class": "PreTrainedTokenizerFast"}'
        )
        services = Services(Path(name), flags)
        try:
            report = measure(services, words[:1000], options)
        finally:
            services.stop()
    for key, value in report.items():
        if key != "runs":
            print(f"{key}: {value:.3f}" if isinstance(value, float) else f"{key}: {value}")
    if options.json:
        options.json.write_text(json.dumps(report, indent=1))
    sys.exit(bool(report["invalid_outputs"]))


if __name__ == "__main__":
    main()
