"""torch's products for integer weights on a CPU. They take their inputs in bfloat16."""

from collections.abc import Callable
from math import gcd

import torch
from torch import Tensor
from torch.nn import functional

from radixmesh.kernels.packed import Kind, Packed, halves

_LARGEST_GROUP = 256
_OUTPUT_TILE = 16


def integer_product(
    packed: Packed, rows: Tensor, bias: Tensor | None
) -> Callable[[Tensor], Tensor] | None:
    """From float32 inputs to these rows' outputs. None if torch has no product for this matrix."""
    if packed.kind is Kind.INT4 and len(rows) % _OUTPUT_TILE == 0:
        multiply = _four_bits(packed, rows)
    elif packed.kind is Kind.INT8 and packed.zeros is None and packed.scales.shape[1] == 1:
        multiply = _eight_bits(packed, rows)
    else:
        return None
    order, tail = packed.order, packed.columns - packed.inputs

    def product(x: Tensor) -> Tensor:
        x = functional.pad(x, (0, tail)) if order is None else x[:, order]
        y = multiply(x.bfloat16().contiguous())
        return y if bias is None else y.add_(bias)

    return product


def _eight_bits(packed: Packed, rows: Tensor) -> Callable[[Tensor], Tensor]:
    codes, scales = packed.codes[rows], packed.scales[rows, 0].float()
    ones = torch.ones(len(rows), dtype=torch.bfloat16)
    return lambda x: torch._weight_int8pack_mm(x, codes, ones) * scales


def _four_bits(packed: Packed, rows: Tensor) -> Callable[[Tensor], Tensor]:
    """There a number is (code - 8) * scale + offset, and no group is short."""
    group = gcd(packed.group, packed.columns, _LARGEST_GROUP)
    groups = torch.arange(0, packed.columns, group) // packed.group
    scales = packed.scales[rows][:, groups].bfloat16().float()
    shifts = 0 if packed.zeros is None else 8 - packed.zeros[rows][:, groups]
    table = torch.stack([scales.T, (shifts * scales).T], -1).bfloat16().contiguous()
    codes = torch._convert_weight_to_int4pack_for_cpu(halves(packed.codes[rows]).int(), 1)
    return lambda x: torch._weight_int4pack_mm_for_cpu(x, codes, group, table).float()
