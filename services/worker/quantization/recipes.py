"""Quantizing a matrix as it is read, by rounding each number to the nearest code."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from radixmesh.kernels.packed import Kind
from radixmesh.services.worker.parts.matrix import Codes, Coding, Matrix

_LEAST_SCALE = 1e-12


@dataclass(frozen=True)
class Recipe:
    kind: Kind
    rounds_inputs: bool = False
    group: int = 0
    """The inputs that share a scale, if not all of a row."""
    per_tensor: bool = False

    def apply(self, matrix: Matrix) -> Matrix:
        inputs = matrix.weight.shape[1]
        groups, shifted = np.arange(inputs) // (self.group or inputs), self.kind is Kind.INT4
        scale_type = torch.bfloat16 if shifted else torch.float32
        coding = Coding(self.kind, groups, self._read, scale_type, shifted, self.rounds_inputs)
        return replace(matrix, coding=coding)

    def _read(self, matrix: Matrix, device: torch.device) -> Codes:
        """Scales are those of whole rows, so that the number of ranks changes no weight."""
        outputs, inputs = matrix.weight.shape
        whole = replace(matrix, coding=None, columns=range(inputs), scale=1)
        weight = whole.values(device)
        if self.kind is Kind.INT4:
            codes, scales, zeros = _four_bits(weight, self.group)
            return Codes(codes[:, matrix.column_slice], scales, zeros)
        if self.per_tensor:
            most = replace(whole, rows=range(outputs)).values(device).abs_().max()
            most = most.expand(len(weight), 1)
        else:
            most = weight.abs().amax(1, keepdim=True)
        largest = 448 if self.kind is Kind.FP8 else 127.5
        scales = (most / largest).clamp_(min=_LEAST_SCALE)
        codes = weight[:, matrix.column_slice] / scales
        codes = (
            codes.clamp_(-448, 448) if self.kind is Kind.FP8 else codes.round_().clamp_(-128, 127)
        )
        return Codes(codes.to(self.kind.dtype), scales, None)


def _four_bits(weight: Tensor, group: int) -> tuple[Tensor, Tensor, Tensor]:
    """The 16 codes span a group's numbers, and one of them is 0."""
    outputs, inputs = weight.shape
    groups = functional.pad(weight, (0, -inputs % group)).view(outputs, -1, group)
    least, most = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(0)
    scales = ((most - least) / 15).clamp_(min=_LEAST_SCALE).bfloat16()
    zeros = (-least / scales).round_().clamp_(0, 15)
    codes = (groups / scales).round_().add_(zeros).clamp_(0, 15).flatten(1)[:, :inputs]
    return codes.to(torch.uint8), scales[..., 0], zeros[..., 0].to(torch.int8)


RECIPES = {
    "fp8": Recipe(Kind.FP8, rounds_inputs=True),
    "fp8wo": Recipe(Kind.FP8),
    "fp8dq-per_row": Recipe(Kind.FP8, rounds_inputs=True),
    "fp8dq-per_tensor": Recipe(Kind.FP8, rounds_inputs=True, per_tensor=True),
    "int8wo": Recipe(Kind.INT8),
    "int8dq": Recipe(Kind.INT8, rounds_inputs=True),
    **{f"int4wo-{group}": Recipe(Kind.INT4, group=group) for group in (32, 64, 128, 256)},
}
"""`--quantization fp8`, and the values of `--torchao-config`."""
