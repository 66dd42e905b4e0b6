"""The indexer of sparse attention: it scores all of a row's keys, and lists the best ones' cells.

Its cache is [pages, page size, key size]. The work follows each row's position. A score is kept as
a rank: an integer from 0 that has the same order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixmesh.kernels.attention import Work
from radixmesh.kernels.latent import angles_at, block_of, cells_of, store_turned
from radixmesh.kernels.launch import OVERLAP, PROCESSORS, await_inputs

TILING = (128, 4, 3)


@triton.jit
def _store_index(
    cache,
    queries,
    keys,
    rope,
    positions,
    cells,
    gains,
    bias,
    eps,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
):
    row, c = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    h, d = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    cell = tl.load(cells + row).to(tl.int64)
    angles = angles_at(rope, tl.load(positions + row), d, HALF)
    await_inputs()
    if cell < 0:
        return
    queries, inside = queries + row * QUERY_STRIDE + h * SIZE + d, (h < HEADS) & (d < HALF)
    low, high = tl.load(queries, inside), tl.load(queries + HALF, inside)
    keys, cache = keys + row * KEY_STRIDE, cache + cell * SIZE
    x = tl.load(keys + c, c < SIZE, other=0).to(tl.float32)
    mean = tl.sum(x) / SIZE
    scale = tl.rsqrt(tl.sum(tl.where(c < SIZE, (x - mean) * (x - mean), 0)) / SIZE + eps)
    norm, rest = (keys, mean, scale, gains, bias), (c >= 2 * HALF) & (c < SIZE)
    tl.store(cache + c, _normed(norm, c, rest), rest)
    key_low, key_high = _normed(norm, d, d < HALF), _normed(norm, d + HALF, d < HALF)
    store_turned(cache + d, key_low, key_high, angles, d < HALF, HALF)
    store_turned(queries, low, high, angles, inside, HALF)


@triton.jit
def _normed(norm, c, inside):
    keys, mean, scale, gains, bias = norm
    x = (tl.load(keys + c, inside).to(tl.float32) - mean) * scale
    return x * tl.load(gains + c, inside) + tl.load(bias + c, inside)


def turn_and_store(
    cache: Tensor,
    queries: Tensor,
    keys: Tensor,
    rope: Tensor | None,
    work: Work,
    norm: tuple[Tensor, Tensor, float],
) -> None:
    """Turn the queries in place, and write each row's key to its cell."""
    sizes = *queries.shape[1:], 0 if rope is None else rope.shape[1] // 2
    _store_index[(len(queries),)](
        *(cache, queries, keys, rope, work.positions, work.cells, *norm),
        *(queries.stride(0), keys.stride(0), *sizes, *map(block_of, sizes)),
        **OVERLAP,
    )


@triton.jit
def _keys_of(step, row, BLOCK_SPANS: tl.constexpr):
    """A row's pages, and how many keys it has. Padding has none."""
    table, width, positions, spans, num_spans = step
    span = tl.arange(0, BLOCK_SPANS)
    words, inside = spans + 3 * span, span < num_spans
    within = row - tl.load(words, inside, other=0)
    own = (within >= 0) & (within < tl.load(words + 1, inside, other=0))
    slot = tl.max(tl.where(own, tl.load(words + 2, inside), -1))
    return table + slot * width, tl.where(slot < 0, 0, tl.load(positions + row) + 1)


@triton.jit(do_not_specialize=["num_spans", "first_row", "least"])
def _score(
    ranks,
    cache,
    queries,
    weights,
    table,
    positions,
    spans,
    num_spans,
    first_row,
    least,
    QUERY_STRIDE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK_SPANS: tl.constexpr,
):
    """Neighbouring programs have the same keys of neighbouring rows, which the L2 cache serves."""
    row = first_row + tl.program_id(0)
    length = tl.load(positions + row) + 1
    share = tl.cdiv(tl.maximum(tl.cdiv(length, tl.num_programs(1)), least), BLOCK_N) * BLOCK_N
    first = tl.program_id(1) * share
    await_inputs()
    if (length <= CHOSEN) | (first >= length):
        return
    pages, length = _keys_of((table, WIDTH, positions, spans, num_spans), row, BLOCK_SPANS)
    end, row = tl.minimum(first + share, length), row.to(tl.int64)
    h, d = tl.arange(0, BLOCK_HEADS)[None, :], tl.arange(0, BLOCK_D)
    queries += row * QUERY_STRIDE + h * SIZE + d[:, None]
    q = tl.load(queries, (h < HEADS) & (d[:, None] < SIZE), other=0)
    weights = tl.load(weights + row * WEIGHT_STRIDE + h, h < HEADS, other=0).to(tl.float32)
    ranks += tl.program_id(0).to(tl.int64) * 2 * WIDTH * PAGE
    for start in range(first, end, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        cells = cells_of(pages, n, end, PAGE)[:, None]
        keys = tl.load(cache + cells * SIZE + d[None, :], d[None, :] < SIZE, other=0)
        scores = tl.sum(tl.maximum(tl.dot(keys, q, input_precision="ieee"), 0) * weights, 1)
        bits = scores.to(tl.int32, bitcast=True)
        tl.store(ranks + n, (tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits) >> 1) + (1 << 30), n < end)


