"""The adapters' products as kernels, which learn each row's adapter from device memory."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radixmesh.arrays import Ints
from radixmesh.kernels.adapters import Tiling, choose_tiling, expand, shrink
from radixmesh.kernels.gates import Gate
from radixmesh.services.worker.adapters.ops import AdaptedOps
from radixmesh.services.worker.adapters.sites import Sites
from radixmesh.services.worker.backends.description import Size
from radixmesh.services.worker.backends.fused_ops import apply
from radixmesh.services.worker.layers import Linear, Ops
from radixmesh.services.worker.parts.origins import Origin
from radixmesh.services.worker.slots import Step, ragged_range
from radixmesh.services.worker.transfers import copy_into


@dataclass
class FusedProducts:
    sites: Sites
    tiles: Tensor
    tiling: Tiling

    def knows(self, origin: Origin | None) -> bool:
        return origin in self.sites.factors

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        """A's weights arrive during the small kernel before, while the memory would be idle."""
        how = self.sites.factors[linear.origin], self.tiles, self.tiling
        shrunk, plain = shrink(x, *how), replace(linear, gate=Gate.NONE)
        y = apply(x.new_empty(len(x), plain.outputs), x, plain)
        return expand(y, shrunk, *how, linear.gate, finite=not linear.summed)

    def add(self, y: Tensor, x: Tensor, origin: Origin | None) -> None:
        how = self.sites.factors[origin], self.tiles, self.tiling
        expand(y, shrink(x, *how), *how)

    def embed(self, y: Tensor, tokens: Tensor, origin: Origin | None) -> None:
        factors, slots, rows = self.sites.factors[origin], self.tiles[:, :1], self.tiles[:, 1:]
        shrunk = factors.a[slots - 1, :, None, :, :, tokens[rows]]
        expand(y, shrunk.float().contiguous(), factors, self.tiles, self.tiling)


class AdapterLane:
    """The tiles of a step's rows, and those of its spans' last rows, where graphs find them."""

    def __init__(self, sites: Sites, sizes: list[int]) -> None:
        self.sites = sites
        self.of_head: Ints | None = None
        """The adapter of each of the head's rows, if any changes the head."""
        words = max(count * width for count, width in map(self._shape, sizes))
        device = sites.memory.device
        self._words = [torch.zeros(words, dtype=torch.int32, device=device) for _ in range(2)]

    def describe(self, step: Step, order: NDArray[np.intp], size: Size) -> None:
        self.of_head = None
        if not size.adapted:
            return
        # Another replica's adapters may have chosen the graph.
        slots = np.zeros_like(step.slots) if step.adapters is None else step.adapters[order]
        counts = step.counts[order]
        self.of_head = slots if self.sites.change_head(slots) else None
        copy_into(self._words[0], tile(slots.repeat(counts), *self._shape(size.rows)).ravel())
        if size.wide or size.short:
            copy_into(self._words[1], tile(slots, *self._shape(size.spans)).ravel())

    def wrap(self, ops: Ops, size: Size) -> Ops:
        if not size.adapted:
            return ops
        rows = self._products(self._words[0], size.rows)
        last = self._products(self._words[1], size.spans) if size.wide or size.short else rows
        return cast(Ops, AdaptedOps(ops, rows, last))

    def _products(self, words: Tensor, rows: int) -> FusedProducts:
        count, width = self._shape(rows)
        return FusedProducts(
            self.sites, words[: count * width].view(-1, width), choose_tiling(rows)
        )

    def _shape(self, rows: int) -> tuple[int, int]:
        """Each slot's last tile may have one row, and the base model's too."""
        height, kinds = choose_tiling(rows).height, min(1 + self.sites.slots, rows)
        return kinds + (rows - kinds) // height, 1 + height


def tile(slots: Ints, count: int, width: int) -> Ints:
    """[count, (slot, rows...)], from each row's slot. Spare tiles come last, and have no rows."""
    height, sizes = width - 1, np.bincount(slots).astype(np.int32)
    each = -(-sizes // height)
    cells = ragged_range((each.cumsum(dtype=np.int32) - each) * height, sizes)
    tiles = np.full((count, width), -1, np.int32)
    tiles[:, 0] = 0
    tiles[: each.sum(), 0] = np.arange(len(sizes)).repeat(each)
    tiles[cells // height, 1 + cells % height] = slots.argsort(kind="stable")
    return tiles
