"""Both backends' recurrences against the formulas, in steps of single rows and longer spans."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from radixmesh.kernels.spans import Spans, chunk_size
from radixmesh.services.worker.backends import fused_recurrence, plain_recurrence
from radixmesh.services.worker.parts.recurrence import Gating, Heads
from tests.support.gpu import ON_GPU, needs_gpu
from tests.support.recurrences import KINDS, by_token, describe, random_inputs, random_layer

MIXED = [(5, 9, 1), (1, 0, 1), (3, 7, 2), (0, 0, 65), (4, 30, 83)]
"""(slot, start, count). Slot 2 is idle."""


def with_kernels(layer, spans, *inputs, invariant=False):
    rows, long = len(inputs[0]), any(count > 1 for *_, count in spans)
    step = Spans.of(*describe(spans, len(spans) + 1, rows), long and chunk_size(inputs[0].dtype))
    return fused_recurrence.recur(step, *inputs, layer, invariant)


def with_torch(layer, spans, *inputs):
    slots, starts, counts = np.array(spans, np.int32).T
    step = SimpleNamespace(slots=slots, starts=starts, counts=counts)
    pool = SimpleNamespace(device=inputs[0].device, deterministic=False)
    scan = plain_recurrence.Scan(step, pool, len(layer.taps), layer.shifts.shape[1] > 1)
    return scan.run(*(x if x is None else x[: counts.sum()] for x in inputs), layer)


@pytest.fixture
def check(device):
    def run(backend, layer, spans, tolerance, edit=lambda *inputs: None):
        """Padding rows, and the slots in which sequences start, hold NaN."""
        rows = sum(count for *_, count in spans)
        inputs = random_inputs(layer, rows + 3)
        edit(*inputs)
        inputs[0][rows:] = inputs[1][rows:] = torch.nan
        for slot in (slot for slot, start, _ in spans if start == 0):
            layer.state.tensor[slot] = layer.recent.tensor[slot] = torch.nan
        outputs, states, recents = by_token(layer, spans, *inputs)
        got = backend(layer, spans, *inputs)[:rows]
        for ours, exact in (got, outputs), (layer.state.tensor.flatten(2), states.flatten(2)):
            sizes = exact.norm(dim=-1)
            assert ((ours - exact).norm(dim=-1) / sizes.maximum(sizes.mean())).max() < tolerance
        assert torch.equal(layer.recent.tensor.double(), recents)

    with device:
        yield run


@pytest.mark.parametrize("backend", [with_torch, with_kernels])
@pytest.mark.parametrize("kind", KINDS)
def test_a_mixed_step_in_float32(check, kind, backend):
    heads = Heads(2, 18, 2, 20) if kind == "columns" else Heads(2, 18, 1, 20)
    check(backend, random_layer(kind, heads, 6, torch.float32), MIXED, 2e-5)


@pytest.mark.parametrize("backend", [with_torch, with_kernels])
@pytest.mark.parametrize("kind", KINDS)
def test_strong_decays_beside_weak_ones_do_not_overflow(check, half, kind, backend):
    """A chunk's decay is far below the least float32, and half precision holds the states."""

    def forget_at_times(qkv, a, b):
        a.copy_(torch.where(torch.rand(a.shape) < 0.1, 3000, a - 6))

    layer = random_layer(kind, Heads(2, 16, 2, 16), 6, half, half, width=3)
    layer.rates.fill_(-16)
    check(backend, layer, [MIXED[0], MIXED[-1]], 3e-2 if ON_GPU else 4e-3, forget_at_times)


@pytest.mark.parametrize("kind", KINDS)
def test_row_by_row_a_span_may_be_cut_anywhere(check, half, kind):
    by_rows, heads = partial(with_kernels, invariant=True), Heads(2, 18, 2, 20)
    check(by_rows, random_layer(kind, heads, 6, torch.float32), MIXED[:3], 2e-5)
    layer = random_layer(kind, heads, 2, half, half)
    inputs = random_inputs(layer, 7)
    pieces = [
        by_rows(
            layer, [(1, start, end - start)], *(x if x is None else x[start:end] for x in inputs)
        )
        for start, end in [(0, 4), (4, 5), (5, 7)]
    ]
    assert torch.cat(pieces).equal(by_rows(layer, [(0, 0, 7)], *inputs))
    assert torch.equal(*layer.state.tensor)


@pytest.mark.parametrize("kind", KINDS)
def test_large_states_in_plain_torch(check, kind):
    check(with_torch, random_layer(kind, Heads(4, 64, 2, 128), 6, torch.float32), MIXED[:3], 2e-5)


@needs_gpu
@pytest.mark.parametrize(
    ("kind", "heads"),
    [
        ("mamba", Heads(96, 80, 8, 128)),
        ("mamba", Heads(32, 128, 1, 256)),
        ("delta", Heads(32, 128, 16, 128)),
        ("columns", Heads(32, 128, 32, 128)),
    ],
)
def test_real_shapes_with_more_spans_than_programs(check, kind, heads):
    def repeat_a_token(qkv, a, b):
        """Equal keys are the hardest case for the delta rule's inverse."""
        qkv[-100:] = qkv[-100].clone()

    counts = [1] * 20 + [*range(2, 22), 64, 128, 300]
    spans = [(slot, slot % 3, count) for slot, count in enumerate(counts)]
    layer = random_layer(kind, heads, len(spans), torch.bfloat16)
    check(with_kernels, layer, spans, 2e-2, repeat_a_token)
    check(with_kernels, layer, [(slot, 9, 1) for slot in range(30)], 1e-2)


@pytest.mark.parametrize(
    "options",
    [{"sigmoid": True}, {"size": 20}, {"size": 20, "sigmoid": True}, {"size": 550, "first": True}],
)
def test_gating(device, close, options):
    x, (gates, _) = torch.randn(2, 1100).to(device), torch.randn(2, 2200).to(device).chunk(2, 1)
    gains = torch.randn(1100).to(device) if "size" in options else None
    gating = Gating(gains, eps=0.1, **options)
    close(fused_recurrence.gate(x.clone(), gates, gating), plain_recurrence.gate(x, gates, gating))
