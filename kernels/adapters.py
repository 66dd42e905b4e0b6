"""The products of LoRA adapters, y += B A x, for rows that each have their own.

The host gathers the rows of each adapter into tiles, so that a program reads its weights once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixmesh.kernels.factors import BLOCK_RANK, Factors, finite_limit
from radixmesh.kernels.gates import Gate
from radixmesh.kernels.launch import OVERLAP, await_inputs, prefetch
from radixmesh.kernels.rowwise import gate_pairs

EXPERT = 1 << 16
"""A tile of an expert's pairs adds this to its slot, times the expert's place in its stack."""

MOST_BESIDE = 192
"""A product of more rows leaves no room for another kernel."""

_RANK, _EXPERT = tl.constexpr(BLOCK_RANK), tl.constexpr(EXPERT)
_MOST_SPLITS = 16


class Tiling(NamedTuple):
    height: int
    """Rows of a tile: a multiple of 8."""
    chunk: int
    """Inputs for each program of `shrink`, which takes them in `groups` runs of `k` at a time."""
    groups: int
    k: int
    stages: int
    n: int
    """Outputs for each program of `expand`."""


LOW = Tiling(16, 2048, 4, 64, 3, 128)
PAIRS = LOW._replace(height=8)
HIGH = Tiling(64, 4096, 1, 128, 4, 128)


def choose_tiling(rows: int) -> Tiling:
    """As measured on Hopper, where LOW's shared memory fits beside a product of 49 to 128 rows."""
    if rows <= 48 or 128 < rows <= MOST_BESIDE:
        return LOW._replace(k=128)
    return LOW if rows <= 1024 else HIGH


@triton.jit
def _read_tile(
    tiles, used, used_stride, image, expert_size,
    BLOCKS: tl.constexpr, MODULES: tl.constexpr, HEIGHT: tl.constexpr,
):  # fmt: skip
    """Its slot, where its rows, its entries of `used` and its factors are, and its most blocks."""
    if expert_size is not None:  # These tiles are made within the step.
        await_inputs()
    tile = tiles + tl.program_id(1) * (1 + HEIGHT)
    slot = tl.load(tile) % _EXPERT
    first = (slot - 1).to(tl.int64) * BLOCKS * image
    used += slot * used_stride
    if expert_size is not None:
        expert = tl.load(tile) // _EXPERT
        first += expert.to(tl.int64) * expert_size
        used += expert * MODULES
    blocks = 0
    for module in tl.static_range(MODULES):
        blocks = tl.maximum(blocks, tl.load(used + module))
    return slot, tile + 1, used, first, blocks


