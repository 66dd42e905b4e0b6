"""The product of a layer's output and its gates, with or without an RMS norm of each group."""

import triton
import triton.language as tl
from torch import Tensor

from radixmesh.kernels.launch import OVERLAP, await_inputs


@triton.jit
def _gate(
    x, gates, gains, eps, STRIDE: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr,
    FIRST: tl.constexpr, SIGMOID: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, within = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    columns = (tl.program_id(1) * GROUPS + tl.arange(0, GROUPS))[:, None] * SIZE + within
    inside = (within < SIZE) & (columns < WIDTH)
    if gains is not None:
        weights = tl.load(gains + columns, inside)
    await_inputs()
    y = tl.load(x + row * WIDTH + columns, inside, other=0).to(tl.float32)
    z = tl.load(gates + row * STRIDE + columns, inside, other=0).to(tl.float32)
    z = tl.sigmoid(z) if SIGMOID else z * tl.sigmoid(z)
    if gains is not None:
        normed = y * z if FIRST else y
        y *= tl.rsqrt(tl.sum(normed * normed, 1, keep_dims=True) / SIZE + eps) * weights
    tl.store(x + row * WIDTH + columns, y * z, inside)


def gate(
    x: Tensor,
    gates: Tensor,
    gains: Tensor | None,
    size: int,
    eps: float,
    first: bool,
    sigmoid: bool,
) -> Tensor:
    """In place. `Gating` explains the arguments."""
    width, size = x.shape[1], size or 1024
    block = triton.next_power_of_2(size)
    groups = max(1024 // block, 1)
    _gate[len(x), triton.cdiv(width, groups * size)](
        x, gates, gains, float(eps), gates.stride(0), width, size, first, sigmoid, groups, block,
        num_warps=8 if block > 2048 else 4, **OVERLAP,
    )  # fmt: skip
    return x
