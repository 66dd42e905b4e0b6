"""Copies between the rows of states, for all layers in one launch."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK_BYTES = 16 << 10


@triton.jit(do_not_specialize=["count"])
def _copy_rows(stack, pairs, count, layer_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    # A thread keeps its columns through all copies, so each copy sees those before it.
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at, exists = stack + tl.program_id(1).to(tl.int64) * layer_stride + columns, columns < WIDTH
    for pair in range(count):
        source, target = tl.load(pairs + 2 * pair), tl.load(pairs + 2 * pair + 1)
        tl.store(at + target * WIDTH, tl.load(at + source * WIDTH, exists), exists)


def copy_rows(stack: Tensor, pairs: Tensor) -> None:
    """In [layers, rows, width], for each (from, to) of the int64 `pairs` in order."""
    layers, _, width = stack.shape
    block = _BLOCK_BYTES // stack.itemsize
    _copy_rows[triton.cdiv(width, block), layers](
        stack, pairs, len(pairs), stack.stride(0), width, block
    )
