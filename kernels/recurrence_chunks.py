"""Mamba-2 and the delta rule for spans of several rows, a chunk at a time, on tensor cores.

With S the state before a chunk, as [key, value], and the chunk's tokens as rows of Q, K and V:

    R = V - probes * K @ S              (in Mamba-2, R = V)
    Y = reads * Q @ S + scores @ R
    S = fade * S + K.T @ (writes @ R)   (in Mamba-2, `writes` is diagonal)

One kernel prepares all that does not depend on S, for all chunks at once. A second walks through
each span's chunks. With a decay for each column, the first leaves Q, K and K.T already decayed.
Only sums of logarithms of decays are ever raised, none above 0, so nothing overflows.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixmesh.kernels.launch import HOPPER, OVERLAP, PROCESSORS, await_inputs
from radixmesh.kernels.recurrence import LOG2_E, Operands, inverse_lengths, softplus
from radixmesh.kernels.spans import Chunks, Spans, read_span

_FORGOTTEN = tl.constexpr(-44.0)
"""No logarithm of a decay is lower, so that their sums keep their precision."""


@triton.jit
def _dot(x, y, onto=None):
    return tl.dot(x, y.to(x.dtype), onto, input_precision="ieee")


@triton.jit
def _bounded(x, like):
    """Numbers of about 1 or less keep more digits in float16 than in bfloat16."""
    return x if like.dtype.element_ty == tl.float32 else x.to(tl.float16)


@triton.jit
def _invert(square, i, j, like, LEVELS: tl.constexpr):
    """Of 1 + the part of `square` below the diagonal, by joining diagonal blocks in pairs."""
    negated = tl.where(i > j, -square, 0)
    inverse = tl.where(i == j, 1, tl.where(i ^ j == 1, negated, 0))
    negated = _bounded(negated, like)
    for level in range(1, LEVELS):
        blocks = _bounded(inverse, like)
        joins = tl.where((i ^ j) >> level == 1, _dot(negated, blocks), 0)
        inverse = _dot(blocks, joins, inverse)
    return inverse


@triton.jit
def _find(table, owners, firsts, chunk, CHUNK: tl.constexpr):
    """A chunk's first row, and which of its rows exist."""
    span = tl.load(owners + chunk)
    start = (chunk - tl.load(firsts + span)) * CHUNK
    inside = start + tl.arange(0, CHUNK) < tl.load(table + 3 * span + 1)
    return (tl.load(table + 3 * span) + start).to(tl.int64), inside


