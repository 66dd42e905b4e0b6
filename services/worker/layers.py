"""The parts that models are made of, and the operations that a backend provides on them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor

Layer = TypeVar("Layer")

layers_begun = 0
"""By this process, which shows that a slow step is not stuck."""


def each(layers: Sequence[Layer]) -> Iterator[Layer]:
    """How a model's `forward` goes through its layers."""
    global layers_begun
    for layer in layers:
        layers_begun += 1
        yield layer


@dataclass
class Norm:
    weight: Tensor
    eps: float


@dataclass
class Linear:
    weight: Tensor
    """[outputs, inputs]"""
    bias: Tensor | None = None
    gated: bool = False
    """Outputs come in pairs (gate, value), and each pair becomes silu(gate) * value."""

    @staticmethod
    def joined(*parts: "Linear") -> "Linear":
        """One product that gives the outputs of all parts, one part after another."""
        biases = [part.bias for part in parts if part.bias is not None]
        weight = torch.cat([part.weight for part in parts])
        return Linear(weight, torch.cat(biases) if biases else None)

    @staticmethod
    def paired(gate: "Linear", value: "Linear") -> "Linear":
        weight = torch.stack([gate.weight, value.weight], dim=1).flatten(0, 1)
        if gate.bias is None or value.bias is None:
            return Linear(weight, gated=True)
        return Linear(weight, torch.stack([gate.bias, value.bias], dim=1).flatten(), gated=True)


@dataclass
class Attention:
    index: int
    """Which layer of the KV pool is this one's."""
    query_norm: Norm | None
    key_norm: Norm | None


@dataclass
class Residual:
    """The residual stream, which operations change in place."""

    value: Tensor
    """[rows, hidden]"""
    pending: Tensor | None = None
    """[parts, rows, hidden] that are still to be added. The next norm does that on its way."""


class Ops(Protocol):
    """One step's operations. Its rows are the tokens of all spans, one span after another."""

    def embed(self, table: Tensor) -> Residual: ...

    def project(self, stream: Residual, norm: Norm, linear: Linear) -> Tensor:
        """linear(norm(stream))"""

    def accumulate(self, stream: Residual, x: Tensor, linear: Linear) -> None:
        """stream += linear(x)"""

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        """Rotate queries and keys, store keys and values, and attend causally."""

    def last_rows(self, x: Tensor) -> Tensor:
        """The last row of each span."""

    def normalize(self, stream: Residual, norm: Norm) -> Tensor: ...


class Model(Protocol):
    head: Linear
    """From what `forward` returns to logits."""

    def forward(self, ops: Ops) -> Tensor:
        """The final hidden state of each span."""
