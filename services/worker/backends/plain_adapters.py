"""The adapters' products in plain torch. Neighbouring slots with few rows share a batched one."""

from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from radixmesh.arrays import Ints
from radixmesh.kernels import reference
from radixmesh.kernels.factors import BLOCK_RANK, finite_limit
from radixmesh.kernels.gates import Gate
from radixmesh.kernels.mixtures import Routes
from radixmesh.services.worker.adapters.ops import AdaptedOps
from radixmesh.services.worker.adapters.sites import Sites
from radixmesh.services.worker.backends import plain_experts
from radixmesh.services.worker.backends.plain_layers import apply
from radixmesh.services.worker.layers import Linear, Ops, Residual
from radixmesh.services.worker.parts.experts import Experts, Router
from radixmesh.services.worker.parts.origins import Origin
from radixmesh.services.worker.transfers import upload

_FEW_ROWS = 8


class _Run(NamedTuple):
    """Slots that follow one another, and whose adapters have the same blocks."""

    slots: slice
    used: Ints
    padded: Tensor
    """[slots, the most rows of one]. Padding repeats a row."""
    real: Tensor
    rows: Tensor
    """The cells of `padded` that are no padding, and what they hold."""


class PlainProducts:
    def __init__(self, sites: Sites, slots: Ints) -> None:
        """`slots`: the adapter's, for each row."""
        self._sites, self._slots, self._runs = sites, slots, list[_Run]()
        counts, device = np.bincount(slots), sites.memory.device

        def kind(slot: int) -> object:
            return slot if not 0 < counts[slot] <= _FEW_ROWS else sites.used[slot].tobytes()

        for _, alike in groupby(range(1, len(counts)), kind):
            run = list(alike)
            if height := counts[run].max():
                padded = np.array([np.resize(np.flatnonzero(slots == at), height) for at in run])
                real = np.flatnonzero(np.arange(height) < counts[run, None])
                indices = (upload(each, device) for each in (padded, real, padded.ravel()[real]))
                self._runs.append(_Run(slice(run[0] - 1, run[-1]), sites.used[run[0]], *indices))

    def knows(self, origin: Origin | None) -> bool:
        return origin in self._sites.sites

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        y = apply(x, replace(linear, gate=Gate.NONE))
        if not linear.gate:
            self.add(y, x, linear.origin)
            return y.where(y.abs() <= finite_limit(y.dtype), 0)
        if not y.is_cuda:  # A CPU's product gives all gates, and then all values.
            y = torch.stack(y.chunk(2, 1), 2).flatten(1)
        self.add(y, x, linear.origin)
        return reference.gate(y, linear.gate)

    def accumulate(self, ops: Ops, stream: Residual, x: Tensor, linear: Linear) -> None:
        ops.accumulate(stream, x, linear)
        self.add(stream.value, x, linear.origin)

    def add(self, y: Tensor, x: Tensor, origin: Origin | None) -> None:
        a, _, owners, *_ = self._sites.factors[origin]
        modules = a.shape[2]
        for run, blocks in self._changing(origin):
            inputs = x[run.padded]
            shrunk = [inputs @ a[run.slots, block].flatten(1, 2).mT for block in range(blocks)]
            changes = self._expand(shrunk, run, origin).view(-1, modules, len(owners))
            if len(run.real) < len(changes):
                changes = changes[run.real]
            if modules > 1:
                changes = changes.gather(1, owners.long().expand(len(changes), 1, -1))
            y.index_add_(0, run.rows, changes[:, 0])

    def embed(self, y: Tensor, tokens: Tensor, origin: Origin | None) -> None:
        a = self._sites.factors[origin].a
        for run, blocks in self._changing(origin):
            columns = tokens[run.padded].long()[:, None].expand(-1, BLOCK_RANK, -1)
            shrunk = [a[run.slots, block, 0].gather(2, columns).mT for block in range(blocks)]
            y.index_add_(0, run.rows, self._expand(shrunk, run, origin).flatten(0, 1)[run.real])

    def route(self, x: Tensor, router: Router) -> Routes:
        return plain_experts.choose(x, self.linear(x, router.linear), router)

    def mix(self, onto: Tensor | None, routes: Routes, experts: Experts) -> Tensor:
        def amend(y: Tensor, x: Tensor, origin: Origin, rows: Tensor) -> None:
            if self._sites.change(origin, slots := self._slots[rows.cpu().numpy()]):
                PlainProducts(self._sites, slots).add(y, x, origin)

        return plain_experts.mix(onto, routes, experts, amend)

    def _changing(self, origin: Origin | None) -> list[tuple[_Run, int]]:
        columns = self._sites.sites[origin].columns
        return [(run, blocks) for run in self._runs if (blocks := max(run.used[columns].tolist()))]

    def _expand(self, shrunk: list[Tensor], run: _Run, origin: Origin | None) -> Tensor:
        """[slots, rows * modules, outputs], as if each module had all outputs."""
        b = self._sites.factors[origin].b[run.slots]
        first, *others = (each.reshape(len(b), -1, BLOCK_RANK) for each in shrunk)
        changes = first @ b[:, 0].mT
        for block, more in enumerate(others, 1):
            changes.baddbmm_(more, b[:, block].mT)
        return changes


def wrap(ops: Ops, sites: Sites, slots: Ints, counts: Ints) -> Ops:
    """`slots`: the adapter's, for each span."""
    last = PlainProducts(sites, slots)
    rows = last if counts.max() == 1 else PlainProducts(sites, slots.repeat(counts))
    return cast(Ops, AdaptedOps(ops, rows, last))


def add_to_logits(logits: Tensor, hidden: Tensor, sites: Sites, slots: Ints) -> None:
    if sites.change(sites.head, slots):
        PlainProducts(sites, slots).add(logits, hidden, sites.head)