@triton.jit(do_not_specialize=["rows"])
def _prepare_by_head(
    qkv, a, b, rates, shifts, skips, scores, writes, gains, fades,
    table, owners, firsts, counts, rows,
    A_STRIDE: tl.constexpr, B_STRIDE: tl.constexpr, LEVELS: tl.constexpr, TOGETHER: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr,
    KEY: tl.constexpr, KEY_BLOCK: tl.constexpr, BY_COLUMN: tl.constexpr,
):  # fmt: skip
    """A program has TOGETHER heads, which share their queries and keys."""
    CHUNK: tl.constexpr = 1 << LEVELS
    WIDTH: tl.constexpr = 2 * GROUPS * KEY + HEADS * SIZE
    tokens, columns = tl.arange(0, CHUNK), tl.arange(0, KEY_BLOCK)[None, :]
    i, j, first_head = tokens[:, None], tokens[None, :], tl.program_id(0) * TOGETHER
    await_inputs()
    chunks = tl.load(counts + 2)
    for chunk in tl.range(tl.program_id(1), chunks, tl.num_programs(1), disable_licm=True):
        first, inside = _find(table, owners, firsts, chunk, CHUNK)
        queries = qkv + first * WIDTH + first_head // (HEADS // GROUPS) * KEY + i * WIDTH + columns
        q = tl.load(queries, inside[:, None] & (columns < KEY), other=0)
        k = tl.load(queries + GROUPS * KEY, inside[:, None] & (columns < KEY), other=0)
        qk = _dot(q, k.T)
        if b is not None:
            q_gains, k_gains = inverse_lengths(q) * KEY**-0.5, inverse_lengths(k)
            qk *= q_gains[:, None] * k_gains[None, :]
            kk = _dot(k, k.T) * k_gains[:, None] * k_gains[None, :]
        for head in tl.range(first_head, first_head + TOGETHER, disable_licm=True):
            given = tl.load(a + (first + tokens) * A_STRIDE + head, inside, other=0)
            steps = tl.where(inside, softplus(given + tl.load(shifts + head)), 0)
            decays = tl.maximum(steps * (tl.load(rates + head) * LOG2_E), _FORGOTTEN)
            sums, total = tl.cumsum(decays), tl.sum(decays)
            between = tl.exp2(tl.where(i >= j, sums[:, None] - sums[None, :], -float("inf")))
            since_start, until_end = tl.exp2(sums), tl.exp2(total - sums)
            square = (first * HEADS + head) * CHUNK + i * (HEADS * CHUNK) + j
            if b is None:
                mixed = qk * between * steps[None, :] + tl.where(i == j, tl.load(skips + head), 0)
                reads, others = since_start, until_end * steps
            else:
                given = tl.load(b + (first + tokens) * B_STRIDE + head, inside, other=0)
                strengths = tl.sigmoid(given.to(tl.float32))
                solved = _invert(kk * between * strengths[:, None], i, j, qkv, LEVELS)
                solved *= strengths[None, :]
                mixed = _dot(_bounded(qk * between, qkv), solved)
                tl.store(writes + square, solved * (until_end * k_gains)[:, None], inside[:, None])
                reads, others = since_start * q_gains, since_start * k_gains
            tl.store(scores + square, mixed, inside[:, None])
            tl.store(gains + 2 * head * rows + first + tokens, reads, inside)
            tl.store(gains + (2 * head + 1) * rows + first + tokens, others, inside)
            tl.store(fades + chunk * HEADS + head, tl.exp2(total))