@triton.jit
def _count_from(ranks, count, least, BLOCK: tl.constexpr):
    found = 0
    for start in tl.range(0, count, BLOCK, num_stages=1):
        n = start + tl.arange(0, BLOCK)
        found += tl.sum((tl.load(ranks + n, n < count, other=-1) >= least).to(tl.int32))
    return found


@triton.jit(do_not_specialize=["num_spans", "first_row"])
def _choose(
    chosen,
    ranks,
    table,
    positions,
    spans,
    num_spans,
    first_row,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK_SPANS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Reads a row's ranks twice, and searches only among a few more than it takes."""
    row, lane = first_row + tl.program_id(0), tl.arange(0, BLOCK)
    pages, length = _keys_of((table, WIDTH, positions, spans, num_spans), row, BLOCK_SPANS)
    chosen += row.to(tl.int64) * CHOSEN
    await_inputs()
    if length <= CHOSEN:
        tl.store(chosen + lane, cells_of(pages, lane, length, PAGE), lane < length)
        return
    ranks += tl.program_id(0).to(tl.int64) * 2 * WIDTH * PAGE
    keys = ranks + WIDTH * PAGE

    # A floor that enough of the lanes' best ranks reach is reached by enough of all ranks.
    best = tl.full((BLOCK,), -1, tl.int32)
    for start in tl.range(0, length, BLOCK, num_stages=3):
        best = tl.maximum(best, tl.load(ranks + start + lane, start + lane < length, other=-1))
    floor = 0
    for bit in range(30, 14, -1):
        higher = floor + (1 << bit)
        floor = tl.where(tl.sum((best >= higher).to(tl.int32)) >= CHOSEN, higher, floor)
    count = 0
    for start in tl.range(0, length, BLOCK, num_stages=1):
        own = tl.load(ranks + start + lane, start + lane < length, other=-1)
        kept = (own >= floor).to(tl.int32)
        at = count + tl.cumsum(kept) - 1
        count += tl.sum(kept)
        tl.debug_barrier()
        tl.store(ranks + at, own, own >= floor)
        tl.store(keys + at, start + lane, own >= floor)
    tl.debug_barrier()

    # Enough ranks reach the floor, and too few the ceiling.
    ceiling, enough = tl.max(best).to(tl.int64) + 1, count
    while (enough > CHOSEN) & (ceiling - floor > 1):
        middle = ((ceiling + floor) // 2).to(tl.int32)
        found = _count_from(ranks, count, middle, BLOCK)
        if found >= CHOSEN:
            floor, enough = middle, found
        else:
            ceiling = middle.to(tl.int64)
    # Those above it fill the list from its start, and then the earliest of those on it.
    above, tied = 0, _count_from(ranks, count, tl.cast(floor, tl.int64) + 1, BLOCK)
    for start in tl.range(0, count, BLOCK, num_stages=1):
        own = tl.load(ranks + start + lane, start + lane < count, other=-1)
        key = tl.load(keys + start + lane, own >= floor, other=length)
        is_above, is_tied = (own > floor).to(tl.int32), (own == floor).to(tl.int32)
        at = tl.where(own > floor, above + tl.cumsum(is_above), tied + tl.cumsum(is_tied)) - 1
        tl.store(chosen + at, cells_of(pages, key, length, PAGE), (own >= floor) & (at < CHOSEN))
        above, tied = above + tl.sum(is_above), tied + tl.sum(is_tied)


def choose(
    count: int,
    cache: Tensor,
    queries: Tensor,
    weights: Tensor,
    work: Work,
    spans: Tensor,
    scratch: Tensor,
) -> Tensor:
    """[rows, count]: the cells of each row's best keys. As many rows go at once as `scratch` holds.

    A row takes two int32 for each key that its table has room for.
    """
    rows, heads, size = queries.shape
    table, chosen = work.page_table, queries.new_empty(rows, count, dtype=torch.int32)
    width, page_size, ranks = table.shape[1], cache.shape[1], scratch.view(torch.int32)
    at_once = len(ranks) // (2 * width * page_size)
    step = table, work.positions, spans, len(spans)
    shape = width, page_size, count, triton.next_power_of_2(len(table))
    block, warps, stages = TILING if cache.itemsize == 2 else (32, 4, 2)
    for first in range(0, rows, at_once):
        own = min(at_once, rows - first)
        shares = min(max(4 * PROCESSORS // own, 16), triton.cdiv(width * page_size, block))
        _score[own, shares](
            *(ranks, cache, queries, weights, *step, first, min(32 * own, 2048)),
            *(queries.stride(0), weights.stride(0), heads, size, block_of(heads), block_of(size)),
            *(block, *shape),
            num_warps=warps,
            num_stages=stages,
            **OVERLAP,
        )
        _choose[(own,)](
            *(chosen, ranks, *step, first, *shape, block_of(2 * count)), num_warps=8, **OVERLAP
        )
    return chosen
