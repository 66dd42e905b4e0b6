"""Which of a checkpoint's modules a linear layer was made of. It holds no weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from radixmesh.services.worker.parts.matrix import Indices, Matrix, places


class Source(NamedTuple):
    """The layer's `outputs` are these rows and columns of a module's matrix, times `scale`."""

    module: str
    shape: tuple[int, ...]
    rows: range | Indices
    columns: range
    scale: float
    outputs: slice


@dataclass(eq=False)
class Origin:
    sources: list[Source]

    @staticmethod
    def of(parts: Sequence[Matrix], paired: bool = False) -> "Origin":
        return Origin(
            [
                Source(part.name, tuple(part.weight.shape), part.rows, part.columns, part.scale, at)
                for part, at in zip(parts, places(parts, paired), strict=True)
            ]
        )
