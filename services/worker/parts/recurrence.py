"""The branches that keep a state for each sequence instead of keys and values.

Mamba-2 and the gated delta rule are one recurrence. Queries q, keys k and values v pass a short
causal convolution and SiLU. Then each token changes each head's matrix S, and reads it:

    step = softplus(a + shift)
    S = S * exp(rate * step)
    S = S + outer(u, k)
    y = S @ q

In Mamba-2, u = step * v, and y gains skip * v. In the delta rule, u = sigmoid(b) * (v - S @ k),
k has length 1 and q has length 1 / sqrt(its size).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from radixmesh.errors import StartupError
from radixmesh.services.worker.config import ModelConfig
from radixmesh.services.worker.group import Group
from radixmesh.services.worker.layers import Cache, Norm, Ops, Residual
from radixmesh.services.worker.parts.decoder import Branch
from radixmesh.services.worker.parts.matrix import Matrix
from radixmesh.services.worker.parts.scope import Scope


@dataclass
class Recurrence:
    """Its own tensors are in float32."""

    taps: Tensor
    """[width, channels of q, k and v], the oldest token's first."""
    bias: Tensor
    recent: Cache
    """[width - 1, channels]: the convolution's last inputs."""
    state: Cache
    """[heads, value size, key size]. Neighbouring heads may share their q and k."""
    rates: Tensor
    """[heads], none above 0."""
    shifts: Tensor
    """[heads, 1], or [heads, key size] if each column of S has a decay of its own."""
    skips: Tensor | None
    """[heads] in Mamba-2, and None in the delta rule."""


class Spread(NamedTuple):
    """Where a rank has only a part of one of a norm's groups."""

    ranks: Group
    group: int
    groups: int


@dataclass
class Gating:
    """norm(x) * silu(gates), with an RMS norm of each group of `size` columns if it has gains."""

    gains: Tensor | None = None
    """For all columns, in float32."""
    size: int = 0
    eps: float = 0
    first: bool = False
    """The norm comes after the product."""
    sigmoid: bool = False
    """In place of SiLU."""
    spread: Spread | None = None


@dataclass(frozen=True)
class Heads:
    count: int
    size: int
    """Of a value."""
    groups: int
    """How many queries and keys a token has."""
    key_size: int

    def __post_init__(self) -> None:
        if self.count % self.groups:
            raise StartupError(f"{self.count} state heads cannot share {self.groups} keys")

    @property
    def channels(self) -> tuple[int, int, int]:
        """Of q, k and v."""
        return self.groups * self.key_size, self.groups * self.key_size, self.count * self.size

    def share(self, scope: Scope, unit: int = 1) -> slice:
        return scope.group.share(self.count, "state heads", unit)


class Source(NamedTuple):
    """Of q, k or v."""

    projection: Matrix
    taps: Tensor
    """[channels, 1, width]"""
    bias: Tensor | None = None


class Decay(NamedTuple):
    log_rates: Tensor
    """A head's rate is -exp of its entry."""
    shifts: Tensor


class _Recurrent(Branch):
    mixes_tokens = True

    def __init__(
        self,
        scope: Scope,
        heads: Heads,
        sources: Sequence[Source],
        others: Sequence[Matrix],
        decay: Decay,
        skips: Tensor | None = None,
    ) -> None:
        """`others`: this rank's further projections."""
        own, floats = heads.share(scope), partial(scope.load, dtype=torch.float32)
        keys = scope.group.share(heads.groups, "groups of state heads", heads.key_size, copies=True)
        cuts = list(zip(sources, (keys, keys, heads.share(scope, heads.size)), strict=True))
        taps = torch.cat([source.taps[cut, 0] for source, cut in cuts]).T
        biases = [source.bias[cut] for source, cut in cuts if source.bias is not None]
        state = own.stop - own.start, heads.size, heads.key_size
        self.input = scope.linear(*(source.projection[cut] for source, cut in cuts), *others)
        self._widths = [taps.shape[1], *map(len, others)]
        self.recurrence = Recurrence(
            floats(taps),
            floats(torch.cat(biases) if biases else torch.zeros(taps.shape[1])),
            scope.keep(Cache((len(taps) - 1, taps.shape[1]), state=True)),
            scope.keep(Cache(state, state=True, dtype=torch.float32)),
            -floats(decay.log_rates.flatten()[own]).exp(),
            floats(decay.shifts.view(heads.count, -1)[own]),
            None if skips is None else floats(skips[own]),
        )


