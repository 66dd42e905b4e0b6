"""A short causal convolution of each channel, then SiLU. A sequence keeps its last inputs."""

# Triton cannot compile the annotation that a growing tuple would need.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl
from torch import Tensor

from radixmesh.kernels.launch import OVERLAP, await_inputs
from radixmesh.kernels.recurrence import LOG2_E
from radixmesh.kernels.spans import Spans, is_single, read_span


@triton.jit
def _inputs(x, recent, places, inside, goes_on, STRIDE, CHANNELS, KEPT):
    """Places count from the span's first row. Those before it are among the recent inputs."""
    new = tl.load(x + places * STRIDE, inside & (places >= 0), other=0)
    old = tl.load(recent + (places + KEPT) * CHANNELS, inside & (places < 0) & goes_on, other=0)
    return new + old


@triton.jit
def _convolve(
    out, x, recent, taps, bias, table, positions, span, start,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, KEPT: tl.constexpr,
    RUNS: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """RUNS * RUN rows of a span, from its row `start`. A thread has a run of neighbouring rows."""
    first, rows, slot, goes_on = read_span(table, positions, span)
    columns = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[None, :]
    exists, places = columns < CHANNELS, (start + tl.arange(0, RUNS) * RUN)[:, None]
    x += first * STRIDE + columns
    out += first * CHANNELS + columns
    recent += slot * (KEPT * CHANNELS) + columns
    base, weights, seen = tl.load(bias + columns, exists), (), ()
    for tap in tl.static_range(KEPT + 1):
        weights += (tl.load(taps + tap * CHANNELS + columns, exists),)
    await_inputs()
    for row in tl.static_range(-KEPT, RUN):
        inside = exists & (places + row < rows)
        if row < 0:
            seen += (_inputs(x, recent, places + row, inside, goes_on, STRIDE, CHANNELS, KEPT),)
        else:
            seen += (tl.load(x + (places + row) * STRIDE, inside),)
    for row in tl.static_range(RUN):
        y = base.broadcast_to(RUNS, BLOCK)
        for tap in tl.static_range(KEPT + 1):
            y += seen[row + tap].to(tl.float32) * weights[tap]
        y /= 1 + tl.exp2(y * -LOG2_E)
        tl.store(out + (places + row) * CHANNELS, y, exists & (places + row < rows))
    # Only a span's first program reads the recent inputs, so it is the one to replace them.
    if start == 0:
        ages = tl.arange(0, triton.next_power_of_2(KEPT))[:, None]
        kept = exists & (ages < KEPT)
        left = _inputs(x, recent, rows - KEPT + ages, kept, goes_on, STRIDE, CHANNELS, KEPT)
        tl.debug_barrier()
        tl.store(recent + ages * CHANNELS, left, kept)


@triton.jit(do_not_specialize=["spans"])
def _singles(
    out, x, recent, taps, bias, table, positions, spans,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, KEPT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    span = tl.program_id(1)
    while is_single(table, span, spans):
        _convolve(
            out, x, recent, taps, bias, table, positions, span, 0,
            STRIDE, CHANNELS, KEPT, 1, 1, BLOCK,
        )  # fmt: skip
        span += tl.num_programs(1)
    await_inputs()


@triton.jit
def _chunks(
    out, x, recent, taps, bias, table, positions, owners, firsts, counts,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, KEPT: tl.constexpr,
    CHUNK: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    await_inputs()
    for chunk in range(tl.program_id(1), tl.load(counts + 2), tl.num_programs(1)):
        span = tl.load(owners + chunk)
        start = (chunk - tl.load(firsts + span)) * CHUNK
        _convolve(
            out, x, recent, taps, bias, table, positions, span, start,
            STRIDE, CHANNELS, KEPT, CHUNK // RUN, RUN, BLOCK,
        )  # fmt: skip


def convolve(
    x: Tensor,
    recent: Tensor,
    taps: Tensor,
    bias: Tensor,
    spans: Spans,
    block: int = 128,
    run: int = 8,
) -> Tensor:
    """`recent` is [states, taps - 1, channels]. There are no more taps than a chunk has rows."""
    out, channels = x.new_empty(x.shape), x.shape[1]
    tensors = out, x, recent, taps, bias, spans.table, spans.positions
    shape = x.stride(0), channels, len(taps) - 1
    grid = triton.cdiv(channels, 512), spans.single_programs(64)
    _singles[grid](*tensors, len(spans.table), *shape, 512, **OVERLAP)
    if chunks := spans.chunks:
        grid = triton.cdiv(channels, block), chunks.programs
        _chunks[grid](*tensors, *chunks[1:], *shape, chunks.size, run, block, **OVERLAP)
    return out
