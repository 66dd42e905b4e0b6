"""A linear layer on several rows, where a fused gate or an early start beats cuBLAS."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from radixmesh.kernels.gates import Gate
from radixmesh.kernels.launch import (
    HOPPER,
    INTERPRETED,
    OVERLAP,
    PROCESSORS,
    await_inputs,
    block_of,
    let_next_start,
    prefetch,
)
from radixmesh.kernels.rowwise import gate_pairs


class Tiling(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    parts: int = 1
    """The inputs are split into this many ranges, whose products someone else adds up."""
    more: int = 0
    """Rows of a second tile below the first, as a tile's sides are powers of two."""
    late: bool = False
    """The next kernel starts only near this one's end, when the memory would fall idle."""


FEW_ROWS = 16
"""Up to this many, all depends on keeping the memory busy between kernels."""


@triton.jit
def _finish(
    out, y, scales, bias, first_m, first_n, least_m, M, N, width, GATE: tl.constexpr,
    ADD: tl.constexpr,
):  # fmt: skip
    BLOCK_N: tl.constexpr = y.shape[1]
    m = first_m + tl.arange(0, y.shape[0])[:, None]
    n = first_n + tl.arange(0, BLOCK_N)[None, :]
    own = m < M if least_m is None else (m >= least_m) & (m < M)
    if scales is not None:
        y *= tl.load(scales[0] + m, m < M, other=0)
        y *= tl.load(scales[1] + n, n < N, other=0)
    if bias is not None:
        y += tl.load(bias + n, (n < N) & (tl.program_id(2) == 0), other=0)
    if GATE:
        half = first_n // 2 + tl.arange(0, BLOCK_N // 2)[None, :]
        gated = gate_pairs(y.reshape(y.shape[0], BLOCK_N // 2, 2), GATE)
        tl.store(out + m.to(tl.int64) * width + half, gated, own & (half < width))
    else:
        out += (tl.program_id(2) * M + m).to(tl.int64) * N + n
        if ADD:
            y = y.to(out.dtype.element_ty) + tl.load(out, own & (n < N))
        tl.store(out, y, own & (n < N))


@triton.jit(do_not_specialize=["M"])
def _matmul(
    out, x_tiles, more_tiles, weight_tiles, weight, scales, bias, M, N, K, width, part_size,
    GATE: tl.constexpr, ADD: tl.constexpr, LATE: tl.constexpr,
):  # fmt: skip
    """Computes the transpose, since tensor cores take as few as 16 columns, but 64 rows."""
    BLOCK_M: tl.constexpr = x_tiles.block_shape[0]
    BLOCK_N: tl.constexpr = weight_tiles.block_shape[0]
    MORE: tl.constexpr = 0 if more_tiles is None else more_tiles.block_shape[0]
    least_m, first_n = tl.program_id(0) * (BLOCK_M + MORE), tl.program_id(1) * BLOCK_N
    # Rows past the end are slow to copy, so the last tile rather repeats some of the one before.
    first_m = tl.minimum(least_m, tl.maximum(M - BLOCK_M - MORE, 0))
    first_k = tl.program_id(2) * part_size
    # The weight's first 32 or 64 KiB travel while the kernel before this one ends.
    line = tl.arange(0, 512 if LATE else 256)
    LINES: tl.constexpr = line.shape[0] // BLOCK_N
    LINE: tl.constexpr = 64 if scales is None else 128
    row = tl.minimum(first_n + line // LINES, N - 1).to(tl.int64)
    prefetch(weight + row * K + tl.minimum(first_k + line % LINES * LINE, K - 1))
    await_inputs(not LATE)
    y = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    more = tl.zeros((BLOCK_N, MORE if MORE else 16), tl.float32)
    for k in range(first_k, tl.minimum(first_k + part_size, K), x_tiles.block_shape[1]):
        weights = weight_tiles.load([first_n, k])
        y = tl.dot(weights, x_tiles.load([first_m, k]).T, y, "ieee")
        if MORE:
            more = tl.dot(weights, more_tiles.load([first_m + BLOCK_M, k]).T, more, "ieee")
    if LATE:
        let_next_start()
    _finish(out, y.T, scales, bias, first_m, first_n, least_m, M, N, width, GATE, ADD)
    if MORE:
        first_m += BLOCK_M
        _finish(out, more.T, scales, bias, first_m, first_n, least_m, M, N, width, GATE, ADD)


@triton.jit(do_not_specialize=["M"])
def _tall_matmul(
    out, x_tiles, weight_tiles, scales, bias, M, N, K, width, GATE: tl.constexpr, ADD: tl.constexpr
):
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
        _finish(out, y, scales, bias, first_m, first_n, None, M, N, width, GATE, ADD)


_SMALL_WEIGHT = 8 << 20
"""Up to this many values, a product's start and end take longer than reading them."""

_MANY_ROWS = 1024
"""From this many, a gated product of any size goes to the tall kernel."""

_SHARED_BYTES = 224 << 10
TALL = Tiling(128, 256, 64, 8, 4)
_SHALLOW = TALL._replace(stages=3)
"""For the gate in long prompts, where it measures faster than with four stages."""

_UPRIGHT = Tiling(256, 128, 64, 8, 4)
_SQUARE = Tiling(128, 128, 64, 8, 6)
_SMALLEST_FIRST = Tiling(64, 64, 128, 4, 6), Tiling(64, 128, 128, 4, 4), _SQUARE
_LOWEST_FIRST = (
    Tiling(16, 64, 256, 4, 5),
    Tiling(32, 64, 256, 4, 4),
    Tiling(32, 64, 128, 4, 7, more=16),
    Tiling(64, 64, 128, 4, 6),
    Tiling(64, 64, 128, 4, 5, more=16),
    Tiling(64, 64, 128, 4, 5, more=32),
    Tiling(128, 64, 128, 4, 4),
    _SQUARE,
)


def suits(weight: Tensor) -> bool:
    (n, k), size = weight.shape, weight.itemsize
    return (HOPPER or INTERPRETED) and size <= 2 and k * size % 16 == 0 and n % 16 == 0


def choose_tiling(rows: int, weight: Tensor, *, gated: bool, in_parts: bool) -> Tiling | None:
    """None where cuBLAS is faster, as measured on Hopper."""
    n, k = weight.shape
    if not suits(weight):
        return None
    if gated and rows >= _MANY_ROWS:
        return _SHALLOW
    if n * k > _SMALL_WEIGHT:
        return _streaming(rows, n, k, gated, in_parts)
    for tiling in _SMALLEST_FIRST:
        tiles = triton.cdiv(rows, tiling.m) * triton.cdiv(n, tiling.n)
        if tiles <= PROCESSORS and rows * n * k <= 2**31:
            m = min(block_of(rows), tiling.m)
            return tiling._replace(m=m, parts=_parts(tiles) if in_parts else 1, late=m <= FEW_ROWS)
    return None


def choose_fp8_tiling(rows: int, weight: Tensor, *, gated: bool, in_parts: bool) -> Tiling:
    """These kernels keep up with cuBLAS at all sizes."""
    if gated and rows >= _MANY_ROWS:
        return _UPRIGHT
    if tiling := choose_tiling(rows, weight, gated=gated, in_parts=in_parts):
        return tiling
    for tiling in _SMALLEST_FIRST[2 if in_parts else 0 :]:
        tiles = triton.cdiv(rows, tiling.m) * triton.cdiv(len(weight), tiling.n)
        if tiles <= PROCESSORS:
            return tiling._replace(parts=_parts(tiles) if in_parts else 1)
    return TALL


def choose_whole_tiling(rows: int, weight: Tensor, out: Tensor, *, gated: bool) -> Tiling:
    """One without parts, for any size. Low tiles take their place in filling the processors."""
    n, k = weight.shape
    if not (HOPPER or INTERPRETED) or weight.itemsize > 2:
        return Tiling(64, 64, 64, 4, 3)
    if gated and rows >= _MANY_ROWS and out.itemsize == 2 and suits(weight):
        return _SHALLOW
    large = n * k > _SMALL_WEIGHT
    wide = large and 2 * triton.cdiv(n, 64) > PROCESSORS and out.itemsize == 2
    if wide and (usual := _streaming(rows, n, k, gated, in_parts=False)):
        return usual if usual == TALL else usual._replace(late=True)
    for tiling in _LOWEST_FIRST:
        if triton.cdiv(rows, tiling.m + tiling.more) * triton.cdiv(n, tiling.n) <= PROCESSORS:
            return tiling._replace(late=large or rows <= FEW_ROWS)
    return TALL if out.itemsize == 2 else tiling


def _streaming(rows: int, n: int, k: int, gated: bool, in_parts: bool) -> Tiling | None:
    """A program takes all rows, so that the weight is read once."""
    tiles = triton.cdiv(n, 64)
    if gated and 192 < rows <= 256 and 2 * n > PROCESSORS * TALL.n:
        return TALL
    if 192 < rows <= 256 and not (gated or in_parts) and tiles <= PROCESSORS < 2 * tiles:
        return _SQUARE
    if rows > 192 or (rows > 128 and not gated and (k < 2 * n if in_parts else tiles > PROCESSORS)):
        return None
    m = max(1 << rows.bit_length() - 1, 16)
    more = block_of(rows - m) if rows > m else 0
    m, more = (2 * m, 0) if more == m else (m, more)
    if tiles <= PROCESSORS:
        room, block_n = _SHARED_BYTES, 64
        block_k = 256 if rows <= 64 else 128 if rows <= (160 if in_parts else 128) else 64
    else:  # Two programs share a processor, so that one reads while the other starts or ends.
        room, block_n = _SHARED_BYTES // 2, 64 if rows <= 96 else 128
        block_k = 128 if rows <= 64 else 64
    stages = min(room // (2 * (m + more + block_n) * block_k), 8 if block_k == 64 else 5)
    warps = 8 if block_n * (m + more) > 128 * 128 else 4
    parts = _parts(tiles) if in_parts else 1
    stages = stages if stages > 2 else 5
    # Not QKV, which is neither: the attention after it needs the early start to get ready.
    late = rows <= FEW_ROWS and (gated or in_parts)
    return Tiling(m, block_n, block_k, warps, stages, parts, more, late)


def _parts(tiles: int) -> int:
    return 4 if 4 * tiles <= PROCESSORS else 2 if 2 * tiles <= PROCESSORS else 1


def matmul(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tiling: Tiling,
    gate: Gate = Gate.NONE,
    scales: tuple[Tensor, Tensor] | None = None,
    add: bool = False,
) -> Tensor:
    """`out` is [rows, outputs], or [parts, rows, outputs] if the tiling has parts.

    With `add`, the product is rounded and then added to `out`.
    With `scales`, for each row and each output, both are in FP8, and a tile takes twice the inputs.
    """
    (m, k), n = x.shape, len(weight)
    tall = tiling in (TALL, _SHALLOW, _UPRIGHT)
    tiling = tiling._replace(k=tiling.k * 2 // x.itemsize)
    x_tiles = TensorDescriptor.from_tensor(x, [tiling.m, tiling.k])
    weight_tiles = TensorDescriptor.from_tensor(weight, [tiling.n, tiling.k])
    sizes = m, n, k, n // 2 if gate else n
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages, **OVERLAP}
    options["enable_fp_fusion"] = False  # Or the last roundings could differ between tilings.
    if tall:
        # With equal shares, no last round leaves the memory idle for want of programs.
        tiles = triton.cdiv(m, tiling.m) * triton.cdiv(n, tiling.n)
        programs = triton.cdiv(tiles, 2) if PROCESSORS < tiles < 2 * PROCESSORS else PROCESSORS
        _tall_matmul[(programs,)](
            out, x_tiles, weight_tiles, scales, bias, *sizes, int(gate), add, **options
        )
        return out
    more_tiles = TensorDescriptor.from_tensor(x, [tiling.more, tiling.k]) if tiling.more else None
    part_size = triton.cdiv(k, tiling.parts * tiling.k) * tiling.k
    _matmul[triton.cdiv(m, tiling.m + tiling.more), triton.cdiv(n, tiling.n), tiling.parts](
        *(out, x_tiles, more_tiles, weight_tiles, weight, scales, bias),
        *(*sizes, part_size, int(gate), add, tiling.late),
        **options,
    )
    return out
