"""A linear layer on several rows, where a fused gate or an early start beats cuBLAS."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from radixmesh.kernels.launch import OVERLAP, PROCESSORS, await_inputs, prefetch
from radixmesh.kernels.rowwise import gate_pairs


class Tiling(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    parts: int = 1
    """The inputs are split into this many ranges, whose products someone else adds up."""
    tma: bool = True
    ahead: int = 0


@triton.jit
def _finish(out, y, bias, m, first_n, M, N, GATED: tl.constexpr):
    BLOCK_N: tl.constexpr = y.shape[1]
    n = first_n + tl.arange(0, BLOCK_N)[None, :]
    if bias is not None:
        y += tl.load(bias + n, (n < N) & (tl.program_id(2) == 0), other=0)
    if GATED:
        half = first_n // 2 + tl.arange(0, BLOCK_N // 2)[None, :]
        gated = gate_pairs(y.reshape(y.shape[0], BLOCK_N // 2, 2))
        width = tl.multiple_of(N // 2, 8)
        tl.store(out + m.to(tl.int64) * width + half, gated, (m < M) & (half < width))
    else:
        tl.store(out + (tl.program_id(2) * M + m).to(tl.int64) * N + n, y, (m < M) & (n < N))


@triton.jit(do_not_specialize=["M", "ahead"])
def _matmul(
    out,
    x_tiles,
    weight_tiles,
    weight,
    bias,
    M,
    N,
    K,
    part_size,
    ahead,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
):
    first_m, first_n = tl.program_id(0) * BLOCK_M, tl.program_id(1) * BLOCK_N
    first_k = tl.program_id(2) * part_size
    end_k = tl.minimum(first_k + part_size, K)
    rows = weight + tl.minimum(first_n + tl.arange(0, BLOCK_N), N - 1).to(tl.int64) * K
    if (
        (first_m == 0)
        & ((first_n * tl.num_programs(2)).to(tl.int64) * tl.minimum(ahead, part_size) < 1 << 23)
        & (ahead > 0)
        & (first_k < K)
    ):
        prefetch(rows + first_k, 2 * tl.minimum(end_k - first_k, ahead))
    await_inputs()
    m = first_m + tl.arange(0, BLOCK_M)[:, None]
    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(first_k, end_k, BLOCK_K):
        if TMA:
            y = tl.dot(x_tiles.load([first_m, k]), weight_tiles.load([first_n, k]).T, y)
        else:
            ks = k + tl.arange(0, BLOCK_K)
            a = tl.load(x_tiles + m * K + ks[None, :], m < M, other=0)
            y = tl.dot(a, tl.load(rows[None, :] + ks[:, None], eviction_policy="evict_first"), y)
    _finish(out, y, bias, m, first_n, M, N, GATED)


@triton.jit(do_not_specialize=["M"])
def _tall_matmul(
    out,
    x_tiles,
    weight_tiles,
    bias,
    M,
    N,
    K,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BAND: tl.constexpr,
    FLATTEN: tl.constexpr,
):
    await_inputs()
    down, across = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=FLATTEN):
        # Tiles that run together lie in a band of rows, and so share their inputs in L2.
        top, inside = tile // (BAND * across) * BAND, tile % (BAND * across)
        height = tl.minimum(down - top, BAND)
        first_m, first_n = (top + inside % height) * BLOCK_M, inside // height * BLOCK_N
        y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(tl.cdiv(K, BLOCK_K)):
            x = x_tiles.load([first_m, k * BLOCK_K])
            y = tl.dot(x, weight_tiles.load([first_n, k * BLOCK_K]).T, y)
        _finish(out, y, bias, first_m + tl.arange(0, BLOCK_M)[:, None], first_n, M, N, GATED)


def tall_matmul(x, weight, bias, tiling, gated, band=16, flatten=True, per=1):
    (m, k), n = x.shape, len(weight)
    out = x.new_empty(m, n // 2 if gated else n)
    tiles = triton.cdiv(m, tiling.m) * triton.cdiv(n, tiling.n)
    _tall_matmul[(min(tiles, PROCESSORS * per),)](
        out,
        TensorDescriptor.from_tensor(x, [tiling.m, tiling.k]),
        TensorDescriptor.from_tensor(weight, [tiling.n, tiling.k]),
        *(bias, m, n, k, gated, tiling.m, tiling.n, tiling.k, band, flatten),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **OVERLAP,
    )
    return out


def choose_tiling(rows: int, weight: Tensor, *, gated: bool, in_parts: bool) -> Tiling | None:
    """None where cuBLAS is faster."""
    n, k = weight.shape
    if weight.itemsize != 2 or k % 128 or n % 16 or rows > 256 or PROCESSORS == 0:
        return None
    if n > 65536:
        return None
    m = 16 if rows <= 16 else 64
    parts = 4 if in_parts and k >= 1024 else 1
    return Tiling(m, 64, 128, 4, 4, parts)


def matmul(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, tiling: Tiling, gated: bool = False
) -> Tensor:
    """`out` is [rows, outputs], or [parts, rows, outputs] if the tiling has parts."""
    (m, k), n = x.shape, len(weight)
    part_size = triton.cdiv(k, tiling.parts * tiling.k) * tiling.k
    _matmul[triton.cdiv(m, tiling.m), triton.cdiv(n, tiling.n), tiling.parts](
        out,
        TensorDescriptor.from_tensor(x, [tiling.m, tiling.k]) if tiling.tma else x,
        TensorDescriptor.from_tensor(weight, [tiling.n, tiling.k]) if tiling.tma else None,
        *(weight, bias, m, n, k, part_size, tiling.ahead),
        *(gated, tiling.m, tiling.n, tiling.k, tiling.tma),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **OVERLAP,
    )
    return out
