"""With fixed splits, a row has the same bits in every kind of step."""

from copy import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from radixmesh.kernels import attention_hopper, attention_splits
from radixmesh.kernels.attention import Rule
from radixmesh.mesh.v1.common_pb2 import Capacity
from radixmesh.services.worker.slots import ragged_range
from tests.kernels.test_latent import plain
from tests.support.gpu import ON_GPU
from tests.support.latents import Bench, Shape
from tests.support.pace import slow
from tests.support.paged import Sequence, whole_step

CASES = {
    "plain": ((2, 1, 128), 64, {}),
    "odd": ((3, 1, 80), 4, {"cap": 2.0, "sinks": True}),
    "window": ((2, 2, 16), 16, {"window": 150, "dtype": torch.float32}),
    "fp8": ((2, 1, 32), 64, {"window": 192, "chunked": True, "stored": torch.float8_e4m3fn}),
}
if ON_GPU:
    CASES |= {
        "llama": ((8, 2, 128), 64, {}),
        "triton": ((8, 2, 128), 64, {"gluon": False}),
        "oss": ((16, 2, 64), 16, {"window": 128, "sinks": True}),
        "gemma": ((4, 2, 256), 32, {"window": 4096, "cap": 50.0}),
        "chunks": ((10, 2, 128), 256, {"window": 8192, "chunked": True}),
        "half": ((7, 1, 128), 64, {"dtype": torch.float16}),
        "llama-fp8": ((8, 2, 128), 64, {"stored": torch.float8_e4m3fn}),
    }


@pytest.fixture(autouse=True)
def _products_in_order(monkeypatch):
    """The interpreter's are BLAS's, whose order depends on the shape."""

    def in_order(a, b, dtype):
        return np.add.accumulate(a[:, :, None].astype(dtype) * b, axis=1)[:, -1]

    monkeypatch.setattr(np, "matmul", in_order)


@pytest.mark.parametrize("case", [slow(name) if name in ("odd", "fp8") else name for name in CASES])
def test_every_kind_of_step_gives_the_same_bits(monkeypatch, device, half, close, case):
    shape, page_size, options = CASES[case]
    options = dict(options)
    if not options.pop("gluon", True):
        monkeypatch.setattr(attention_hopper, "KNOWN_GLUON", False)
    if not ON_GPU:
        monkeypatch.setattr(attention_splits, "SHORTEST", 128)
    if options.pop("sinks", False):
        options["sinks"] = 4 + torch.randn(shape[0], device=device)
    dtype, stored = options.pop("dtype", half), options.pop("stored", None)
    # The rows around `edge`, where a split ends, are computed in each way.
    edge, before, rows = (18432, 18432, 40) if ON_GPU else (256, 20, 4)
    rule = Rule(shape[2] ** -0.5, **options)
    sequence = Sequence(shape, rule, edge + 256, page_size, dtype, device, stored)
    positions, whole = sequence.attend([(0, edge - before, before + 20)])
    close(whole[-40:], sequence.expected(positions[-40:]))

    differing = []

    def same(spans, **changes):
        at, got = sequence.attend(spans, **changes)
        differing.append(int((got != whole[at - positions[0]]).sum()))
        return sequence.items

    anywhere = np.random.default_rng(0).integers(positions[0], edge, rows).tolist()
    same([(0, edge + 7, 1)], narrow_at_once=64)
    same([(0, edge - 2, 1), (0, edge - 9, 1)], narrow_at_once=5, streak=3)
    same([(0, position, 1) for position in anywhere], narrow_at_once=1)
    assert same([(0, edge - 3, 9), (0, anywhere[0], 1), (0, anywhere[1], 5)]).short
    assert not same([(0, edge - 7, 11), (0, anywhere[2], 2), (0, edge, 1)], short_rows=0).short
    if ON_GPU:  # So many rows beside a wide item go to Triton's narrow kernel.
        same([(0, edge - 150, 160), (0, edge + 1, 1), (0, anywhere[3], 1)], short_rows=0)
    if not rule.window:
        sharing = [(edge, edge + row % 20, 1) for row in range(rows)]
        assert len(same(sharing + [(edge - 99, edge - 1, 1)] * 4, least_saving=1).wide)
    assert not any(differing), differing


SMALL = Shape(3, 0, 40, 12, 14, 18, 28, 22)
LATENTS = [SMALL, SMALL._replace(chosen=150)]
LATENTS += [Shape(16), Shape(20), Shape(128), Shape(16, 2048)] if ON_GPU else []


@pytest.mark.parametrize("shape", LATENTS, ids=lambda shape: f"{shape.heads}-{shape.chosen}")
def test_latent_attention_too(monkeypatch, device, half, close, shape):
    """Each slot is a copy of one sequence, which a first step has computed."""
    if not ON_GPU:
        monkeypatch.setattr(attention_splits, "SHORTEST", 128)
    edge, before, rows = (9216, 1100, 70) if ON_GPU else (256, 5, 2)
    first, context = edge - before, edge + 64
    whole = Bench(shape, [(0, first, before + 4)], 16, half, device, context)
    whole.pool.deterministic = True
    queries, keys = whole.queries.clone(), whole.keys.clone()
    whole.describe()
    expected = whole.attend()
    if not shape.chosen:  # Rounding may choose other keys.
        close(expected[: before + 4], plain(whole)[0])

    differing = []

    def same(spans, streak=0, **changes):
        bench, step = copy(whole), whole_step([(0, *span) for span in spans], 16, context)
        step.page_table[:, : edge // 16 + 1] = whole.step.page_table[0, : edge // 16 + 1]
        step.page_table[:, edge // 16 + 1 :] = 0
        bench.step, bench.rows = step, len(step.tokens)
        bench.pool = replace(whole.pool, capacity=Capacity(page_size=16, num_slots=len(spans)))
        bench.describe(**changes)
        for _ in range(streak):
            step.starts += 1
            bench.lane.advance(step)
        at = ragged_range(step.starts[bench.items.order], step.counts[bench.items.order]) - first
        bench.queries, bench.keys = queries[at], keys[at]
        bench.work.parts.fill_(torch.nan)
        differing.append(int((bench.attend() != expected[at]).sum()))

    anywhere = np.random.default_rng(0).integers(first, edge, rows).tolist()
    same([(edge - 2, 1)], streak=3)
    same([(position, 1) for position in anywhere], narrow_at_once=1)
    same([(edge - 1, 2), *((position, 1) for position in anywhere[1:])])
    same([(edge - 3, 5), (edge + 1, 1)], short_rows=0)
    assert not any(differing), differing
