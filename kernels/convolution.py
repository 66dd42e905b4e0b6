"""A short causal convolution of each channel, then SiLU. A sequence keeps its last inputs."""

import triton
import triton.language as tl
from torch import Tensor

from radixmesh.kernels.launch import OVERLAP, await_inputs
from radixmesh.kernels.spans import Spans, is_single, read_span


@triton.jit
def _inputs(x, recent, places, inside, goes_on, STRIDE, CHANNELS, KEPT):
    """Places count from the span's first row. Those before it are among the recent inputs."""
    places = places[:, None]
    new = tl.load(x + places * STRIDE, inside & (places >= 0), other=0)
    old = tl.load(recent + (places + KEPT) * CHANNELS, inside & (places < 0) & goes_on, other=0)
    return new + old


@triton.jit
def _convolve(
    out, x, recent, taps, bias, table, positions, span, start,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, KEPT: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """ROWS rows of a span, from its row `start`."""
    first, rows, slot, goes_on = read_span(table, positions, span)
    columns = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[None, :]
    exists, places = columns < CHANNELS, start + tl.arange(0, ROWS)
    inside = exists & (places < rows)[:, None]
    x += first * STRIDE + columns
    recent += slot * (KEPT * CHANNELS) + columns
    y = tl.load(bias + columns, exists).broadcast_to(ROWS, BLOCK)
    await_inputs()
    for tap in tl.static_range(KEPT + 1):
        seen = _inputs(x, recent, places + (tap - KEPT), inside, goes_on, STRIDE, CHANNELS, KEPT)
        y += seen.to(tl.float32) * tl.load(taps + tap * CHANNELS + columns, exists)
    tl.store(out + (first + places[:, None]) * CHANNELS + columns, y * tl.sigmoid(y), inside)
    # Only a span's first program reads the recent inputs, so it is the one to replace them.
    if start == 0:
        ages = tl.arange(0, triton.next_power_of_2(KEPT))
        kept = exists & (ages < KEPT)[:, None]
        left = _inputs(x, recent, rows - KEPT + ages, kept, goes_on, STRIDE, CHANNELS, KEPT)
        tl.debug_barrier()
        tl.store(recent + ages[:, None] * CHANNELS, left, kept)


@triton.jit(do_not_specialize=["spans"])
def _singles(
    out, x, recent, taps, bias, table, positions, spans,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, KEPT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    span = tl.program_id(1)
    while is_single(table, span, spans):
        _convolve(
            out, x, recent, taps, bias, table, positions, span, 0, STRIDE, CHANNELS, KEPT, 1, BLOCK
        )
        span += tl.num_programs(1)
    await_inputs()


@triton.jit
def _chunks(
    out, x, recent, taps, bias, table, positions, owners, firsts, counts,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, KEPT: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    await_inputs()
    for chunk in range(tl.program_id(1), tl.load(counts + 2), tl.num_programs(1)):
        span = tl.load(owners + chunk)
        start = (chunk - tl.load(firsts + span)) * CHUNK
        _convolve(
            out, x, recent, taps, bias, table, positions, span, start,
            STRIDE, CHANNELS, KEPT, CHUNK, BLOCK,
        )  # fmt: skip


def convolve(
    x: Tensor, recent: Tensor, taps: Tensor, bias: Tensor, spans: Spans, block: int = 64
) -> Tensor:
    """`recent` is [states, taps - 1, channels]. There are no more taps than a chunk has rows."""
    out, channels = x.new_empty(x.shape), x.shape[1]
    tensors = out, x, recent, taps, bias, spans.table, spans.positions
    shape = x.stride(0), channels, len(taps) - 1
    grid = triton.cdiv(channels, 512), spans.single_programs
    _singles[grid](*tensors, len(spans.table), *shape, 512, **OVERLAP)
    if chunks := spans.chunks:
        grid = triton.cdiv(channels, block), chunks.programs
        _chunks[grid](*tensors, *chunks[1:], *shape, chunks.size, block, **OVERLAP)
    return out
