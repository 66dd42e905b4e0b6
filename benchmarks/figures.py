"""Take every GPU figure of the docs again, and keep each command's output in a folder.

python -m benchmarks.figures FOLDER [NAME...] [--within SECONDS]

A figure that passed leaves NAME.log and is not taken again, so a run that was cut short can go on.
One that failed or was cut leaves NAME.failed. Compare only figures from the same card.
"""

import argparse
import math
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

SMALL = "benchmarks/shapes/qwen3-0.6b"
LARGE = "benchmarks/shapes/llama-3.1-8b"
EXPERTS = "benchmarks/shapes/qwen3-30b-a3b"
_BARE = "--streams 0 --no-logprobs"
_INVARIANT = "16:1x0+4096 16:64x4096 128:64x4096 16:1x4096"

FIGURES = {
    # Those with a target come first, each near the figure that it is a share of.
    "8b": f"gpu {LARGE} --streams 1",
    "drafts": f"speculation cost {LARGE} --repeats 1",
    "smooth": f"smoothness {LARGE} --inter-token-target-ms 30",
    "unsmoothed": f"smoothness {LARGE}",
    "8b-deterministic": f"gpu {LARGE} --repeats 1 {_BARE} --enable-deterministic-inference",
    "0.6b": f"gpu {SMALL} --streams 1",
    "0.6b-deterministic": f"gpu {SMALL} --repeats 1 {_BARE} --enable-deterministic-inference",
    "fp8-kv": f"gpu {SMALL} --workloads W1 {_BARE} --kv-cache-dtype fp8_e4m3",
    "fp8": f"gpu {LARGE} --workloads W2 W3 {_BARE} --quantization fp8",
    "int4": f"gpu {LARGE} --workloads W2 {_BARE} --torchao-config int4wo-128",
    "adapters": f"adapters {LARGE} --repeats 1",
    "constraints": f"constraints {LARGE} --repeats 3",
    "handover": f"handover {LARGE} --repeats 3 --cuda-graph-max-bs 64",
    "host-tier": f"host_tier {LARGE}",
    "pictures": "pictures benchmarks/shapes/qwen2.5-vl-7b",
    "one-result": f"determinism {SMALL} --load-format dummy --max-total-tokens 32768 "
    "--max-running-requests 96 --chunked-prefill-size 640",
    "survive": f"chaos survive {SMALL} --load-format dummy",
    "tracing": f"tracing {SMALL} --check",
    "experts": "experts",
    "latent": "latent",
    # The rest have no target.
    "hop": "hop",
    "0.6b-step": f"steps {SMALL} 1x400",
    "8b-step": f"steps {LARGE} 256x600",
    "gluon": f"steps {LARGE} 2x4096:prefill",
    "no-gluon": f"steps {LARGE} 2x4096:prefill --no-gluon",
    "packed": "packed",
    "packed-experts": "packed --experts --forms fp8-blocks int4wo-128",
    "packed-deterministic": "packed --forms int4wo-128 --rows 1 16 256 --deterministic",
    "latent-default": f"latent {_INVARIANT}",
    "latent-deterministic": f"latent {_INVARIANT} --deterministic",
    "states": "states",
    "eagle3": f"drafting {LARGE} eagle3 {LARGE}-eagle3",
    "engine": f"engine {SMALL} --workloads W1 W4 --repeats 1",
    "updates": f"updates {SMALL}",
    "copy": f"weights copy {SMALL} --load-format dummy",
    "30b": f"gpu {EXPERTS} --workloads W1 W2 --repeats 1 {_BARE} --mem-fraction-static 0.95",
    "30b-roofline": f"roofline {EXPERTS} --kv-tokens 175360 --measure",
    "30b-logprobs": f"gpu {EXPERTS} --layers 2 --workloads",
}
_STOP_SECONDS = 20


def take(name: str, folder: Path, seconds: float) -> bool:
    module, *arguments = FIGURES[name].split()
    command = [sys.executable, "-um", f"benchmarks.{module}", *arguments]
    with (path := folder / f"{name}.failed").open("w") as log:
        print(f"python -m benchmarks.{FIGURES[name]}", file=log, flush=True)
        child = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        code = child.wait(seconds)
    except subprocess.TimeoutExpired:
        child.send_signal(signal.SIGINT)  # so that it stops its servers
        with suppress(subprocess.TimeoutExpired):
            child.wait(_STOP_SECONDS)
        child.kill()
        return False
    if code == 0:
        path.rename(folder / f"{name}.log")
    return code == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=FIGURES, help=", ".join(FIGURES))
    parser.add_argument("--within", type=float, default=math.inf, help="seconds for all of them")
    options = parser.parse_args()
    if unknown := sorted({*options.names} - {*FIGURES}):
        parser.error(f"there is no figure called {unknown[0]}")
    options.folder.mkdir(parents=True, exist_ok=True)
    deadline, missing = time.monotonic() + options.within, []
    for name in options.names:
        if (options.folder / f"{name}.log").exists():
            continue
        began = time.monotonic()
        if began < deadline and take(name, options.folder, deadline - began):
            print(f"{name}: {time.monotonic() - began:.0f} s", flush=True)
        else:
            missing.append(name)
    sys.exit(f"failed, cut or not begun: {' '.join(missing)}" if missing else 0)


if __name__ == "__main__":
    main()
