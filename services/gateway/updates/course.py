"""What the wanted weights mean for routing. No I/O."""

from typing import NamedTuple

from radixmesh.mesh.v1.common_pb2 import ModelInfo
from radixmesh.mesh.v1.weights_pb2 import WantedWeights


class Course(NamedTuple):
    weights_id: str = ""
    """Empty before the first update: the replicas' own weights then count."""
    version: str = ""
    model_path: str = ""
    first_id: str = ""
    holds_new: bool = False
    """Sequences that no replica has had yet must wait."""
    paused: bool = False
    """All must."""

    @staticmethod
    def of(wanted: WantedWeights) -> "Course":
        holds = wanted.paused or wanted.HasField("next") or bool(wanted.released)
        weights, origin = wanted.weights, (wanted.model_path, wanted.first_id)
        return Course(weights.id, weights.name, *origin, holds, wanted.paused)

    def governs(self, info: ModelInfo) -> bool:
        """A worker that was started with another model is no part of these updates."""
        same = info.path == self.model_path or info.weights_id == self.first_id
        return bool(self.weights_id and (same or info.holding.serial))
