"""What lies between the QKV product and attention: per-head norms, RoPE and the KV write."""

import triton
import triton.language as tl
from torch import Tensor

from radixmesh.kernels.launch import OVERLAP, await_inputs, let_next_start


@triton.jit
def finite(x):
    """Attention multiplies masked cells by zero, so a NaN would reach the page's next owner."""
    return tl.where(tl.abs(x) < float("inf"), x, 0)


@triton.jit
def _narrowed(x):
    return tl.clamp(x.to(tl.float32), -448, 448).to(tl.float8e4nv)


@triton.jit
def _rotate_and_store(
    qkv,
    cache,
    rope,
    positions,
    cells,
    query_gains,
    key_gains,
    eps,
    position_gains,
    TURNED: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    d = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (d < HALF)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    cell, position = tl.load(cells + row), tl.load(positions + row).to(tl.int64)
    cos, sin = 1.0, 0.0
    if rope is not None:
        angles = rope + position * 2 * TURNED + d
        cos, sin = (
            tl.load(angles, d < TURNED, other=1),
            tl.load(angles + TURNED, d < TURNED, other=0),
        )
    if position_gains is not None:
        gain = tl.where(is_query, tl.load(position_gains + position), 1)
        cos, sin = cos * gain, sin * gain
    if query_gains is not None:
        gains = tl.where(is_query, query_gains, key_gains) + d
        low_gain, high_gain = tl.load(gains, d < HALF), tl.load(gains + HALF, d < HALF)
    let_next_start()  # Attention can get ready on processors that the product leaves idle.
    await_inputs()
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + d
    raw_low, raw_high = tl.load(source, inside, other=0), tl.load(source + HALF, inside, other=0)
    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if query_gains is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        low, high = low * scale * low_gain, high * scale * high_gain
    low, high = (
        (low * cos - high * sin).to(raw_low.dtype),
        (high * cos + low * sin).to(raw_low.dtype),
    )
    block = (cell // PAGE).to(tl.int64) * 2 * KV_HEADS + head - HEADS
    stored = cache + (block * PAGE + cell % PAGE) * 2 * HALF + d
    low, high = (
        finite(tl.where(is_value, raw_low, low)),
        finite(tl.where(is_value, raw_high, high)),
    )
    inside &= cell >= 0
    if cache.dtype.element_ty.is_fp8():
        tl.store(stored, _narrowed(low), inside & ~is_query)
        tl.store(stored + HALF, _narrowed(high), inside & ~is_query)
        target, inside = source, inside & is_query
    else:
        target = tl.where(is_query, source, stored)
    tl.store(target, low, inside)
    tl.store(target + HALF, high, inside)


def rotate_and_store(
    qkv: Tensor,
    cache: Tensor,
    rope: Tensor | None,
    positions: Tensor,
    cells: Tensor,
    norms: tuple[Tensor, Tensor, float] | None,
    position_gains: Tensor | None = None,
) -> None:
    """Rotate the queries in place, and write keys and values to each row's cell, if it has one."""
    _, _, kv_heads, page_size, size = cache.shape
    all_heads = qkv.shape[1] // size
    block_half = triton.next_power_of_2(size // 2)
    block_heads = min(1024 // block_half, triton.next_power_of_2(all_heads))
    _rotate_and_store[len(qkv), triton.cdiv(all_heads, block_heads)](
        *(qkv, cache, rope, positions, cells, *(norms or (None, None, 0.0)), position_gains),
        *(0 if rope is None else rope.shape[1] // 2, page_size),
        *(all_heads - 2 * kv_heads, kv_heads, size // 2, block_heads, block_half),
        **OVERLAP,
    )
