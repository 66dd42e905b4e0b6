"""Time one recurrent layer of each hybrid family on a GPU, between its two projections.

python -m benchmarks.states [--sweep] [SHAPE ...]

A decode step's bytes are its states, read and written once. Each time is of a CUDA graph that
runs the step over and over, on so many slots that no state stays in the L2 cache.
"""

import argparse
import math
from functools import partial
from itertools import product

import torch
from triton.runtime.errors import OutOfResources

from radixmesh.kernels.convolution import convolve
from radixmesh.kernels.recurrence import Operands, advance_singles
from radixmesh.kernels.recurrence_chunks import advance_chunks, choose_tiling
from radixmesh.kernels.spans import Spans, chunk_size
from radixmesh.services.worker.backends.fused_recurrence import gate, recur
from radixmesh.services.worker.parts.recurrence import Gating, Heads
from tests.support.recurrences import describe, random_inputs, random_layer

SHAPES = {
    "falcon-h1-0.5b": ("mamba", Heads(24, 64, 1, 128)),
    "falcon-h1-3b": ("mamba", Heads(32, 128, 1, 256)),
    "nemotron-3-nano": ("mamba", Heads(64, 64, 8, 128)),
    "qwen3-next": ("delta", Heads(32, 128, 16, 128)),
    "kimi-linear": ("columns", Heads(32, 128, 32, 128)),
}
STEPS = {
    "1 row": [1],
    "256 rows": [1] * 256,
    "8192 tokens": [8192],
    "64 x 128 tokens": [128] * 64,
    "128 rows + 2048 tokens": [1] * 128 + [2048],
}
SLOTS = 256


class Trial:
    """A step, in as many copies as fill 200 MB. Each copy has other slots."""

    def __init__(self, layer, gating, counts):
        self.layer, self.gating, self.rows = layer, gating, sum(counts)
        self.bytes = 2 * len(counts) * layer.state.tensor[0].nbytes
        self.inputs = random_inputs(layer, self.rows)
        chunk, self.steps = chunk_size(torch.bfloat16) * (max(counts) > 1), []
        for copy in range(math.ceil(400e6 / self.bytes) if self.rows == 1 else 4):
            spans = [((copy + index) % SLOTS, 1, count) for index, count in enumerate(counts)]
            self.steps.append(Spans.of(*describe(spans, min(self.rows, SLOTS), self.rows), chunk))
        self.gates = recur(self.steps[0], *self.inputs, layer)
        qkv, a, b = self.inputs
        fixed = layer.state.tensor, layer.rates, layer.shifts, layer.skips
        self.operands = Operands(self.gates.clone(), qkv.contiguous(), a, b, *fixed)

    def whole(self, step):
        gate(recur(step, *self.inputs, self.layer), self.gates, self.gating)

    def convolve(self, step, **options):
        layer = self.layer
        convolve(self.inputs[0], layer.recent.tensor, layer.taps, layer.bias, step, **options)

    def singles(self, step, **options):
        advance_singles(self.operands, step, **options)

    def chunks(self, step, **changes):
        tiling = choose_tiling(self.operands.shape)._replace(**changes)
        advance_chunks(self.operands, step, step.chunks, tiling)

    def microseconds(self, run):
        torch.cuda.empty_cache()  # Only this frees the memory of earlier graphs.
        run(self.steps[0])
        graph, times = torch.cuda.CUDAGraph(), []
        graph.capture_begin()
        for step in self.steps:
            run(step)
        graph.capture_end()
        for _ in range(4):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1000 / len(self.steps))
        return sorted(times)[1]


def variants(trial):
    """Each kernel's tilings. The two kernels of chunks are timed together."""

    def each(run, /, **choices):
        for values in product(*choices.values()):
            yield partial(run, **dict(zip(choices, values, strict=True)))

    if not trial.steps[0].chunks:
        yield from each(trial.singles, cells=[512, 1024, 2048, 4096], warps=[1, 2])
    elif trial.rows == 8192:
        together = [64] if trial.layer.shifts.shape[1] > 1 else [1, 8]
        yield from each(trial.convolve, block=[64, 128, 256], run=[4, 8, 16])
        yield from each(trial.chunks, together=together, preparing_stages=[1, 3])
        yield from each(trial.chunks, values=[16, 32, 64], stages=[2, 3])
        yield from each(trial.chunks, values=[32, 64], warps=[8])


def trials(name):
    kind, heads = SHAPES[name]
    layer, width = random_layer(kind, heads, SLOTS, torch.bfloat16), heads.count * heads.size
    gating = Gating(
        torch.ones(width), width // heads.groups if kind == "mamba" else heads.size, 1e-5
    )
    return ((step, Trial(layer, gating, counts)) for step, counts in STEPS.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, help=", ".join(SHAPES))
    parser.add_argument("--sweep", action="store_true", help="also time other tilings")
    options = parser.parse_args()
    torch.set_default_device("cuda")
    torch.cuda.set_stream(torch.cuda.Stream())
    for name in options.shapes:
        for step, trial in trials(name):
            time = trial.microseconds(trial.whole)
            speed = f"{trial.bytes / time / 1e3:.0f} GB/s"
            if trial.steps[0].chunks:
                speed = f"{trial.rows / time:.1f} M tokens/s"
            print(f"{name}, {step}: {time:.1f} us, {speed}", flush=True)
            for run in variants(trial) if options.sweep else ():
                try:
                    print(f"  {run.func.__name__} {run.keywords}: {trial.microseconds(run):.1f}")
                except OutOfResources as error:
                    print(f"  {run.func.__name__} {run.keywords}: {error}")


if __name__ == "__main__":
    main()