@triton.jit(do_not_specialize=["used", "used_stride"])
def _shrink(
    out, x, a, tiles, used, used_stride, image, expert_size,
    BLOCKS: tl.constexpr, MODULES: tl.constexpr, HEIGHT: tl.constexpr, K: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr, CHUNK: tl.constexpr, GROUPS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A tile's product is too small for several warps, so each group of inputs is one's."""
    module, first = tl.program_id(0) % MODULES, tl.program_id(0) // MODULES * CHUNK
    _, rows, used, offset, blocks = _read_tile(
        tiles, used, used_stride, image, expert_size, BLOCKS, MODULES, HEIGHT
    )
    row, own = tl.load(rows + tl.arange(0, HEIGHT))[None, :, None], tl.load(used + module)
    rank, block = tl.arange(0, _RANK), tl.program_id(2)
    a += offset + block.to(tl.int64) * image + module * _RANK * K
    if block < own:
        line = tl.minimum(first + tl.arange(0, 32)[None, :] * 64, K - 1)
        prefetch(a + rank[:, None] * K + line)
    await_inputs()
    if block >= blocks:
        return
    k = tl.arange(0, GROUPS)[:, None, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, None, :]
    k += first
    x += (row // PAIRS_PER_ROW).to(tl.int64) * K + k
    a += rank[None, :, None] * K + k
    y = tl.zeros((GROUPS, HEIGHT, _RANK), tl.float32)
    end = tl.where(block < own, tl.minimum(CHUNK, K - first), 0)
    for start in range(0, end, GROUPS * BLOCK_K):
        inside = k + start < K
        v = tl.load(x + start, (row >= 0) & inside, other=0)
        w = tl.load(a + start, inside, other=0)
        if GROUPS == 1:  # Only a product in two dimensions gets Hopper's instructions.
            v2, w2 = v.reshape(HEIGHT, BLOCK_K), w.reshape(_RANK, BLOCK_K)
            y = tl.dot(v2, w2.T, y.reshape(HEIGHT, _RANK), "ieee").reshape(1, HEIGHT, _RANK)
        else:
            y = tl.dot(v, w.permute(0, 2, 1), y, "ieee")
    at = (tl.program_id(1) * BLOCKS + block).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    cell = tl.arange(0, HEIGHT)[:, None] * _RANK + rank[None, :]
    tl.store(out + at * HEIGHT * _RANK + cell, tl.sum(y, 0))


def shrink(
    x: Tensor, factors: Factors, tiles: Tensor, tiling: Tiling, pairs_per_row: int = 1
) -> Tensor:
    """A x, as [tiles, blocks, splits, modules, height, ranks]. The splits are still to be added.

    Each of `tiles` is a slot and then its rows, with -1 for none. Slot 0 is the base model.
    """
    _, blocks, modules, _, k = factors.a.shape
    block_k = tiling.k * 2 // x.itemsize
    step = tiling.groups * block_k
    chunk = triton.cdiv(max(min(tiling.chunk, k), triton.cdiv(k, _MOST_SPLITS)), step) * step
    shape = len(tiles), blocks, triton.cdiv(k, chunk), modules, tiling.height, BLOCK_RANK
    out = x.new_empty(shape, dtype=torch.float32)
    _shrink[shape[2] * modules, len(tiles), blocks](
        *(out, x, factors.a, tiles, *_layout(factors), tiling.height),
        *(k, pairs_per_row, chunk, tiling.groups, block_k),
        num_stages=tiling.stages,
        **OVERLAP,
    )
    return out


@triton.jit
def _as_operand(x):
    """[rows, 32] in an order of the columns in which a thread's eight are those it has loaded."""
    return x.reshape(x.shape[0], 4, 4, 2).permute(0, 2, 1, 3).reshape(x.shape[0], 32)


@triton.jit
def _add_block(y, shrunk, w, wanted, SPLITS: tl.constexpr, SPLIT: tl.constexpr, ODD: tl.constexpr):
    """Tensor cores take 16 rows, so each of our 8 goes in twice.

    First for the even outputs, and then for the odd ones, whose shrunk rows lie ODD further. A row
    of `w` has the ranks of one output of each kind.
    """
    m = tl.arange(0, 16)[:, None, None]
    split = tl.arange(0, triton.next_power_of_2(SPLITS))[None, :, None]
    shrunk += m // 8 * ODD + m % 8 * _RANK + split * SPLIT + tl.arange(0, _RANK)[None, None, :]
    t = tl.sum(tl.load(shrunk, (split < SPLITS) & wanted, other=0), 1).to(w.dtype)
    t = tl.where(m // 8 == tl.arange(0, 2)[None, :, None], t[:, None, :], 0)
    return tl.dot(_as_operand(t.reshape(16, 32)), _as_operand(w).T, y, "ieee")


@triton.jit
def _change(
    shrunk, w, b, held, image, blocks,
    BLOCKS: tl.constexpr, SPLITS: tl.constexpr, SPLIT: tl.constexpr, ODD: tl.constexpr,
):  # fmt: skip
    """Of 8 rows, as [rows, runs of outputs, 32]. `w` is the first block of `b`."""
    y = _add_block(
        tl.zeros((16, w.shape[0]), tl.float32), shrunk, w, blocks > 0, SPLITS, SPLIT, ODD
    )
    if BLOCKS > 1:
        for block in tl.range(1, blocks, num_stages=1):
            more = tl.load(b + tl.cast(block, tl.int64) * image, held, other=0)
            y = _add_block(y, shrunk + block * SPLITS * SPLIT, more, True, SPLITS, SPLIT, ODD)
    RUNS: tl.constexpr = w.shape[0] // 16
    return y.reshape(2, 8, RUNS, 2, 4, 2).permute(1, 2, 4, 3, 5, 0).reshape(8, RUNS, 32)


@triton.jit(do_not_specialize=["used", "used_stride"])
def _expand(
    out, base, shrunk, b, owners, tiles, used, used_stride, image, expert_size,
    BLOCKS: tl.constexpr, MODULES: tl.constexpr, HEIGHT: tl.constexpr, SPLITS: tl.constexpr,
    N: tl.constexpr, GATE: tl.constexpr, LIMIT: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """One warp, whose threads load just what tensor cores want of them, and get what they store.

    With so little arithmetic for each weight, any exchange between threads would take the time.
    """
    slot, rows, used, offset, blocks = _read_tile(
        tiles, used, used_stride, image, expert_size, BLOCKS, MODULES, HEIGHT
    )
    count = tl.sum((tl.load(rows + tl.arange(0, HEIGHT)) >= 0).to(tl.int32))
    if count == 0 if GATE else slot == 0 if LIMIT > 0 else blocks == 0:
        await_inputs()
        return
    first, column = tl.program_id(0) * BLOCK_N, tl.arange(0, 32)[None, :]
    pair = tl.arange(0, BLOCK_N // 2)[:, None]
    pair = pair // 16 * 16 + pair % 8 // 2 * 4 + pair // 8 % 2 * 2 + pair % 2
    b += offset + first * _RANK + pair * 32 + column
    held = (pair * 32 + column < (N - first) * _RANK) | (N % BLOCK_N == 0)
    w = tl.load(b, held & (blocks > 0), other=0)
    run = first + 32 * tl.arange(0, BLOCK_N // 32)[None, :, None]
    n = run + column[None]
    MIXED: tl.constexpr = MODULES > 1 and not GATE
    lowest, highest = 0, 0
    if MIXED:
        owner = tl.load(owners + tl.minimum(first + tl.arange(0, BLOCK_N), N - 1)).to(tl.int32)
        lowest, highest = tl.min(owner), tl.max(owner)
    await_inputs()
    MODULE: tl.constexpr = HEIGHT * _RANK
    SPLIT: tl.constexpr = MODULES * MODULE
    ODD: tl.constexpr = SPLIT - MODULE if GATE else 0
    shrunk += tl.program_id(1).to(tl.int64) * (BLOCKS * SPLITS * SPLIT)
    for top in tl.range(0, count, 8, num_stages=1):
        row = tl.load(rows + top + tl.arange(0, 8)[:, None, None]).to(tl.int64)
        inside = (row >= 0) & ((n < N) | (N % BLOCK_N == 0))
        y = tl.load(base + row * N + n, inside, other=0)
        own = shrunk + top * _RANK
        change = _change(
            own + lowest * MODULE, w, b, held, image, blocks, BLOCKS, SPLITS, SPLIT, ODD
        )
        if MIXED:
            for module in tl.range(lowest + 1, highest + 1, num_stages=1):
                at = own + module * MODULE
                other = _change(at, w, b, held, image, blocks, BLOCKS, SPLITS, SPLIT, ODD)
                mine = tl.load(owners + n.broadcast_to(y.shape), inside) == module
                change = tl.where(mine, other, change)
        y = y.to(tl.float32) + change
        if GATE:
            half = run // 2 + tl.arange(0, 16)[None, None, :]
            gated = gate_pairs(y.reshape(8, BLOCK_N // 32, 16, 2), GATE)
            kept = (row >= 0) & ((half < N // 2) | (N % BLOCK_N == 0))
            tl.store(out + row * (N // 2) + half, gated, kept)
        else:
            if LIMIT > 0:
                y = tl.where(tl.abs(y) <= LIMIT, y, 0)
            tl.store(out + row * N + n, y, inside)


def expand(
    y: Tensor,
    shrunk: Tensor,
    factors: Factors,
    tiles: Tensor,
    tiling: Tiling,
    gate: Gate = Gate.NONE,
    finite: bool = False,
) -> Tensor:
    """y + B shrunk: in place, or with a gate, gated into new rows. See `finite_limit`.

    With a gate, the even outputs are the first module's, and the odd ones the last's.
    """
    n, block_n = y.shape[1], tiling.n if factors.b.itemsize == 2 else 64
    out = y.new_empty(len(y), n // 2) if gate else y
    _expand[triton.cdiv(n, block_n), len(tiles)](
        *(out, y, shrunk, factors.b, factors.owners, tiles, *_layout(factors), tiling.height),
        *(shrunk.shape[2], n, int(gate), finite_limit(y.dtype) if finite else 0, block_n),
        num_warps=1,
        **OVERLAP,
    )
    return out


def _layout(factors: Factors) -> tuple[object, ...]:
    a, used = factors.a, factors.used
    image = a.stride(0) // a.shape[1]  # A view gives a side of length 1 any stride.
    return used, used.stride(0), image, factors.expert_size, *a.shape[1:3]
