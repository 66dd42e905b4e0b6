"""Serve a model shape with random weights, time the standard workloads, and check logprobs.

python -m benchmarks.gpu benchmarks/shapes/qwen3-0.6b --json figures.json
"""

import argparse
import json
import sys
import time
from pathlib import Path

import torch

from benchmarks import logprobs
from radixmesh.bench import suite
from tests.support.mesh import Mesh


def show(result: suite.Result) -> None:
    print(
        {key: round(v, 3) if type(v) is float else v for key, v in result.items() if key != "runs"}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("--workloads", nargs="+", default=suite.NAMES)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--streams", type=int, default=3, help="repeats as separate streams")
    parser.add_argument("--json", type=Path)
    options, flags = parser.parse_known_args()
    run = {"repeats": options.repeats, "timeout": 60, "on_result": show}

    began = time.monotonic()
    with Mesh(options.shape, "--load-format", "dummy", *flags) as mesh:
        report: suite.Result = {"start_seconds": time.monotonic() - began}
        try:
            results = suite.run(mesh.url, options.workloads, **run)
            if "W4" in options.workloads:
                results += suite.run(mesh.url, ["W4"], prefixes=8, **run)
            if options.streams:
                run["repeats"] = options.streams
                results += suite.run(mesh.url, options.workloads, ["grpc", "http"], **run)
            probes = logprobs.probe(mesh.url)
        finally:
            print(mesh.log(), file=sys.stderr)
    on_gpu = torch.cuda.is_available()
    report["device"] = torch.cuda.get_device_name() if on_gpu else "cpu"
    report["logprobs"] = logprobs.compare(
        options.shape, probes, torch.device("cuda" if on_gpu else "cpu")
    )
    print(report)
    if options.json:
        options.json.write_text(json.dumps(report | {"results": results}, indent=1))
    sys.exit(not report["logprobs"]["passed"] or any("error" in each for each in results))


if __name__ == "__main__":
    main()
