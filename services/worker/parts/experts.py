"""The feed-forward branch in which each row goes through a few of many experts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from radixmesh.errors import StartupError
from radixmesh.kernels.gates import Gate
from radixmesh.kernels.mixtures import Activation, Choice, Routes
from radixmesh.services.worker.group import ALONE
from radixmesh.services.worker.layers import Linear, Norm, Ops, Residual, Stack
from radixmesh.services.worker.parts import spreading
from radixmesh.services.worker.parts.decoder import Branch
from radixmesh.services.worker.parts.matrix import Matrix
from radixmesh.services.worker.parts.origins import Origin
from radixmesh.services.worker.parts.scope import Scope
from radixmesh.services.worker.quantization.readers import Module

Expert = Sequence[Matrix]
"""A `Feed`, or without a gate, its up and down."""


@dataclass
class Router:
    linear: Linear
    choice: Choice
    preferences: Tensor | None
    """[experts] in float32: added to the scores for choosing, but not for weighing."""


@dataclass
class Experts:
    """Those that this rank holds, whole or a part of each one's width."""

    up: Stack
    """If gated, its outputs come in pairs."""
    down: Stack
    activation: Activation
    first: int
    total: int
    """They are numbered from `first`, among this many. A choice of another one gives zero."""
    origins: Sequence[tuple[Origin, Origin]] = ()
    """Of each expert's up and down, held or not."""


def read_experts(
    scope: Scope,
    count: int,
    width: int,
    names: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
    size: int = 0,
) -> list[Expert]:
    """Under a number each, or all in one tensor. `size` is their inputs', if it differs."""
    size, gated = size or scope.config.hidden_size, len(names) == 3
    if scope.has("down_proj"):
        ups = stacked(scope, "gate_up_proj" if gated else "up_proj", count, width << gated, size)
        downs = stacked(scope, "down_proj", count, size, width)
        return [
            (*up.split(*[width] * (1 + gated)), down) for up, down in zip(ups, downs, strict=True)
        ]
    shapes = [(width, size)] * (1 + gated) + [(size, width)]
    return [
        [scope.matrix(f"{index}.{name}", *shape) for name, shape in zip(names, shapes, strict=True)]
        for index in range(count)
    ]


def stacked(
    scope: Scope,
    name: str,
    count: int,
    outputs: int,
    inputs: int,
    transposed: bool = False,
    bias: bool = False,
) -> list[Matrix]:
    """The matrices of a tensor that holds one for each expert."""
    if format := scope.quantization.format:
        module = Module(format, scope.weights, scope.prefix + name, outputs, inputs)
        matrices = module.experts(count, transposed)
    else:
        weights = scope.view(name, count, *((inputs, outputs) if transposed else (outputs, inputs)))
        matrices = [Matrix.of(name, weight) for weight in (weights.mT if transposed else weights)]
    biases = scope.view(f"{name}_bias", count, outputs) if bias else [None] * count
    return [
        replace(matrix, name=f"{scope.prefix}{index}.{name}", bias=biases[index])
        for index, matrix in enumerate(matrices)
    ]


