"""Time the whole mesh on a CPU beside transformers at its best dtype, and check logprobs.

python -m benchmarks.cpu --json figures.json

Each request has 128 tokens in and 128 out, greedy. The mesh gets one streamed /v1/completions call
for each client, and transformers one `generate` call for the whole batch. The two take turns, and
a figure is the median of the rounds. Unknown flags go to `radixmesh serve`.
"""

import argparse
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from typing import Any
from urllib import request

import torch
import transformers
import uvloop

from benchmarks.logprobs import Probe
from radixmesh.bench import suite
from radixmesh.bench.workloads import Request, Workload, draw_ids
from tests.support.mesh import Mesh

TOKENS = 128
TARGETS = {1: 2.0, 16: 1.5}
"""The least speed-up that passes, by the number of clients."""

Models = dict[str, Any]


def time_mesh(url: str, prompts: list[list[int]]) -> float:
    async def measure() -> float:
        workload = Workload("output tokens/s", [Request(each, TOKENS) for each in prompts])
        async with suite.connect(url) as target:
            result = await suite.Bench(target, "http", timeout=600).workload(workload, repeats=1)
        assert not result["cached_tokens"]
        return float(result["seconds"])

    return uvloop.run(measure())


def time_transformers(model: Any, prompts: list[list[int]], tokens: int = TOKENS) -> float:
    """With `tokens` in and as many out."""
    ids = torch.tensor(prompts)[:, :tokens]
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    began = time.perf_counter()
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
    return time.perf_counter() - began


def compare_speed(url: str, models: Models, clients: int, rounds: int) -> dict[str, Any]:
    random = Random(clients)
    prompts = [draw_ids(random, TOKENS) for _ in range(clients)]
    # A dtype that the processor lacks would take minutes, so a short trial drops the hopeless.
    trials = [
        {name: time_transformers(model, prompts, 4) for name, model in models.items()}
        for _ in range(3)
    ]
    trial = {name: min(each[name] for each in trials) for name in models}
    sides = {"radixmesh": partial(time_mesh, url)} | {
        name: partial(time_transformers, model)
        for name, model in models.items()
        if trial[name] < 2 * min(trial.values())
    }
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, seconds in sides.items():
            rates[name].append(round(clients * TOKENS / seconds(prompts), 1))
    medians = {name: round(median(each), 1) for name, each in rates.items()}
    best = max(rates.keys() - {"radixmesh"}, key=medians.__getitem__)
    ratio = medians["radixmesh"] / medians[best]
    return {
        "clients": clients,
        "tokens_per_second": medians,
        "best_dtype": best,
        "speed_up": round(ratio, 2),
        "rounds": rates,
        "passed": ratio >= TARGETS[clients],
    }


def probe(url: str, prompt: list[int]) -> Probe:
    """The logprobs of 32 sampled tokens."""
    sampling = {"max_new_tokens": 32, "temperature": 1, "ignore_eos": True}
    body = json.dumps({"input_ids": prompt, "sampling_params": sampling, "return_logprob": True})
    call = request.Request(f"{url}/generate", body.encode(), {"Content-Type": "application/json"})
    with request.urlopen(call) as response:
        logprobs, tokens, _ = zip(
            *json.load(response)["meta_info"]["output_token_logprobs"], strict=True
        )
    return Probe([*prompt, *tokens[:-1]], torch.tensor([tokens]).T, torch.tensor([logprobs]).T)


@torch.inference_mode()
def compare_logprobs(models: Models, probes: list[Probe], dtype: str) -> dict[str, Any]:
    """The largest differences from transformers in float32: ours, and its own in bfloat16."""

    def logprobs(model: Any, each: Probe) -> torch.Tensor:
        logits = model(torch.tensor([each.ids]), logits_to_keep=len(each.tokens)).logits[0]
        return logits.float().log_softmax(-1).gather(1, each.tokens)

    exact = torch.cat([logprobs(models["float32"], each) for each in probes])
    rounded = torch.cat([logprobs(models["bfloat16"], each) for each in probes])
    ours = (torch.cat([each.logprobs for each in probes]) - exact).abs().max().item()
    theirs = (rounded - exact).abs().max().item()
    limit = 2 * theirs if dtype == "bfloat16" else theirs / 10
    return {"radixmesh": ours, "bfloat16": theirs, "passed": ours <= limit}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path)
    options, flags = parser.parse_known_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, options.model)
    models = {name: load(dtype=name) for name in ("float32", "bfloat16", "float16")}

    results = []
    with Mesh(options.model, "--device", "cpu", *flags) as mesh:
        dtype = mesh.server_info()["dtype"]
        report = {
            "torch": torch.__version__,
            "instructions": torch.backends.cpu.get_cpu_capability(),
            "threads": torch.get_num_threads(),
            "dtype": dtype,
        }
        print(report, flush=True)
        for clients in options.clients:
            results.append(compare_speed(mesh.url, models, clients, options.rounds))
            print(results[-1], flush=True)
        random = Random("logprobs")
        alone, *burst = [draw_ids(random, random.randint(1, 2 * TOKENS)) for _ in range(17)]
        probes = [probe(mesh.url, alone)]
        with ThreadPoolExecutor(len(burst)) as threads:
            probes += list(threads.map(partial(probe, mesh.url), burst))[::4]
    errors = compare_logprobs(models, probes, dtype)
    print("largest logprob errors:", errors)
    if options.json:
        report |= {"results": results, "logprobs": errors}
        options.json.write_text(json.dumps(report, indent=1))
    sys.exit(not all(each["passed"] for each in [*results, errors]))


if __name__ == "__main__":
    main()
