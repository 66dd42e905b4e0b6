"""Copies between host and device for which the host never waits, and what is built on them."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from radixmesh.arrays import Ints
from radixmesh.mesh.v1.worker_pb2 import Result

Delivery = Callable[[Result], None]
"""Adds to a step's result. It is called once the step has ended, so it may read downloads."""

_INLINE_BYTES = 64 << 10
"""CUDA takes so much from any host memory at once, without waiting for the device."""


def stage(values: NDArray[Any], device: torch.device, dtype: torch.dtype) -> Tensor:
    """A host copy to send to `device`. torch keeps pinned memory from reuse until that has run."""
    staged = torch.empty(values.shape, dtype=dtype, pin_memory=device.type == "cuda")
    staged.numpy()[...] = values
    return staged


def upload(values: NDArray[Any], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    return stage(values, device, dtype).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """A copy on the host, which is filled by the time that the step ends."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def copy_into(fixed: Tensor, words: Ints) -> None:
    """To the start of a tensor that CUDA graphs read."""
    inline = words.nbytes <= _INLINE_BYTES
    source = torch.from_numpy(words) if inline else stage(words, fixed.device, torch.int32)
    fixed[: len(words)].copy_(source, non_blocking=True)
