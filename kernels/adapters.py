"""The products of LoRA adapters, y += B A x, for rows that each have their own.

The host gathers the rows of each adapter into tiles, so that a program reads its weights once.
"""

# Triton builds tuples by adding to them, and takes no annotations on its variables.
# mypy: disable-error-code="assignment, var-annotated"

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

_RANK, _EXPERT = tl.constexpr(BLOCK_RANK), tl.constexpr(EXPERT)
_MOST_SPLITS = 16


class Tiling(NamedTuple):
    height: int
    """Rows of a tile."""
    chunk: int
    """Inputs for each program of `shrink`, which takes them in `groups` runs of `k` at a time."""
    groups: int
    k: int
    stages: int
    n: int
    """Outputs for each program of `expand`."""
    warps: int


LOW = Tiling(16, 1024, 4, 128, 3, 256, 4)
SINGLE = Tiling(1, 1024, 4, 128, 3, 256, 4)
HIGH = Tiling(64, 2048, 1, 128, 4, 128, 4)


def choose_tiling(rows: int) -> Tiling:
    return LOW if rows <= 1024 else HIGH


@triton.jit
def _read_tile(tiles, expert_size, HEIGHT: tl.constexpr):
    """Its slot, its expert, how far that one's factors lie from the first's, and its rows."""
    if expert_size is not None:  # These tiles are made within the step.
        await_inputs()
    tile = tiles + tl.program_id(1) * (1 + HEIGHT)
    slot, row = tl.load(tile).to(tl.int64), tl.load(tile + 1 + tl.arange(0, HEIGHT)).to(tl.int64)
    expert, offset = 0, 0
    if expert_size is not None:
        expert, slot = slot // _EXPERT, slot % _EXPERT
        offset = expert * expert_size
    return slot, expert, offset, row


