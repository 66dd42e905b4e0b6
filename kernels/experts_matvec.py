"""The experts' products for so few rows that each choice may read its own weights, unsorted."""

import triton
import triton.language as tl
from torch import Tensor

from radixmesh.kernels.experts import activate
from radixmesh.kernels.launch import OVERLAP, await_inputs
from radixmesh.kernels.mixtures import Activation, Routes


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
    n = expert * N + tl.minimum(tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), N - 1)
    at = weight + n.to(tl.int64)[:, None] * K + k
    w = tl.load(at, held & (k < K), other=0, eviction_policy="evict_first")
    y = tl.sum(w.to(tl.float32) * v.to(tl.float32), 1)
    if scales is not None:
        y *= tl.load(scales + pair)
    if bias is not None:
        y += tl.load(bias + n, held, other=0)
    y = activate(y[None, :], GATE, LIMIT, ALPHA)
    WIDTH: tl.constexpr = N * y.shape[1] // BLOCK_N
    column = tl.program_id(0) * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    tl.store(out + pair * WIDTH + column, tl.where(held, y, 0), column < WIDTH)


def up_tiling(block_k: int) -> tuple[int, int]:
    """Rows of the weight for each program, and its warps."""
    return min(max(8192 // block_k, 2), 16), min(max(block_k // 1024, 2), 16)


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
    BLOCK_COUNT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """A program makes a few outputs from all of a row's choices: [outputs, choices, inputs]."""
    row, turn = tl.program_id(1), tl.arange(0, BLOCK_COUNT)[None, :, None]
    pair, k = row * COUNT + turn, tl.arange(0, BLOCK_K)[None, None, :]
    # This starts only once `_up` has waited for the routes. So the weights can set out early.
    expert = tl.load(experts + pair, turn < COUNT, other=-1, volatile=True) - first
    held = (expert >= 0) & (expert < HELD)
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    n = expert * N + tl.minimum(column, N - 1)[:, None, None]
    weight += n.to(tl.int64) * K + k
    w = tl.load(weight, held & (k < K), other=0, eviction_policy="evict_first")
    await_inputs()
    scale = 1.0 if scales is None else tl.load(scales + pair, held, other=0)
    y = tl.load(out + row * N + column, (column < N) & ADD, other=0).to(tl.float32)
    products = tl.zeros(w.shape, tl.float32)
    for start in tl.static_range(0, K, BLOCK_K):
        inside = held & (k < K - start)
        if start:
            w = tl.load(weight + start, inside, other=0, eviction_policy="evict_first")
        v = tl.load(x + pair * K + start + k, inside, other=0)
        products += w.to(tl.float32) * (v.to(tl.float32) * scale)
    y += tl.sum(tl.sum(products, 1), 1)
    if bias is not None:
        y += tl.sum(tl.sum(tl.load(bias + n, held, other=0).to(tl.float32) * scale, 1), 1)
    tl.store(out + row * N + column, y, column < N)


def down_tiling(block_count: int, k: int) -> tuple[int, int, int]:
    """Outputs for each program, its inputs at a time, and its warps."""
    block_k = min(triton.next_power_of_2(k), 8192 // block_count)
    return min(8192 // (block_count * block_k), 16), block_k, 4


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
    block_count = triton.next_power_of_2(experts.shape[1])
    block_n, block_k, warps = down_tiling(block_count, k)
    _down[triton.cdiv(n, block_n), len(out)](
        *(out, x, weight, bias, experts, None if weighted else weights, first),
        *(held, n, k, experts.shape[1], add, block_count, block_n, block_k),
        num_warps=warps,
        **OVERLAP,
    )
    return out
