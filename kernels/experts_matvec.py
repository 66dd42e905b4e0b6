"""The experts' products for so few rows that each choice may read its own weights, unsorted."""

# Triton builds tuples by adding to them, and takes no annotations on its variables.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl
from torch import Tensor

from radixmesh.kernels.experts import activate
from radixmesh.kernels.launch import OVERLAP, await_inputs
from radixmesh.kernels.mixtures import Activation, Routes


@triton.jit
def _block(weight, expert, n, k, HELD: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    """Zeros, unless the expert is held."""
    at = weight + (expert * N + n).to(tl.int64)[:, None] * K + k
    inside = (expert >= 0) & (expert < HELD) & (k < K)
    return tl.load(at, inside, other=0, eviction_policy="evict_first")


@triton.jit(do_not_specialize=["first"])
def _up(
    out,
    x,
    weight,
    bias,
    experts,
    scales,
    first,
    HELD: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    COUNT: tl.constexpr,
    GATE: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    await_inputs()
    pair, k = tl.program_id(1), tl.arange(0, BLOCK_K)[None, :]
    expert = tl.load(experts + pair) - first
    v = tl.load(x + pair // COUNT * K + k, k < K, other=0)
    held = (expert >= 0) & (expert < HELD)
    n = tl.minimum(tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), N - 1)
    y = tl.sum(_block(weight, expert, n, k, HELD, N, K).to(tl.float32) * v.to(tl.float32), 1)
    if scales is not None:
        y *= tl.load(scales + pair)
    if bias is not None:
        y += tl.load(bias + expert * N + n, held, other=0)
    y = activate(y[None, :], GATE, LIMIT, ALPHA)
    WIDTH: tl.constexpr = N * y.shape[1] // BLOCK_N
    column = tl.program_id(0) * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    tl.store(out + pair * WIDTH + column, tl.where(held, y, 0), column < WIDTH)


def up_tiling(block_k: int) -> tuple[int, int]:
    """Rows of the weight for each program, and its warps."""
    return min(max(4096 // block_k, 2), 16), min(max(block_k // 512, 4), 16)


def up(
    routes: Routes, weight: Tensor, bias: Tensor | None, first: int, activation: Activation
) -> Tensor:
    """[pairs, width]"""
    (held, n, k), (x, experts, weights) = weight.shape, routes
    gate, limit, alpha, weighted = activation
    out = x.new_empty(experts.numel(), n // 2 if gate else n)
    block_k = triton.next_power_of_2(k)
    block_n, warps = up_tiling(block_k)
    _up[triton.cdiv(n, block_n), len(out)](
        *(out, x, weight, bias, experts, weights if weighted else None, first),
        *(held, n, k, experts.shape[1], int(gate), limit, alpha, block_n, block_k),
        num_warps=warps,
        **OVERLAP,
    )
    return out


@triton.jit(do_not_specialize=["first"])
def _down(
    out,
    x,
    weight,
    bias,
    experts,
    scales,
    first,
    HELD: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    COUNT: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EARLY: tl.constexpr,
):
    """A program makes a few outputs from all of a row's choices.

    It starts only once `_up` has waited for the routes, so its first blocks of weights can set out
    before its own wait.
    """
    BLOCKS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    pairs, k = tl.program_id(1) * COUNT, tl.arange(0, BLOCK_K)[None, :]
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    n = tl.minimum(column, N - 1)
    chosen, early = (), ()
    for turn in tl.static_range(COUNT):
        chosen += (tl.load(experts + pairs + turn, cache_modifier=".cg") - first,)
    for step in tl.static_range(min(EARLY, COUNT * BLOCKS)):
        early += (
            _block(weight, chosen[step // BLOCKS], n, step % BLOCKS * BLOCK_K + k, HELD, N, K),
        )
    await_inputs()
    out += tl.program_id(1) * N + column
    y = tl.load(out, (column < N) & ADD, other=0).to(tl.float32)
    products = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for turn in tl.static_range(COUNT):
        held = (chosen[turn] >= 0) & (chosen[turn] < HELD)
        scale = 1.0 if scales is None else tl.load(scales + pairs + turn, held, other=0)
        if bias is not None:
            y += tl.load(bias + chosen[turn] * N + n, held, other=0).to(tl.float32) * scale
        for block in tl.static_range(BLOCKS):
            at = block * BLOCK_K + k
            if turn * BLOCKS + block < EARLY:
                w = early[turn * BLOCKS + block]
            else:
                w = _block(weight, chosen[turn], n, at, HELD, N, K)
            v = tl.load(x + (pairs + turn) * K + at, at < K, other=0).to(tl.float32)
            products += w.to(tl.float32) * (v * scale)
    tl.store(out, y + tl.sum(products, 1), column < N)


def down_tiling(k: int) -> tuple[int, int, int, int]:
    """A block's outputs and inputs, how many blocks are read early, and the warps."""
    return 4, min(triton.next_power_of_2(k), 1024), 4, 4


def down(
    out: Tensor,
    routes: Routes,
    weight: Tensor,
    bias: Tensor | None,
    first: int,
    weighted: bool,
    add: bool,
) -> Tensor:
    """Must follow `up` at once, whose result is `routes.x`. If `weighted`, that was."""
    (held, n, k), (x, experts, weights) = weight.shape, routes
    block_n, block_k, early, warps = down_tiling(k)
    _down[triton.cdiv(n, block_n), len(out)](
        *(out, x, weight, bias, experts, None if weighted else weights, first),
        *(held, n, k, experts.shape[1], add, block_n, block_k, early),
        num_warps=warps,
        **OVERLAP,
    )
    return out
