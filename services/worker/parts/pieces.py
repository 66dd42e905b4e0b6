"""A matrix that was saved in pieces, one for each rank of the server that it was saved for."""

from dataclasses import dataclass

import torch
from torch import Tensor

from radixmesh.services.worker.parts.matrix import Matrix
from radixmesh.services.worker.parts.scope import Scope


@dataclass(frozen=True)
class _Pieced(Matrix):
    """`weight` has only the shape. Its rows and columns can be chosen in whole ranges."""

    pieces: tuple[Tensor, ...] = ()

    def _read(self, weight: Tensor) -> None:
        assert isinstance(self.rows, range)
        axis = int(len(self.pieces[0]) == len(self.weight))
        size, ranges = self.pieces[0].shape[axis], [self.rows, self.columns]
        wanted = ranges[axis]
        for index, piece in enumerate(self.pieces):
            first = index * size
            if part := range(max(wanted.start, first), min(wanted.stop, first + size)):
                ranges[axis] = range(part.start - first, part.stop - first)
                target = weight.narrow(axis, part.start - wanted.start, len(part))
                Matrix(self.name, piece, None, ranges[0], ranges[1], self.scale).read(target, None)


def pieced(scope: Scope, name: str, outputs: int, inputs: int) -> Matrix:
    """As `scope.matrix`, but a rank reads only the pieces that its part lies in."""
    if scope.quantization.format:
        return scope.matrix(name, outputs, inputs)
    name = scope.prefix + name
    pieces = scope.weights.pieces(f"{name}.weight", outputs, inputs)
    if len(pieces) == 1:
        return Matrix.of(name, pieces[0])
    whole = torch.empty(outputs, inputs, device="meta")
    return _Pieced(name, whole, None, range(outputs), range(inputs), pieces=tuple(pieces))
