"""Where a model's tensors come from. `sources.open_weights` chooses, by the flags."""

from radixmesh.services.worker.weights.base import RandomWeights, Weights
from radixmesh.services.worker.weights.stored import StoredWeights

__all__ = ["RandomWeights", "StoredWeights", "Weights"]
