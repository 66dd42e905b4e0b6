"""The memory of a model's caches."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from radixmesh.errors import StartupError
from radixmesh.mesh.v1.common_pb2 import Capacity
from radixmesh.mesh.v1.worker_pb2 import Plan
from radixmesh.services.worker.feature import Feature
from radixmesh.services.worker.layers import Cache
from radixmesh.services.worker.slots import Step
from radixmesh.services.worker.transfers import upload


def bytes_of(caches: Iterable[Cache], dtype: torch.dtype) -> int:
    """For one token, or one state."""
    return sum(math.prod(cache.shape) * (cache.dtype or dtype).itemsize for cache in caches)


def keep_in_fp8(caches: list[Cache], by_gpu_kernels: bool) -> None:
    """Keys and values are then rounded as they are, with no scale."""
    paged = [cache for cache in caches if not cache.state]
    if not paged or any(not cache.sight or cache.sight.latent for cache in paged):
        raise StartupError("--kv-cache-dtype: only ordinary attention can keep its KV in FP8")
    if by_gpu_kernels and torch.cuda.get_device_capability() < (8, 9):
        raise StartupError("--kv-cache-dtype: the kernels need an Ada or a Hopper GPU for FP8")
    for cache in paged:
        cache.dtype = torch.float8_e4m3fn


class StatePool(Feature):
    """Equal states of all layers are one tensor, so that one launch makes a step's copies."""

    def __init__(self, stacks: list[Tensor], uses_kernels: bool) -> None:
        self._stacks, self._uses_kernels = stacks, uses_kernels
        # No request is to wait for the kernel to compile.
        self.copy([(0, 0)])

    def load(self, plan: Plan, step: Step) -> None:
        if step.state_copies:
            self.copy(step.state_copies)

    def copy(self, pairs: Sequence[Sequence[int]]) -> None:
        """Each pair is (from, to), and sees the ones before it."""
        if self._stacks and self._uses_kernels:
            from radixmesh.kernels.copies import copy_rows

            on_device = upload(np.array(pairs), self._stacks[0].device)
            for stack in self._stacks:
                copy_rows(stack, on_device)
            return
        for stack in self._stacks:
            for source, target in pairs:
                stack[:, target] = stack[:, source]


def allocate(
    caches: list[Cache],
    capacity: Capacity,
    device: torch.device,
    dtype: torch.dtype,
    uses_kernels: bool,
) -> StatePool:
    """Only kernels read cells that are not written. Others take a CPU's memory once they are."""
    make = torch.zeros if uses_kernels else torch.empty
    states = defaultdict(list)
    for cache in caches:
        if cache.state:
            states[cache.shape, cache.dtype or dtype].append(cache)
            continue
        pages = capacity.num_window_pages if cache.window else capacity.num_pages
        pages += cache.by_slot_too * -(-(capacity.num_slots + 2) // capacity.page_size)
        shape = pages, capacity.page_size, *cache.shape
        cache.tensor = make(shape, device=device, dtype=cache.dtype or dtype)
    stacks = []
    for (shape, kind), equals in states.items():
        stack = make(len(equals), capacity.num_states, math.prod(shape), device=device, dtype=kind)
        stack[:, : capacity.num_slots + 1] = 0
        for cache, rows in zip(equals, stack, strict=True):
            cache.tensor = rows.view(-1, *shape)
        stacks.append(stack)
    return StatePool(stacks, uses_kernels)
