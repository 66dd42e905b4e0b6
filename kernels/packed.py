"""A matrix of few bits, in the one form into which every format is read."""

from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

TILE = 32
"""Columns and groups come in multiples of this."""
_E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0


class Kind(IntEnum):
    FP8 = 0
    """e4m3"""
    INT8 = 1
    """From -128 to 127."""
    INT4 = 2
    """From 0 to 15."""
    FP4 = 3
    """e2m1, with its sign in the top bit."""

    @property
    def per_byte(self) -> int:
        return 2 if self in (Kind.INT4, Kind.FP4) else 1

    @property
    def dtype(self) -> torch.dtype:
        return {Kind.FP8: torch.float8_e4m3fn, Kind.INT8: torch.int8}.get(self, torch.uint8)

    @property
    def zero(self) -> int:
        """The code of 0, unless a matrix has zeros of its own."""
        return 8 if self is Kind.INT4 else 0

    def values(self, codes: Tensor) -> Tensor:
        """Of codes that have a byte each, in float32."""
        if self is not Kind.FP4:
            return codes.float()
        return torch.tensor([*_E2M1, *(-x for x in _E2M1)], device=codes.device)[codes.int()]


@dataclass
class Packed:
    """Each number is (code - zero) * scale. For experts, every tensor has one more axis in front.

    All tensors are contiguous.
    """

    kind: Kind
    codes: Tensor
    """[outputs, columns / kind.per_byte], with 4-bit codes in the order of `paired`."""
    scales: Tensor
    """[outputs, groups] in float32, float16 or bfloat16."""
    zeros: Tensor | None
    """[outputs, groups] in int8. Only the integer kinds can have them."""
    group: int
    """The columns that share a scale: all, or a power of two. The last group may have fewer."""
    inputs: int
    """There may be more columns. The others hold finite numbers, and count as 0."""
    order: Tensor | None = None
    """[columns] in int32: the input that each column multiplies, if it is not that of its number.

    A column of padding names input 0, and holds 0.
    """
    rounds_inputs: bool = False
    """Whether a product may round each row of its inputs to 8 bits of this kind, if that pays."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.inputs)

    @property
    def columns(self) -> int:
        return self.codes.shape[-1] * self.kind.per_byte

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        tensors = self.codes, self.scales, self.zeros, self.order
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, expert: int) -> "Packed":
        zeros, order = (None if each is None else each[expert] for each in (self.zeros, self.order))
        codes, scales = self.codes[expert], self.scales[expert]
        return replace(self, codes=codes, scales=scales, zeros=zeros, order=order)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """[outputs, inputs]"""

        def by_column(tensor: Tensor) -> Tensor:
            return tensor.repeat_interleave(self.group, -1)[..., : self.columns]

        values = self.kind.values(self.codes if self.kind.per_byte == 1 else halves(self.codes))
        values -= self.kind.zero if self.zeros is None else by_column(self.zeros)
        values *= by_column(self.scales)
        if self.order is not None:
            places = self.order.long().unsqueeze(-2).expand_as(values)
            values = values.new_zeros(self.shape).scatter_add_(-1, places, values)
        return values[..., : self.inputs].to(dtype).contiguous()


def halves(pairs: Tensor) -> Tensor:
    """The reverse of `paired`: a byte for each column."""
    codes = torch.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], -1, 4, 2, 2, 2)
    return codes.movedim((-2, -1), (-4, -3)).flatten(-5)


def paired(codes: Tensor) -> Tensor:
    """As tensor cores take them: half-byte i + 4h of a tile's word t is column 8i + 2t + h."""
    codes = codes.unflatten(-1, (-1, 2, 2, 4, 2)).movedim((-4, -3), (-2, -1)).flatten(-5)
    return codes[..., 0::2] | codes[..., 1::2] << 4
