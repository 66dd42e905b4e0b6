"""Serve a model shape with random weights, time the standard workloads, and check logprobs.

python -m benchmarks.gpu benchmarks/shapes/qwen3-0.6b --json figures.json

A shape that is too large for transformers in float32 is timed with --no-logprobs, and checked with
--layers 4 --workloads.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from benchmarks import logprobs, roofline
from radixmesh.bench import suite
from radixmesh.bench.workloads import SEEDS
from radixmesh.services.worker.config import read_config
from tests.support.mesh import Mesh


def show(result: suite.Result) -> None:
    print(
        {key: round(v, 3) if type(v) is float else v for key, v in result.items() if key != "runs"}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("--workloads", nargs="*", default=suite.NAMES)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--streams", type=int, default=3, help="repeats as separate streams")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--layers", type=int, help="instead of the shape's")
    parser.add_argument("--logprobs", action=argparse.BooleanOptionalAction, default=True)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.layers:
            config = read_config(options.shape).with_values(num_hidden_layers=options.layers)
            options.shape = Path(folder)
            (options.shape / "config.json").write_text(json.dumps(config.stored))
        sys.exit(not measure(options, flags))


def measure(options: argparse.Namespace, flags: list[str]) -> bool:
    run = {"repeats": options.repeats, "timeout": 60, "on_result": show}

    began = time.monotonic()
    with Mesh(options.shape, "--load-format", "dummy", *flags) as mesh:
        report: suite.Result = {"start_seconds": time.monotonic() - began}
        sizes = {name: psutil.Process(pid).memory_info().rss for name, pid in mesh.pids().items()}
        report["resident_mb"] = {name: round(size / 1e6) for name, size in sizes.items()}
        kv_tokens = report["kv_tokens"] = mesh.server_info()["max_total_num_tokens"]
        try:
            results = suite.run(mesh.url, options.workloads, **run)
            if "W4" in options.workloads:
                results += suite.run(mesh.url, ["W4"], prefixes=8, **run)
            if options.streams:
                run["repeats"] = options.streams
                results += suite.run(mesh.url, options.workloads, ["grpc", "http"], **run)
            probes = logprobs.probe(mesh.url) if options.logprobs else []
        finally:
            print(mesh.log(), file=sys.stderr)
    config = read_config(options.shape)
    report["rooflines"] = {
        name: roofline.roofline(config, name, kv_tokens, roofline.evenly_touched(config))
        for name in options.workloads
        if name in SEEDS
    }
    on_gpu = torch.cuda.is_available()
    report["device"] = torch.cuda.get_device_name() if on_gpu else "cpu"
    if probes:
        device = torch.device("cuda" if on_gpu else "cpu")
        report["logprobs"] = logprobs.compare(options.shape, probes, device)
    print(report)
    if options.json:
        options.json.write_text(json.dumps(report | {"results": results}, indent=1))
    passed = not probes or report["logprobs"]["passed"]
    return passed and not any("error" in each for each in results)


if __name__ == "__main__":
    main()
