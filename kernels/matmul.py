"""A linear layer on several rows, where a fused gate or an early start beats cuBLAS."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from radixmesh.kernels.launch import HOPPER, INTERPRETED, OVERLAP, PROCESSORS, await_inputs
from radixmesh.kernels.rowwise import gate_pairs


class Tiling(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    parts: int = 1
    """The inputs are split into this many ranges, whose products someone else adds up."""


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


@triton.jit(do_not_specialize=["M"])
def _matmul(out, x_tiles, weight_tiles, bias, M, N, K, part_size, GATED: tl.constexpr):
    BLOCK_M: tl.constexpr = x_tiles.block_shape[0]
    BLOCK_N: tl.constexpr = weight_tiles.block_shape[0]
    first_m, first_n = tl.program_id(0) * BLOCK_M, tl.program_id(1) * BLOCK_N
    first_k = tl.program_id(2) * part_size
    await_inputs()
    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(first_k, tl.minimum(first_k + part_size, K), x_tiles.block_shape[1]):
        y = tl.dot(x_tiles.load([first_m, k]), weight_tiles.load([first_n, k]).T, y)
    _finish(out, y, bias, first_m + tl.arange(0, BLOCK_M)[:, None], first_n, M, N, GATED)


@triton.jit(do_not_specialize=["M"])
def _tall_matmul(out, x_tiles, weight_tiles, bias, M, N, K, GATED: tl.constexpr):
    """Each program does many tiles, and starts to read the next while it writes one."""
    BLOCK_M: tl.constexpr = x_tiles.block_shape[0]
    BLOCK_N: tl.constexpr = weight_tiles.block_shape[0]
    BLOCK_K: tl.constexpr = x_tiles.block_shape[1]
    BAND: tl.constexpr = 16
    await_inputs()
    down, across = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        # Tiles that run together lie in a band of rows, and so share their inputs in L2.
        top, inside = tile // (BAND * across) * BAND, tile % (BAND * across)
        height = tl.minimum(down - top, BAND)
        first_m, first_n = (top + inside % height) * BLOCK_M, inside // height * BLOCK_N
        y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(tl.cdiv(K, BLOCK_K)):
            x = x_tiles.load([first_m, k * BLOCK_K])
            y = tl.dot(x, weight_tiles.load([first_n, k * BLOCK_K]).T, y)
        _finish(out, y, bias, first_m + tl.arange(0, BLOCK_M)[:, None], first_n, M, N, GATED)


TALL = Tiling(128, 256, 64, 8, 4)
_SMALLEST_FIRST = Tiling(64, 64, 128, 4, 6), Tiling(64, 128, 128, 4, 4), Tiling(128, 128, 64, 8, 6)


def choose_tiling(rows: int, weight: Tensor, *, gated: bool, in_parts: bool) -> Tiling | None:
    """None where cuBLAS is faster, as measured on Hopper."""
    n, k = weight.shape
    if not (HOPPER or INTERPRETED) or weight.itemsize != 2 or k % 8 or n % 16:
        return None
    if gated and rows >= 1024:
        return TALL
    if rows > 128 and rows * n * k > 2**31:  # Arithmetic takes the time, not starting or reading.
        return None
    for tiling in _SMALLEST_FIRST:
        if at_once := PROCESSORS // (triton.cdiv(rows, tiling.m) * triton.cdiv(n, tiling.n)):
            parts = 1 << min(at_once, 4).bit_length() - 1 if in_parts else 1
            return tiling._replace(m=16 if rows <= 16 else tiling.m, parts=parts)
    if rows <= 64:
        return Tiling(16, 128, 128, 4, 3) if rows <= 16 else _SMALLEST_FIRST[1]
    return Tiling(128, 128, 64, 4, 3) if rows <= 128 else None


def matmul(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, tiling: Tiling, gated: bool = False
) -> Tensor:
    """`out` is [rows, outputs], or [parts, rows, outputs] if the tiling has parts."""
    (m, k), n = x.shape, len(weight)
    x_tiles = TensorDescriptor.from_tensor(x, [tiling.m, tiling.k])
    weight_tiles = TensorDescriptor.from_tensor(weight, [tiling.n, tiling.k])
    arguments = out, x_tiles, weight_tiles, bias, m, n, k
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages, **OVERLAP}
    if tiling == TALL:
        _tall_matmul[(PROCESSORS,)](*arguments, gated, **options)
    else:
        part_size = triton.cdiv(k, tiling.parts * tiling.k) * tiling.k
        grid = triton.cdiv(m, tiling.m), triton.cdiv(n, tiling.n), tiling.parts
        _matmul[grid](*arguments, part_size, gated, **options)
    return out