class Mamba(_Recurrent):
    def __init__(
        self,
        scope: Scope,
        norm: Norm,
        heads: Heads,
        width: int,
        *,
        biases: tuple[bool, bool, bool],
        normed: bool = True,
        gate_first: bool = True,
        scales: Sequence[float] = (1,) * 6,
    ) -> None:
        """`biases`: whether the input, the convolution and the output have one.

        `scales`: of the gates, v, k, q, a and the output.
        """
        hidden, (keys, _, inner) = scope.config.hidden_size, heads.channels
        sizes, channels = (inner, keys, keys), sum(heads.channels)
        whole = scope.matrix("in_proj", inner + channels + heads.count, hidden, biases[0])
        parts = [*whole.split(inner, *sizes, heads.count)]
        parts.append(scope.matrix("out_proj", hidden, inner, biases[2]))
        gates, *vkq, steps, output = (part * by for part, by in zip(parts, scales, strict=True))
        convolution = [scope.view("conv1d.weight", channels, 1, width).split_with_sizes(sizes)]
        if biases[1]:
            convolution.append(scope.view("conv1d.bias", channels).split_with_sizes(sizes))
        sources = [Source(*each) for each in zip(vkq, *convolution, strict=True)][::-1]
        rates, shifts, skips = (scope.view(name, heads.count) for name in ("A_log", "dt_bias", "D"))
        own = heads.share(scope, heads.size)
        others = gates[own], steps[heads.share(scope)]
        super().__init__(scope, heads, sources, others, Decay(rates, shifts), skips)
        self.norm, self.output, self.gating = norm, scope.summed(output, own), Gating()
        if normed:
            gains = scope.load(scope.view("norm.weight", inner)[own], torch.float32)
            size = inner // heads.groups
            spread = Spread(scope.group, own.start // size, heads.groups)
            self.gating = Gating(gains, size, scope.config.norm_eps, gate_first)
            self.gating.spread = spread if len(gains) < size else None

    def begin(self, ops: Ops, stream: Residual) -> Tensor:
        projected = ops.project(stream, self.norm, self.input)
        qkv, gates, steps = projected.split_with_sizes(self._widths, 1)
        return ops.gate(ops.recur(qkv, steps, None, self.recurrence), gates, self.gating)


def convolution_width(config: ModelConfig, key: str) -> int:
    """The kernels' smallest chunk sets the limit."""
    if (width := config.size(key, 4, least=2)) > 16:
        raise StartupError(f"config.json: {key}: a convolution over {width} tokens is more than 16")
    return width


def require_free_steps(config: ModelConfig) -> None:
    """transformers would clamp a prompt's steps, but not those of generated tokens."""
    for key in "time_step_limit", "mamba_dt_limit":
        match config.raw.get(key):
            # JSON has no infinity, so files stand in for it in many ways.
            case [0, None | "Infinity" | {"__float__": "Infinity"}]:
                pass
            case [0, int() | float() as most] if most >= 1e30:
                pass
            case _:
                config.require(**{key: None})


class Controls(NamedTuple):
    """The delta rule's other projections."""

    gates: Matrix
    a: Matrix
    b: Matrix
    widen: tuple[Matrix, Matrix] | None = None
    """The second factors of the gates and of a, if these have low rank."""


class DeltaRule(_Recurrent):
    def __init__(
        self,
        scope: Scope,
        norm: Norm,
        heads: Heads,
        sources: Sequence[Source],
        controls: Controls,
        decay: Decay,
        head_norm: Norm,
        output: Matrix,
        sigmoid: bool = False,
    ) -> None:
        gates, a, b, widen = controls
        own, values = heads.share(scope), heads.share(scope, heads.size)
        others = (gates, a, b[own]) if widen else (gates[values], a[own], b[own])
        super().__init__(scope, heads, sources, others, decay)
        self.widen_gates = widen and scope.linear(widen[0][values])
        self.widen_a = widen and scope.linear(widen[1][heads.share(scope, heads.key_size)])
        gains = head_norm.weight.float().repeat(own.stop - own.start)
        self.gating = Gating(gains, heads.size, head_norm.eps, sigmoid=sigmoid)
        self.norm, self.output = norm, scope.summed(output, values)

    def begin(self, ops: Ops, stream: Residual) -> Tensor:
        projected = ops.project(stream, self.norm, self.input)
        qkv, gates, a, b = projected.split_with_sizes(self._widths, 1)
        if self.widen_gates and self.widen_a:
            gates = ops.linear(gates.contiguous(), self.widen_gates)
            a = ops.linear(a.contiguous(), self.widen_a)
        return ops.gate(ops.recur(qkv, a, b, self.recurrence), gates, self.gating)
