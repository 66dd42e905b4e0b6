"""The memory of a model's caches."""

import math

import torch

from radixmesh.mesh.v1.common_pb2 import Capacity
from radixmesh.services.worker.layers import Cache


def bytes_of(caches: list[Cache], dtype: torch.dtype) -> int:
    """For one token, or one state."""
    return sum(math.prod(cache.shape) * (cache.dtype or dtype).itemsize for cache in caches)


def allocate(
    caches: list[Cache], capacity: Capacity, device: torch.device, dtype: torch.dtype, zeros: bool
) -> None:
    """Without `zeros`, a CPU's page takes memory only once it is used."""
    make = torch.zeros if zeros else torch.empty
    for cache in caches:
        # Padding writes to the state after the slots'.
        rows = [capacity.num_slots + 1] if cache.state else [capacity.num_pages, capacity.page_size]
        cache.tensor = make(*rows, *cache.shape, device=device, dtype=cache.dtype or dtype)
