"""A backend runs steps: with Triton kernels and CUDA graphs, or in plain torch."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from radixmesh.arrays import Ints
from radixmesh.services.worker.slots import Step


@dataclass
class Pool:
    """What every layer's attention reads."""

    cache: Tensor
    """[layers, 2, KV heads, pages, page size, head size]"""
    rope: Tensor
    num_heads: int


@dataclass
class Sampled:
    """Valid on the device's stream until the next step. Row `rows[i]` belongs to span i."""

    logits: Tensor
    tokens: Tensor
    rows: Ints


class Backend(Protocol):
    asynchronous: bool
    """Whether `run` returns before the device has done the work."""

    def run(self, step: Step) -> Sampled: ...
