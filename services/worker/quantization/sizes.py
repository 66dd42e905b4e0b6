"""How much of a model ended up packed."""

from radixmesh.kernels.packed import Packed
from radixmesh.services.worker.layers import Embedding, Linear, Stack
from radixmesh.services.worker.tensors import find


def matrix_bytes(model: object) -> tuple[int, int]:
    """Of its packed matrices, and of the others. A head that is the embedding counts once."""
    parts = find(model, Embedding, Linear, Stack).values()
    weights = {id(part.weight): part.weight for part in parts}.values()
    packed = sum(weight.nbytes for weight in weights if isinstance(weight, Packed))
    return packed, sum(weight.nbytes for weight in weights) - packed