@triton.jit(do_not_specialize=["used", "used_stride"])
def _shrink(
    out,
    x,
    a,
    used,
    tiles,
    used_stride,
    image,
    expert_size,
    BLOCKS: tl.constexpr,
    MODULES: tl.constexpr,
    K: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    HEIGHT: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """A tile's product is too small for several warps, so each group of inputs is one's."""
    module, first = tl.program_id(0) % MODULES, tl.program_id(0) // MODULES * CHUNK
    slot, expert, offset, row = _read_tile(tiles, expert_size, HEIGHT)
    blocks = tl.load(used + slot * used_stride + expert * MODULES + module)
    rank = tl.arange(0, _RANK)
    a += (slot - 1) * BLOCKS * image + offset + module * _RANK * K
    if tl.program_id(2) < blocks:
        line = tl.minimum(first + tl.arange(0, 16)[None, :] * 64, K - 1)
        prefetch(a + tl.program_id(2).to(tl.int64) * image + rank[:, None] * K + line)
    await_inputs()
    k = tl.arange(0, GROUPS)[:, None, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, None, :]
    k += first
    real = row[:, None] >= 0
    cell = (tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
    for block in range(tl.program_id(2), blocks, tl.num_programs(2)):
        weights = a + tl.cast(block, tl.int64) * image + rank[None, :, None] * K + k
        inputs = x + row[None, :, None] // PAIRS_PER_ROW * K + k
        y = tl.zeros((GROUPS, HEIGHT, _RANK), tl.float32)
        for start in range(0, CHUNK, GROUPS * BLOCK_K):
            inside = k + start < K
            v = tl.load(inputs + start, real[None] & inside, other=0)
            w = tl.load(weights + start, inside, other=0)
            if GROUPS == 1:  # Only a product in two dimensions gets Hopper's instructions.
                v2, w2 = v.reshape(HEIGHT, BLOCK_K), w.reshape(_RANK, BLOCK_K)
                y = tl.dot(v2, w2.T, y.reshape(HEIGHT, _RANK), "ieee").reshape(1, HEIGHT, _RANK)
            else:
                y = tl.dot(v, w.permute(0, 2, 1), y, "ieee")
        at = (cell * BLOCKS + block) * tl.num_programs(0) + tl.program_id(0)
        tl.store(out + at * _RANK + rank[None, :], tl.sum(y, 0), real)


def shrink(
    x: Tensor, factors: Factors, tiles: Tensor, tiling: Tiling, pairs_per_row: int = 1
) -> Tensor:
    """A x, as [tiles, height, blocks, splits, modules, ranks]. The splits are still to be added.

    Each of `tiles` is a slot and then its rows, with -1 for none. Slot 0 is the base model.
    """
    _, blocks, modules, _, k = factors.a.shape
    block_k = tiling.k * 2 // x.itemsize
    step = tiling.groups * block_k
    chunk = triton.cdiv(max(min(tiling.chunk, k), triton.cdiv(k, _MOST_SPLITS)), step) * step
    shape = len(tiles), tiling.height, blocks, triton.cdiv(k, chunk), modules, BLOCK_RANK
    out = x.new_empty(shape, dtype=torch.float32)
    # Programs for blocks that an adapter lacks cost time, unless there are few programs anyway.
    _shrink[shape[3] * modules, len(tiles), blocks if len(tiles) <= 16 else 1](
        *(out, x, factors.a, factors.used, tiles, factors.used.stride(0), factors.a.stride(1)),
        *(
            factors.expert_size,
            blocks,
            modules,
            k,
            pairs_per_row,
            tiling.height,
            chunk,
            tiling.groups,
            block_k,
        ),
        num_stages=tiling.stages,
        **OVERLAP,
    )
    return out


@triton.jit
def _load_block(shrunk, real, used, block, SPLITS: tl.constexpr, MODULES: tl.constexpr):
    """Each module's [rows, splits, ranks]. All set out before the first is needed."""
    split, parts = tl.arange(0, triton.next_power_of_2(SPLITS))[None, :, None], ()
    shrunk += (block * SPLITS + split) * MODULES * _RANK
    for module in tl.static_range(MODULES):
        has = real[:, :, None] & (split < SPLITS) & (block < used[module])
        parts += (tl.load(shrunk + module * _RANK, has, other=0),)
    return parts


@triton.jit
def _change(parts, w, owner):
    change = tl.dot(tl.sum(parts[0], 1).to(w.dtype), w.T, input_precision="ieee")
    for module in tl.static_range(1, len(parts)):
        product = tl.dot(tl.sum(parts[module], 1).to(w.dtype), w.T, input_precision="ieee")
        change = tl.where(owner == module, product, change)
    return change


@triton.jit(do_not_specialize=["used", "used_stride"])
def _expand(
    out,
    base,
    shrunk,
    b,
    owners,
    used,
    tiles,
    used_stride,
    image,
    expert_size,
    BLOCKS: tl.constexpr,
    MODULES: tl.constexpr,
    SPLITS: tl.constexpr,
    N: tl.constexpr,
    GATE: tl.constexpr,
    LIMIT: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    slot, expert, offset, row = _read_tile(tiles, expert_size, HEIGHT)
    empty = tl.load(tiles + tl.program_id(1) * (1 + HEIGHT) + 1) < 0
    if empty if GATE else slot == 0:
        await_inputs()
        return
    n, rank = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, _RANK)[None, :]
    owner = tl.load(owners + n[None, :], n[None, :] < N)
    blocks, counts = 0, ()
    for module in tl.static_range(MODULES):
        counts += (tl.load(used + slot * used_stride + expert * MODULES + module),)
        blocks = tl.maximum(blocks, counts[module])
    b += (slot - 1) * BLOCKS * image + offset + n[:, None] * _RANK + rank
    w = tl.load(b, (n[:, None] < N) & (blocks > 0), other=0)
    await_inputs()
    if not GATE and LIMIT == 0:  # noqa: SIM102
        if blocks == 0:
            return
    real = row[:, None] >= 0
    cell = (tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)).to(tl.int64)[:, None, None]
    shrunk += cell * (BLOCKS * SPLITS * MODULES * _RANK) + rank[None]
    parts = _load_block(shrunk, real, counts, 0, SPLITS, MODULES)
    at, inside = row[:, None] * N + n[None, :], real & (n[None, :] < N)
    y = tl.load(base + at, inside, other=0)
    change = _change(parts, w, owner)
    if BLOCKS > 1:
        for block in tl.range(1, blocks, num_stages=1):
            w = tl.load(b + tl.cast(block, tl.int64) * image, n[:, None] < N, other=0)
            change += _change(_load_block(shrunk, real, counts, block, SPLITS, MODULES), w, owner)
    y = y.to(tl.float32) + change
    if GATE:
        half = tl.program_id(0) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        gated = gate_pairs(y.reshape(HEIGHT, BLOCK_N // 2, 2), GATE)
        tl.store(out + row[:, None] * (N // 2) + half, gated, real & (half < N // 2))
    else:
        if LIMIT > 0:
            y = tl.where(tl.abs(y) <= LIMIT, y, 0)
        tl.store(out + at, y, inside)


def expand(
    y: Tensor,
    shrunk: Tensor,
    factors: Factors,
    tiles: Tensor,
    tiling: Tiling,
    gate: Gate = Gate.NONE,
    finite: bool = False,
) -> Tensor:
    """y + B shrunk: in place, or with a gate, gated into new rows. See `finite_limit`."""
    n, (blocks, splits, modules) = y.shape[1], shrunk.shape[2:5]
    out = y.new_empty(len(y), n // 2) if gate else y
    _expand[triton.cdiv(n, tiling.n), len(tiles)](
        *(out, y, shrunk, factors.b, factors.owners, factors.used, tiles),
        *(
            factors.used.stride(0),
            factors.b.stride(1),
            factors.expert_size,
            blocks,
            modules,
            splits,
        ),
        *(n, int(gate), finite_limit(y.dtype) if finite else 0, tiling.height, tiling.n),
        num_warps=tiling.warps,
        **OVERLAP,
    )
    return out
