"""What tracing every request costs on W1: two servers on one device take turns, one of them traced.

python -m benchmarks.tracing benchmarks/shapes/qwen3-0.6b --check --json tracing.json
"""

import argparse
import gzip
import json
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

import psutil

from radixmesh.bench import suite
from radixmesh.bench.workloads import SEEDS, standard
from tests.support.collector import Collector
from tests.support.mesh import Mesh, wait_until

MOST_COST = 0.02


def post(mesh: Mesh, path: str, body: dict) -> str:
    with urllib.request.urlopen(mesh.url + path, json.dumps(body).encode(), 330) as response:
        return response.read().decode()


def generate(mesh: Mesh, lengths: list[int], tokens: int, **fields: object) -> list[dict]:
    body = {
        "input_ids": [list(range(length, 2 * length)) for length in lengths],
        "sampling_params": {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True},
    }
    return json.loads(post(mesh, "/generate", body | fields))


def cpu_seconds(mesh: Mesh) -> Counter:
    return Counter(
        {one: sum(psutil.Process(pid).cpu_times()[:2]) for one, pid in mesh.pids().items()}
    )


def compare(meshes: dict[str, Mesh], workload: str, repeats: int) -> dict:
    runs: dict[str, list] = {name: [] for name in meshes}
    for repeat in range(repeats):
        for name in sorted(meshes, reverse=repeat % 2 == 1):
            before = cpu_seconds(meshes[name])
            [run] = suite.run(meshes[name].url, [workload], repeats=1)
            if "error" in run:
                sys.exit(run["error"])
            used = {one: round(s, 2) for one, s in (cpu_seconds(meshes[name]) - before).items()}
            kept = {
                key: run[key] for key in ("seconds", "figure", "device_idle_seconds", "preemptions")
            }
            runs[name].append(kept | {"cpu_seconds": used})
            print(name, runs[name][-1], flush=True)
    plain, traced = (median(run["seconds"] for run in runs[name]) for name in ("plain", "traced"))
    return {
        "plain_seconds": plain,
        "traced_seconds": traced,
        "cost": traced / plain - 1,
        "runs": runs,
    }


def check_profile(mesh: Mesh) -> dict:
    """One of the default length, which stops by itself in the middle of a request."""
    pids, began = mesh.pids(), time.monotonic()
    post(mesh, "/start_profile", {})
    started = time.monotonic()
    generate(mesh, [128] * 8, 1100)
    path = Path(post(mesh, "/stop_profile", {}).splitlines()[1])
    stopped = time.monotonic()
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    kinds = Counter(each.get("cat") for each in events)
    on_gpu = mesh.server_info()["device"] == "cuda"
    undisturbed = mesh.pids() == pids and "lost the worker" not in mesh.log()
    return {
        "start_seconds": started - began,
        "run_and_stop_seconds": stopped - started,
        "bytes": path.stat().st_size,
        "events": dict(kinds),
        "passed": undisturbed and kinds["kernel" if on_gpu else "cpu_op"] > 0,
    }


def check_dump(mesh: Mesh, folder: Path) -> dict:
    """The layers' outputs must add up to the final state, and the logits give the logprobs."""
    import torch

    answers = generate(mesh, [3, 70, 150], 3, return_logprob=True)
    told = [entry[0] for one in answers for entry in one["meta_info"]["output_token_logprobs"]]
    dumped, state_error = [], 0.0
    for path in folder.glob("*/Pass*.pt"):
        values = torch.load(path)
        parts = [
            values[name] for name in values if name.endswith(("tokens", "o_proj", "down_proj"))
        ]
        # A dummy norm's weights are 1, so it keeps a row's direction.
        both = torch.stack(parts).float().sum(0), values["model.norm"].float()
        errors = torch.sub(*map(torch.nn.functional.normalize, both)).norm(dim=1)
        state_error = max(state_error, errors.max().item())
        dumped += values["lm_head"].float().log_softmax(1).amax(1).tolist()
    logprob_error = max(min(abs(one - other) for other in dumped) for one in told)
    passed = state_error < 0.05 and logprob_error < 0.05
    return {"state_error": state_error, "logprob_error": logprob_error, "passed": passed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("--workload", choices=SEEDS, default="W1")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--max-total-tokens", default="262144", help="for each of the two servers")
    parser.add_argument("--check", action="store_true", help="also take a profile and a dump")
    parser.add_argument("--json", type=Path)
    options, flags = parser.parse_known_args()

    with ExitStack() as stack:
        collector = stack.enter_context(Collector())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start(*own: object) -> Mesh:
            pool = "--max-total-tokens", options.max_total_tokens
            mesh = Mesh(options.shape, "--load-format", "dummy", *pool, *flags, *own, wait=False)
            stack.enter_context(mesh)
            stack.callback(lambda: print(*trouble(mesh), sep="\n", end="", file=sys.stderr))
            return mesh

        tracing = "--enable-trace", "--otlp-traces-endpoint", collector.address
        meshes = {"plain": start(), "traced": start(*tracing, "--profile-dir", folder)}
        small = "--max-total-tokens", 2048, "--chunked-prefill-size", 128
        dumping = options.check and start(*small, "--debug-tensor-dump-output-folder", folder)
        for mesh in filter(None, [*meshes.values(), dumping]):
            mesh.wait_until_ready()

        report = compare(meshes, options.workload, options.repeats)
        wanted = 2 * len(standard(options.workload).requests) * options.repeats  # with warm-ups

        def arrived() -> bool:
            names = Counter(span.name for span in collector.spans())
            return all(
                names[name] >= wanted for name in ("sequence", "detokenize", "run", "prefill")
            )

        with suppress(AssertionError):
            wait_until(arrived, 5)
        report["spans"] = dict(Counter(span.service for span in collector.spans()))
        passed = report["cost"] <= MOST_COST and arrived()
        print({key: value for key, value in report.items() if key != "runs"}, flush=True)
        if options.json:  # A check that breaks must not lose these.
            options.json.write_text(json.dumps(report, indent=1))
        if dumping:
            print("dump", dump := check_dump(dumping, folder), flush=True)
            print("profile", profile := check_profile(meshes["traced"]), flush=True)
            passed = passed and dump["passed"] and profile["passed"]
    sys.exit(not passed)


def trouble(mesh: Mesh) -> list[str]:
    return [line for line in mesh.log().splitlines() if " INFO " not in line] + [""]


if __name__ == "__main__":
    main()
