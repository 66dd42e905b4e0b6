"""A linear layer on one row, with the norm before it and the gate or residual after it."""

import triton
import triton.language as tl
from torch import Tensor

from radixmesh.kernels.gates import Gate
from radixmesh.kernels.launch import OVERLAP, await_inputs, let_next_start
from radixmesh.kernels.rowwise import gate_pairs


@triton.jit
def _matvec(
    out,
    x,
    weight,
    bias,
    gains,
    eps,
    normed,
    N: tl.constexpr,
    K: tl.constexpr,
    GATE: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    if ADD:  # The next product is larger, and its weights should travel sooner too.
        let_next_start()
    # A program holds whole rows of the weight, and reads them while the kernel before still runs.
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)[None, :]
    rows = weight + tl.minimum(n, N - 1).to(tl.int64)[:, None] * K
    w = tl.load(rows + k, k < K, other=0, eviction_policy="evict_first")
    if gains is not None:
        gain = tl.load(gains + k, k < K, other=0)
    await_inputs()
    v = tl.load(x + k, k < K, other=0).to(tl.float32)
    if ADD:
        residual = tl.load(out + n, n < N)
    if gains is None:
        y = tl.sum(w.to(tl.float32) * v, 1)
    else:
        scale = tl.rsqrt(tl.sum(v * v, 1) / K + eps)
        y = tl.sum(w.to(tl.float32) * (v * gain), 1) * scale
        if normed is not None:
            tl.store(normed + k, v * gain * scale, (k < K) & (tl.program_id(0) == 0))
    if bias is not None:
        y += tl.load(bias + n, n < N)
    if ADD:
        y += residual
    if GATE:
        half = tl.program_id(0) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
        tl.store(out + half, gate_pairs(y.reshape(BLOCK_N // 2, 2), GATE), half < N // 2)
    else:
        tl.store(out + n, y, n < N)


def _tiling(block_k: int) -> tuple[int, int]:
    """Rows of the weight for each program, and its warps."""
    return min(max(8192 // block_k, 2), 16), min(max(block_k // 1024, 2), 16)


def matvec(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    norm: tuple[Tensor, float] | None = None,
    normed: Tensor | None = None,
    gate: Gate = Gate.NONE,
    add: bool = False,
) -> Tensor:
    """`normed` gets the norm of `x`."""
    n, k = weight.shape
    block_k = triton.next_power_of_2(k)
    block_n, warps = _tiling(block_k)
    _matvec[(triton.cdiv(n, block_n),)](
        *(out, x, weight, bias, *(norm or (None, 0.0)), normed),
        *(n, k, int(gate), add, block_n, block_k),
        num_warps=warps,
        **OVERLAP,
    )
    return out