class Mixture(Branch):
    def __init__(
        self,
        scope: Scope,
        norm: Norm,
        router: Matrix,
        choice: Choice,
        experts: Sequence[Expert],
        activation: Activation,
        *,
        preferences: Tensor | None = None,
        shared: Expert | None = None,
        shared_gate: Matrix | None = None,
        latent: tuple[Matrix, Matrix] | None = None,
        post_norm: Norm | None = None,
    ) -> None:
        """`shared` serves every row, times the sigmoid of `shared_gate`.

        `latent` leads to the routed experts' inputs, and back from their outputs.
        """
        _check(choice, len(experts))
        self.norm, self.post_norm, self.group = norm, post_norm, scope.group
        if preferences is not None:
            preferences = scope.load(preferences, torch.float32)
        self.router = Router(scope.dense(router), choice, preferences)
        held, own = spreading.share(scope.team, len(experts), len(experts[0][0]))
        self.experts = load_experts(scope, experts, activation, held, own)
        self.spread = scope.team if spreading.is_spread(scope.team) else None
        sharers = replace(scope, group=ALONE) if self.spread else scope
        self.shared = Shared(sharers, shared, activation.gate, shared_gate) if shared else None
        self.narrow = self.widen = None
        if latent:
            widen = replace(latent[1], bias=None) if scope.team.world.rank else latent[1]
            self.narrow, self.widen = scope.linear(latent[0]), scope.linear(widen)

    def begin(self, ops: Ops, stream: Residual) -> Tensor:
        routes = ops.route(stream, self.norm, self.router)
        if team := self.spread:
            total = self.routed(ops, spreading.gather(team, routes), None)
            wait = team.world.start_sum(total)
            shared = self.shared.run(ops, routes.x) if self.shared else None
            wait()
            own = total[team.across.rank * team.rows :][: len(routes.x)]
            return own if shared is None else shared.add_(own)
        if self.group.handle or self.post_norm:
            shared = self.shared.run(ops, routes.x) if self.shared else None
            return self.group.sum(self.routed(ops, routes, shared))
        if self.shared:
            ops.accumulate(stream, self.shared.begin(ops, routes.x), self.shared.down)
        return self.routed(ops, routes, stream.value)

    def end(self, ops: Ops, stream: Residual, x: Tensor) -> None:
        if x is not stream.value:
            ops.add(stream, ops.norm(Residual(x), self.post_norm) if self.post_norm else x)

    def routed(self, ops: Ops, routes: Routes, onto: Tensor | None) -> Tensor:
        """This rank's part of the routed experts' sum, added to `onto` in place."""
        if not (self.narrow and self.widen):
            return ops.mix(onto, routes, self.experts)
        routes = routes._replace(x=ops.linear(routes.x, self.narrow))
        y = ops.linear(ops.mix(None, routes, self.experts), self.widen)
        return y if onto is None else onto.add_(y)


class Shared:
    """This rank's part of the expert that every row goes through."""

    def __init__(self, scope: Scope, expert: Expert, gate: Gate, weight: Matrix | None) -> None:
        *ups, down = expert
        own = scope.group.share(len(ups[0]), "shared expert columns")
        self.up = scope.linear(*(up[own] for up in ups), gate=gate)
        self.down = scope.linear(down.inputs(own))
        self.weight = scope.dense(weight) if weight else None

    def begin(self, ops: Ops, x: Tensor) -> Tensor:
        """The input of `down`."""
        y = ops.linear(x, self.up)
        y = y if self.up.gate else y.relu_().square_()
        return y.mul_(ops.linear(x, self.weight).sigmoid_()) if self.weight else y

    def run(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(self.begin(ops, x), self.down)


def load_experts(
    scope: Scope, experts: Sequence[Expert], activation: Activation, held: slice, own: slice
) -> Experts:
    """The `own` columns of the `held` experts."""
    ups = [[up[own] for up in expert[:-1]] for expert in experts]
    downs, paired = [[expert[-1].inputs(own)] for expert in experts], len(ups[0]) == 2
    origins = [
        (Origin.of(up, paired), Origin.of(down)) for up, down in zip(ups, downs, strict=True)
    ]
    up, down = scope.stack(ups[held], paired), scope.stack(downs[held], paired=False)
    return Experts(up, down, activation, held.start, len(experts), origins)


def _check(choice: Choice, experts: int) -> None:
    size, rest = divmod(experts, choice.groups)
    if rest or choice.best_groups > choice.groups or (choice.by_two and size < 2):
        raise StartupError(
            f"config.json: {experts} experts cannot form {choice.groups} groups, "
            f"of which {choice.best_groups} are chosen"
        )
    if choice.per_row > (most := size * choice.best_groups):
        raise StartupError(f"config.json: a token cannot have {choice.per_row} of {most} experts")
