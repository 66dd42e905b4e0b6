"""A linear layer as a checkpoint has it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Matrix:
    """Choosing rows and columns and scaling them reads nothing: `read` does, and only those."""

    name: str
    weight: Tensor
    """[outputs, inputs], mapped from its file."""
    bias: Tensor | None
    rows: range | Indices
    columns: range
    scale: float = 1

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

    def read(self, weight: Tensor, bias: Tensor | None) -> None:
        """Fill `weight`, and `bias` if this has one."""
        rows = _slice(self.rows) if isinstance(self.rows, range) else torch.from_numpy(self.rows)
        _fill(weight, self.weight[:, _slice(self.columns)][rows], self.scale)
        if bias is not None and self.bias is not None:
            _fill(bias, self.bias[rows], self.scale)


def read_into(weight: Tensor, bias: Tensor | None, parts: Sequence[Matrix], paired: bool) -> None:
    """The parts' outputs follow one another, or if `paired`, take turns."""
    first = 0
    for index, part in enumerate(parts):
        rows = slice(index, None, 2) if paired else slice(first, first := first + len(part))
        part.read(weight[rows], None if bias is None else bias[rows])


def _slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


def _fill(target: Tensor, source: Tensor, scale: float) -> None:
    if source.stride(0) < source.stride(-1):  # A GPU transposes much faster than its host.
        target, source = target.T, source.T
    target.copy_(source if scale == 1 else source.to(target.device).float() * scale)
