"""What loading weights costs.

    python -m benchmarks.weights memory MODEL [serve's flags]
    python -m benchmarks.weights copy MODEL [serve's flags]

`memory` reads the model as a worker does, up to where a backend takes it. `copy` serves it, and
copies it from there into this process while one stream runs.
"""

import argparse
import dataclasses
import threading
import time

import numpy as np
import psutil
import torch

from radixmesh.cli import flags
from radixmesh.client import Client
from radixmesh.services.worker.group import Team
from radixmesh.services.worker.loading import read_model
from radixmesh.services.worker.tensors import tensors_of
from radixmesh.settings import Settings
from tests.support.mesh import Mesh
from tests.support.ports import free_ports


def load(settings: Settings) -> tuple[float, float]:
    """The seconds that it took, and the megabytes that the model holds."""
    began = time.perf_counter()
    built = read_model(settings, Team())
    if built.scope.weights.device.type == "cuda":
        torch.cuda.synchronize()
    held = {id(one): one.nbytes for one in tensors_of(built.model).values()}
    return time.perf_counter() - began, sum(held.values()) / 1e6


def memory(settings: Settings) -> None:
    process, used = psutil.Process(), []

    def watch() -> None:
        while True:
            used.append(process.memory_info().rss)
            time.sleep(0.002)

    if torch.cuda.is_available():
        torch.zeros(1, device="cuda")
    before = process.memory_info().rss
    threading.Thread(target=watch, daemon=True).start()
    seconds, held = load(settings)
    print(f"{held:.0f} MB held after {seconds:.1f} s, {time.process_time():.1f} s of CPU in all")
    print(f"the host's resident memory grew by at most {(max(used) - before) / 1e6:.0f} MB")
    if torch.cuda.is_available():
        print(f"the GPU held at most {torch.cuda.max_memory_allocated() / 1e6:.0f} MB")


def copy(settings: Settings, words: list[str]) -> None:
    address, times, done = f"127.0.0.1:{free_ports(1)[0]}", [], threading.Event()

    def stream(client: Client) -> None:
        while not done.is_set():
            times.append([])
            for _ in client.stream([1, 2, 3], max_tokens=1000, ignore_eos=True):
                times[-1].append(time.perf_counter())
                if done.is_set():
                    return

    with Mesh(*words, "--weights-address", address) as mesh, Client(mesh.grpc_address) as client:
        torch.zeros(1, device="cuda" if torch.cuda.is_available() else "cpu")
        (thread := threading.Thread(target=stream, args=[client])).start()
        time.sleep(1.5)
        began = time.perf_counter()
        own = {"load_format": "remote_instance", "seed_instance_address": address}
        seconds, held = load(dataclasses.replace(settings, **own))
        done.set()
        thread.join()
    print(f"copied {held:.0f} MB in {seconds:.1f} s")
    ends = np.concatenate([each[1:] for each in times])
    gaps = np.concatenate([np.diff(each) for each in times]) * 1000
    for name, own_gaps in ("before", gaps[ends < began]), ("during", gaps[ends >= began]):
        print(f"ms between chunks {name}: mean {own_gaps.mean():.2f}, most {own_gaps.max():.1f}")


def main() -> None:
    outer = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    outer.add_argument("what", choices=["memory", "copy"])
    options, words = outer.parse_known_args()
    flags.add_settings(inner := argparse.ArgumentParser(), None)
    settings = flags.read_settings(inner.parse_args(words), None)
    memory(settings) if options.what == "memory" else copy(settings, words)


if __name__ == "__main__":
    main()
