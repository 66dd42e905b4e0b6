"""Time batches through the offline Engine, and through the SDK's batch stream to the same mesh.

python -m benchmarks.engine benchmarks/shapes/qwen3-0.6b --workloads W1 W4 short
"""

import argparse
import statistics
import time
from collections.abc import Callable
from random import Random

from radixmesh import Client, Engine, Request
from radixmesh.bench import workloads

Requests = list[workloads.Request]


def short() -> workloads.Workload:
    """The Engine's worst case: it pays for each prompt, and these are soon done."""
    random = Random(0)
    requests = [workloads.Request(workloads.draw_ids(random, 16), 4) for _ in range(10_000)]
    return workloads.Workload("output tokens/s", requests)


def through_engine(engine: Engine, requests: Requests) -> int:
    params = [
        {"temperature": each.temperature, "max_new_tokens": each.output_tokens, "ignore_eos": True}
        for each in requests
    ]
    results = engine.generate(None, params, [each.prompt for each in requests], progress=False)
    return sum(len(result["output_ids"]) for result in results)


def through_sdk(engine: Engine, requests: Requests) -> int:
    prompts = (
        Request(each.prompt, temperature=each.temperature, max_tokens=each.output_tokens)
        for each in requests
    )
    with Client(engine.grpc_address) as client:
        return sum(
            result.usage.output for result in client.generate_batch(prompts, ignore_eos=True)
        )


def measure(
    engine: Engine, send: Callable[[Engine, Requests], int], workload: workloads.Workload
) -> tuple[float, float]:
    """The workload's figure, and the caller's CPU milliseconds for each prompt."""
    while not engine.flush_cache():
        time.sleep(0.05)
    if workload.primers:
        send(engine, workload.primers)
    began, cpu = time.perf_counter(), time.process_time()
    tokens = send(engine, workload.requests)
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    if tokens != workload.output_tokens:
        raise SystemExit(f"{tokens} tokens came back, not {workload.output_tokens}")
    return workload.figure(seconds), 1000 * cpu / len(workload.requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="a folder with a config.json")
    names = [*workloads.SEEDS, "short"]
    parser.add_argument("--workloads", nargs="+", choices=names, default=["W1", "short"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with Engine(options.shape, load_format="dummy") as engine:
        for name in options.workloads:
            workload = short() if name == "short" else workloads.standard(name)
            for send in through_engine, through_sdk:
                send(engine, workload.warm_up()[:256])
                runs = [measure(engine, send, workload) for _ in range(options.repeats)]
                figure, cpu = map(statistics.median, zip(*runs, strict=True))
                print(f"{name} {send.__name__}: {figure:.6g} {workload.unit}, {cpu:.2f} ms of CPU")


if __name__ == "__main__":
    main()
