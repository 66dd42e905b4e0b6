"""What the kernels and plain torch agree on about a mixture of experts."""

from typing import NamedTuple

from torch import Tensor

from radixmesh.kernels.gates import Gate


class Choice(NamedTuple):
    """How a router's logits become experts and their weights."""

    per_row: int
    sigmoid: bool = False
    """Else the scores are a softmax over all experts."""
    renormalize: bool = False
    """The chosen scores are made to add up to 1."""
    scale: float = 1
    cap: float = 0
    """If not 0, logits become cap * tanh(logit / cap)."""
    groups: int = 1
    best_groups: int = 1
    """Only their experts can be chosen."""
    by_two: bool = False
    """A group ranks by the sum of its two best experts, and not by the best alone."""


class Activation(NamedTuple):
    """What lies between an expert's two products."""

    gate: Gate
    """Without one, it is relu(x)²."""
    limit: float = 0
    """If not 0, a pair is clamped to it, and gives g * sigmoid(alpha * g) * (value + 1)."""
    alpha: float = 1
    weighted: bool = False
    """The router's weight scales the expert's input, and not its output."""


class Routes(NamedTuple):
    x: Tensor
    """[rows, inputs]: what the experts get."""
    experts: Tensor
    """[rows, choices] in int32. Padding may have -1, which is no expert."""
    weights: Tensor
    """[rows, choices] in float32."""
