"""Time a layer of experts in Qwen3-30B-A3B's shape on a GPU, or sweep its kernels' tilings.

python -m benchmarks.experts [--sweep] [--rows 1 256 8192]

Bandwidth counts only the weights of the experts that were chosen.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from statistics import mean, median

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from radixmesh.kernels import routing, rowwise
from radixmesh.kernels.experts import Tiling, choose_tiling, grouped
from radixmesh.kernels.gates import Gate
from radixmesh.kernels.mixtures import Activation, Choice, Routes
from radixmesh.services.worker.backends import fused_experts
from radixmesh.services.worker.layers import Linear, Norm, Stack
from radixmesh.services.worker.parts.experts import Experts, Router

EXPERTS, CHOICES, HIDDEN, WIDTH = 128, 8, 2048, 768


def rand(*shape: int, deviation: float = 1) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(0, deviation)


def micros(calls: list[Callable[[], object]]) -> float:
    """For each call, in a graph of them all."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for call in calls:
        call()
    graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    times = map(torch.cuda.Event.elapsed_time, events, events[1:])
    return 1000 * median(times) / len(calls)


class Layer:
    def __init__(self) -> None:
        up = Stack(rand(EXPERTS, 2 * WIDTH, HIDDEN, deviation=0.02), None)
        down = Stack(rand(EXPERTS, HIDDEN, WIDTH, deviation=0.02), None)
        self.experts = Experts(up, down, Activation(Gate.SILU), 0, EXPERTS)
        linear = Linear(rand(EXPERTS, HIDDEN, deviation=0.02))
        self.router = Router(linear, Choice(CHOICES, renormalize=True), None)
        self.norm = Norm(rand(HIDDEN).fill_(1), 1e-6)
        self.cells = torch.zeros(1 << 16, device="cuda", dtype=torch.int32)

    def inputs(self, rows: int) -> list[Tensor]:
        """Enough of them that the L2 cache does not keep what they choose."""
        return [rand(rows, HIDDEN) for _ in range(48 if rows <= 8 else 4)]

    def route(self, x: Tensor) -> Routes:
        if len(x) == 1:
            return fused_experts.route(x, self.norm, self.router, self.cells)
        normed = rowwise.add_norm(torch.empty_like(x), x, None, self.norm.weight, self.norm.eps)
        return fused_experts.route(normed, None, self.router, self.cells)

    def forward(self, x: Tensor) -> Tensor:
        return fused_experts.mix(None, self.route(x), self.experts)


def report(label: str, time: float, touched: float, pairs: int, values: int) -> None:
    """Each expert has this many values."""
    rates = (
        f"{2e-6 * touched * values / time:5.2f} TB/s {2e-6 * pairs * values / time:4.0f} TFLOP/s"
    )
    print(f"{label:28}{time:8.1f} µs {touched:6.1f} experts {rates}", flush=True)


def whole(layer: Layer, rows: int) -> None:
    inputs = layer.inputs(rows)
    touched = mean(len(layer.route(x).experts.unique()) for x in inputs)
    time = micros([partial(layer.forward, x) for x in inputs])
    report(f"layer, {rows} tokens", time, touched, rows * CHOICES, 3 * WIDTH * HIDDEN)


def alone(layer: Layer, rows: int) -> None:
    """One grouped product, with as many rows for each expert, beside torch's."""
    weight, x = layer.experts.up.weight, rand(rows, HIDDEN)
    chosen = torch.arange(rows, device=x.device).int()[:, None] // (rows // EXPERTS)
    order, tiling = routing.sort(chosen, 0, EXPERTS), choose_tiling(rows / EXPERTS, weight)
    ours = partial(grouped, Routes(x, chosen, x), order, weight, None, tiling)
    theirs = partial(torch._grouped_mm, x, weight.mT, order[1].cumsum(0).int())
    for name, call in ("product", ours), ("_grouped_mm", theirs):
        report(f"{name}, {rows} rows", micros([call] * 4), EXPERTS, rows, weight[0].numel())


def tilings(share: float) -> Iterator[Tiling]:
    for m, bulk in product((16, 32, 64, 128), (False, True)):
        if not min(share, 128) <= m <= max(4 * share, 16) and (m, share >= 64) != (64, True):
            continue
        sides = [(64, 128, 4, 3), (64, 256, 4, 3), (128, 64, 4, 4), (128, 128, 4, 3)]
        if m == 128:
            sides = [(128, 64, 8, 3), (256, 64, 8, 3), (256, 64, 8, 4)]
        yield from (Tiling(m, *each, bulk) for each in sides)


def sweep(layer: Layer, rows: int) -> None:
    routes, experts = layer.route(rand(rows, HIDDEN)), layer.experts
    order = routing.sort(routes.experts, 0, EXPERTS)
    inner = routes._replace(x=rand(rows * CHOICES, WIDTH))
    for name, given, weight, activation in (
        ("up", routes, experts.up.weight, experts.activation),
        ("down", inner, experts.down.weight, None),
    ):
        times = {}
        for tiling in tilings(rows * CHOICES / EXPERTS):
            call = partial(grouped, given, order, weight, None, tiling, activation)
            try:
                times[tiling] = micros([call] * 3)
            except OutOfResources:
                continue
        ranked = (
            f"{tuple(map(int, each))} {times[each]:.1f}" for each in sorted(times, key=times.get)
        )
        print(f"{name}, {rows} tokens:", *ranked, flush=True)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 4, 16, 64, 256, 1024, 8192])
    parser.add_argument("--sweep", action="store_true")
    options = parser.parse_args()
    with torch.cuda.stream(torch.cuda.Stream()):
        layer = Layer()
        for rows in options.rows:
            (sweep if options.sweep else whole)(layer, rows)
        for rows in () if options.sweep else (256, 65536):
            alone(layer, rows)


if __name__ == "__main__":
    main()
