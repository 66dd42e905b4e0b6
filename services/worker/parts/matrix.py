"""A linear layer as a checkpoint has it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radixmesh.kernels.packed import Kind

Indices = NDArray[np.int64]


class Codes(NamedTuple):
    """The chosen rows of a quantized matrix. `Packed` says what they mean."""

    codes: Tensor
    """[rows, chosen columns], with a byte each."""
    scales: Tensor
    """[rows, all groups]"""
    zeros: Tensor | None


@dataclass(frozen=True)
class Coding:
    """What is known of a quantized matrix before it is read."""

    kind: Kind
    groups: Indices
    """The group of each input."""
    read: Callable[["Matrix", torch.device], Codes]
    scale_type: torch.dtype
    shifted: bool
    """Whether it has zeros."""
    rounds_inputs: bool = False


@dataclass(frozen=True)
class Matrix:
    """Choosing rows and columns and scaling them reads nothing: `read` does, and only those."""

    name: str
    weight: Tensor
    """[outputs, inputs], mapped from its file. If that holds codes, this has only the shape."""
    bias: Tensor | None
    rows: range | Indices
    columns: range
    scale: float = 1
    coding: Coding | None = None

    @staticmethod
    def of(name: str, weight: Tensor, bias: Tensor | None = None) -> "Matrix":
        return Matrix(name, weight, bias, range(len(weight)), range(weight.shape[1]))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | Indices) -> "Matrix":
        """Some outputs, in the order given."""
        if isinstance(rows, slice):
            return replace(self, rows=self.rows[rows])
        return replace(self, rows=np.asarray(self.rows)[rows.ravel()])

    def __mul__(self, factor: float) -> "Matrix":
        return replace(self, scale=self.scale * factor)

    def inputs(self, columns: slice) -> "Matrix":
        """The part that holds the first input has the bias, so that the parts add up."""
        chosen = self.columns[columns]
        return replace(self, columns=chosen, bias=None if chosen.start else self.bias)

    def split(self, *sizes: int, groups: int = 1) -> list["Matrix"]:
        """The outputs are parts of these sizes, all of them over again for each group."""
        cuts = pairwise(accumulate(sizes, initial=0))
        if groups == 1:
            return [self[first:end] for first, end in cuts]
        rows = np.arange(len(self)).reshape(groups, sum(sizes))
        return [self[rows[:, first:end]] for first, end in cuts]

    @property
    def row_index(self) -> slice | Tensor:
        return _slice(self.rows) if isinstance(self.rows, range) else torch.from_numpy(self.rows)

    @property
    def column_slice(self) -> slice:
        return _slice(self.columns)

    def read(self, weight: Tensor | None, bias: Tensor | None) -> None:
        """Fill `weight`, and `bias` if this has one."""
        if weight is not None:
            self._read(weight)
        if bias is not None and self.bias is not None:
            _fill(bias, self.bias[self.row_index], self.scale)

    def values(self, device: torch.device) -> Tensor:
        """In float32."""
        self._read(weight := torch.empty(len(self), len(self.columns), device=device))
        return weight

    def _read(self, weight: Tensor) -> None:
        if not (coding := self.coding):
            return _fill(weight, self.weight[:, self.column_slice][self.row_index], self.scale)
        codes, scales, zeros = coding.read(self, weight.device)
        groups = torch.from_numpy(coding.groups[self.column_slice]).to(weight.device)
        values = coding.kind.values(codes)
        values -= coding.kind.zero if zeros is None else zeros[:, groups]
        return _fill(weight, values.mul_(scales[:, groups]), self.scale)


def places(parts: Sequence[Matrix], paired: bool) -> Iterator[slice]:
    """The parts' outputs follow one another, or if `paired`, take turns."""
    first = 0
    for index, part in enumerate(parts):
        yield slice(index, None, 2) if paired else slice(first, first := first + len(part))


def _slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


def _fill(target: Tensor, source: Tensor, scale: float) -> None:
    if source.stride(0) < source.stride(-1):  # A GPU transposes much faster than its host.
        target, source = target.T, source.T
    target.copy_(source if scale == 1 else source.to(target.device).float() * scale)