@cache
def _ranges(chunk: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """[ranges, token, token]: 1 for the tokens whose decays lie between a token and some place.

    That is the middle of its block of 2, 4, 8, ... tokens; then the chunk's start; then its end.
    """
    j = torch.arange(chunk, device=device)
    i, halves = j[:, None], [1 << level for level in range(chunk.bit_length() - 1)]
    middles = [(i ^ j < half) & ((j <= i) == (i & half > 0)) for half in halves]
    return torch.stack([*middles, j <= i, j > i]).to(dtype)


@triton.jit
def _decay(ranges, index, decays):
    CHUNK: tl.constexpr = decays.shape[0]
    cells = tl.arange(0, CHUNK)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    return tl.exp2(_dot(tl.load(ranges + cells + index * CHUNK * CHUNK), decays))


@triton.jit
def _prepare_by_column(
    qkv, a, b, rates, shifts, scores, writes, decayed, fades, ranges, table, owners, firsts, counts,
    A_STRIDE: tl.constexpr, B_STRIDE: tl.constexpr, LEVELS: tl.constexpr,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr,
    KEY: tl.constexpr, KEY_BLOCK: tl.constexpr, BY_COLUMN: tl.constexpr,
):  # fmt: skip
    """Two tokens are in different halves of just one block of 2, 4, 8, ... tokens.

    Their decay is the earlier one's up to that block's middle, times the later one's from there.
    So for each size of block, one product of decayed rows gives the scores of all such pairs.
    """
    CHUNK: tl.constexpr = 1 << LEVELS
    WIDTH: tl.constexpr = 2 * GROUPS * KEY + HEADS * SIZE
    tokens, whole = tl.arange(0, CHUNK), tl.arange(0, KEY_BLOCK)[None, :]
    i, j, head = tokens[:, None], tokens[None, :], tl.program_id(0)
    rate = tl.load(rates + head) * LOG2_E
    await_inputs()
    chunks = tl.load(counts + 2)
    for chunk in tl.range(tl.program_id(1), chunks, tl.num_programs(1), disable_licm=True):
        first, inside = _find(table, owners, firsts, chunk, CHUNK)
        queries = qkv + first * WIDTH + head // (HEADS // GROUPS) * KEY + i * WIDTH
        keys, exists = queries + GROUPS * KEY, inside[:, None] & (whole < KEY)
        q_gains = inverse_lengths(tl.load(queries + whole, exists, other=0))[:, None]
        k_gains = inverse_lengths(tl.load(keys + whole, exists, other=0))[:, None]
        qk, kk = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
        for start in range(0, KEY, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :]
            own, there = head * KEY + columns, inside[:, None] & (columns < KEY)
            given = tl.load(a + first * A_STRIDE + i * A_STRIDE + own, there, other=0)
            steps = softplus(given + tl.load(shifts + own, columns < KEY, other=0))
            decays = tl.where(there, tl.maximum(steps * rate, _FORGOTTEN), 0)
            fade = tl.exp2(tl.sum(decays, 0, keep_dims=True))
            tl.store(fades + chunk * (HEADS * KEY) + own, fade, columns < KEY)
            decays = _bounded(decays, qkv)
            q = _bounded(tl.load(queries + columns, there, other=0) * q_gains, qkv)
            k = _bounded(tl.load(keys + columns, there, other=0) * k_gains, qkv)
            target = decayed + first * (3 * HEADS * KEY) + i * (3 * HEADS * KEY) + own
            since_start = _decay(ranges, LEVELS, decays)
            tl.store(target, q * since_start * KEY**-0.5, there)
            tl.store(target + HEADS * KEY, k * since_start, there)
            tl.store(target + 2 * HEADS * KEY, k * _decay(ranges, LEVELS + 1, decays), there)
            qk = tl.where(i == j, _dot(q, k.T, qk), qk)
            for level in tl.range(LEVELS, num_stages=STAGES):
                shares = _decay(ranges, level, decays).to(k.dtype)
                faded, pairs = k * shares, (i ^ j) >> level == 1
                qk = tl.where(pairs, _dot(q * shares, faded.T, qk), qk)
                kk = tl.where(pairs, _dot(faded, faded.T, kk), kk)
        given = tl.load(b + (first + tokens) * B_STRIDE + head, inside, other=0)
        strengths = tl.sigmoid(given.to(tl.float32))
        solved = _invert(kk * strengths[:, None], i, j, qkv, LEVELS) * strengths[None, :]
        square = (first * HEADS + head) * CHUNK + i * (HEADS * CHUNK) + j
        mixed = _dot(_bounded(tl.where(i >= j, qk, 0), qkv), solved)
        tl.store(scores + square, mixed * KEY**-0.5, inside[:, None])
        tl.store(writes + square, solved, inside[:, None])


@triton.jit(do_not_specialize=["rows"])
def _scan(
    out, qkv, state, scores, writes, gains, fades, table, positions, firsts, counts, rows,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr,
    KEY: tl.constexpr, KEY_BLOCK: tl.constexpr, BY_COLUMN: tl.constexpr,
):  # fmt: skip
    """A program has BLOCK of one head's values. If BY_COLUMN, `gains` has the decayed rows."""
    WIDTH: tl.constexpr = 2 * GROUPS * KEY + HEADS * SIZE
    head, tokens, columns = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, KEY_BLOCK)
    values = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[None, :]
    i, is_value, is_key = tokens[:, None], values < SIZE, columns < KEY
    values += head * SIZE
    square = (i * HEADS + head) * CHUNK + tokens[None, :]
    await_inputs()
    for span in range(tl.load(counts) + tl.program_id(2), tl.load(counts + 1), tl.num_programs(2)):
        first, length, slot, goes_on = read_span(table, positions, span)
        cells = state + slot * (HEADS * SIZE * KEY) + values * KEY + columns[:, None]
        held = tl.load(cells, is_key[:, None] & is_value & goes_on, other=0).to(tl.float32)
        first_chunk = tl.load(firsts + span)
        for start in tl.range(0, length, CHUNK, num_stages=STAGES):
            row, inside = first + start, start + tokens < length
            there, own = inside[:, None] & is_key[None, :], (first_chunk + start // CHUNK) * HEADS
            before = held.to(out.dtype.element_ty)
            given = qkv + row * WIDTH + i * WIDTH
            v = tl.load(given + 2 * GROUPS * KEY + values, inside[:, None] & is_value, other=0)
            if BY_COLUMN:
                fade = tl.load(fades + (own + head) * KEY + columns, is_key, other=0)[:, None]
                at = gains + (row * 3 * HEADS + head) * KEY + i * (3 * HEADS * KEY) + columns
                v = (v - _dot(tl.load(at + HEADS * KEY, there, other=0), before)).to(v.dtype)
                y = _dot(tl.load(at, there, other=0), before)
                k = tl.load(at + 2 * HEADS * KEY, there, other=0)
            else:
                fade = tl.load(fades + own + head)
                at = given + head // (HEADS // GROUPS) * KEY + columns
                k = tl.load(at + GROUPS * KEY, there, other=0)
                reads = tl.load(gains + 2 * head * rows + row + tokens, inside, other=0)
                others = tl.load(gains + (2 * head + 1) * rows + row + tokens, inside, other=0)
                if writes is not None:
                    v = (v - others[:, None] * _dot(k, before)).to(v.dtype)
                y = reads[:, None] * _dot(tl.load(at, there, other=0), before)
            mine = row * (HEADS * CHUNK) + square
            if writes is None:
                u = others[:, None] * v
            else:
                u = _dot(tl.load(writes + mine, inside[:, None], other=0), v)
            y = _dot(tl.load(scores + mine, inside[:, None], other=0), v, y)
            held = _dot(k.T, u, held * fade)
            target = out + row * (HEADS * SIZE) + i * (HEADS * SIZE) + values
            tl.store(target, y, inside[:, None] & is_value)
        tl.store(cells, held, is_key[:, None] & is_value)


class Tiling(NamedTuple):
    together: int
    """Heads that one program prepares, or with a decay for each column, columns at a time."""
    preparing_stages: int
    values: int
    warps: int
    stages: int


def choose_tiling(shape: dict[str, int]) -> Tiling:
    """A span's chunks follow one another, so only heads and values can fill the GPU."""
    values = 64 if HOPPER and shape["KEY_BLOCK"] <= 128 and not shape["BY_COLUMN"] else 32
    while values > 16 and shape["HEADS"] * triton.cdiv(shape["SIZE"], values) <= PROCESSORS // 2:
        values //= 2
    stages = 1 if not HOPPER else 3 if shape["KEY_BLOCK"] <= 128 else 2
    return Tiling(64 if shape["BY_COLUMN"] else 4, 3, values, 4, stages)


def advance_chunks(
    operands: Operands, spans: Spans, chunks: Chunks, tiling: Tiling | None = None
) -> None:
    out, qkv, a, b, state, rates, shifts, skips = operands
    shape, rows = operands.shape, len(qkv)
    tiling, heads = tiling or choose_tiling(shape), shape["HEADS"]
    scores = qkv.new_empty(rows, heads, chunks.size)
    writes = None if b is None else torch.empty_like(scores)
    fades = shifts.new_empty(len(chunks.owners), *shifts.shape)
    step = spans.table, *chunks[1:]
    constants = *operands.strides, chunks.size.bit_length() - 1
    options = shape | OVERLAP | {"num_stages": 1}
    if shape["BY_COLUMN"]:
        gains = qkv.new_empty(rows, 3, *shifts.shape)
        dtype = torch.float32 if qkv.dtype == torch.float32 else torch.float16
        ranges = _ranges(chunks.size, qkv.device, dtype)
        block = min(tiling.together, shape["KEY_BLOCK"])
        _prepare_by_column[heads, chunks.programs](
            qkv, a, b, rates, shifts, scores, writes, gains, fades, ranges,
            *step, *constants, block, tiling.preparing_stages, **options,
        )  # fmt: skip
    else:
        gains, sharing = shifts.new_empty(heads, 2, rows), heads // shape["GROUPS"]
        together = max(n for n in range(1, tiling.together + 1) if sharing % n == 0)
        _prepare_by_head[heads // together, chunks.programs](
            qkv, a, b, rates, shifts, skips, scores, writes, gains, fades,
            *step, rows, *constants, together, **options,
        )  # fmt: skip
    grid = triton.cdiv(shape["SIZE"], tiling.values), heads, min(len(spans.table), 8)
    _scan[grid](
        out, qkv, state, scores, writes, gains, fades,
        spans.table, spans.positions, chunks.firsts, chunks.counts, rows,
        chunks.size, tiling.values, tiling.stages, **shape, num_warps=tiling.warps, **OVERLAP,
    )  # fmt: skip
