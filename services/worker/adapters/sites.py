"""The slots that hold adapters on the device.

An adapter's image has a row for each block of its ranks, with the factors of all layers side by
side, cut and ordered as this rank's weights are. Loading it into a slot is a copy of each row.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from radixmesh.arrays import Ints
from radixmesh.kernels.factors import BLOCK_RANK, Factors
from radixmesh.services.worker.adapters.options import AdapterError
from radixmesh.services.worker.adapters.targets import Change, Targets, bare
from radixmesh.services.worker.parts.origins import Origin, Source
from radixmesh.services.worker.transfers import stage


class Image(NamedTuple):
    values: Tensor
    """Its rows end with the last layer that it changes. Experts come last."""
    used: Ints
    """How many blocks each module of each layer has."""


@dataclass
class Site:
    """A layer's place in an image."""

    sources: list[Source]
    modules: list[str]
    first: int
    first_module: int

    @property
    def outputs(self) -> int:
        return sum(len(source.rows) for source in self.sources)

    @property
    def size(self) -> int:
        return BLOCK_RANK * (len(self.modules) * len(self.sources[0].columns) + self.outputs)

    @property
    def columns(self) -> slice:
        """Of `Image.used`."""
        return slice(self.first_module, self.first_module + len(self.modules))

    def views(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """As `Factors.a` and `.b`."""
        own, cut = images[..., self.first :][..., : self.size], -self.outputs * BLOCK_RANK
        a = own[..., :cut].unflatten(-1, (len(self.modules), BLOCK_RANK, -1))
        return a, own[..., cut:].unflatten(-1, (-1, BLOCK_RANK))


class Sites:
    def __init__(
        self, targets: Targets, slots: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.targets, self.slots, self.head = targets, slots, targets.head
        self.sites: dict[Origin | None, Site] = {}
        size = count = 0
        for origin in targets.layers + targets.experts:
            modules = list(dict.fromkeys(bare(source.module) for source in origin.sources))
            self.sites[origin] = site = Site(origin.sources, modules, size, count)
            size, count = size + site.size, count + len(modules)
        self.memory = torch.empty(slots, _blocks(targets.rank), size, device=device, dtype=dtype)
        self.used = np.zeros((1 + slots, count), np.int32)
        self._used = torch.zeros(self.used.shape, dtype=torch.int32, device=device)
        self._owners: dict[bytes, Tensor] = {}
        self.factors = {
            origin: self._factors(site, is_expert=index >= len(targets.layers))
            for index, (origin, site) in enumerate(self.sites.items())
        }

    def change(self, origin: Origin | None, slots: Ints) -> bool:
        """Whether an adapter in one of these slots changes that layer."""
        return bool(self.used[slots, self.sites[origin].columns].any())

    def arrange(self, changes: dict[str, Change]) -> Image:
        """Any thread may call this."""
        sites = [site for site in self.sites.values() if changes.keys() & site.modules]
        blocks = _blocks(max(len(change.a) for change in changes.values()))
        size = sites[-1].first + sites[-1].size if sites else 0
        values = torch.zeros(blocks, size, dtype=self.memory.dtype, pin_memory=self.memory.is_cuda)
        used = np.zeros(self.used.shape[1], np.int32)
        for site in sites:
            a, b = site.views(values)
            for source in site.sources:
                if change := changes.get(name := bare(source.module)):
                    index, count = site.modules.index(name), _blocks(len(change.a))
                    used[site.first_module + index] = count
                    _fill(a[:count, index], b[:count, source.outputs], source, change)
        return Image(values, used)

    def load(self, slot: int, image: Image) -> None:
        for block, values in enumerate(image.values):
            self.memory[slot - 1, block, : len(values)].copy_(values, non_blocking=True)
        self.used[slot] = image.used
        self._used[slot].copy_(stage(image.used, self._used.device, torch.int32), non_blocking=True)

    def _factors(self, site: Site, is_expert: bool) -> Factors:
        owners, used = np.empty(site.outputs, np.int16), self._used[:, site.columns]
        for source in site.sources:
            owners[source.outputs] = site.modules.index(bare(source.module))
        if (key := owners.tobytes()) not in self._owners:
            self._owners[key] = torch.from_numpy(owners).to(used.device)
        size = site.size if is_expert else None
        return Factors(*site.views(self.memory), self._owners[key], used, size)


def _fill(a: Tensor, b: Tensor, source: Source, change: Change) -> None:
    spare, columns = len(a) * BLOCK_RANK - len(change.a), source.columns
    own = change.a[:, columns.start : columns.stop : columns.step]
    a.copy_(functional.pad(own, (0, 0, 0, spare)).view(a.shape))
    own = change.b[torch.as_tensor(np.asarray(source.rows))].float() * (change.scale * source.scale)
    b.copy_(functional.pad(own, (0, spare)).view(len(own), len(b), -1).transpose(0, 1))
    if not (a.isfinite().all() and b.isfinite().all()):
        dtype = str(a.dtype).removeprefix("torch.")
        raise AdapterError(f"{source.module} has NaN, or numbers too large for {dtype}")


def _blocks(rank: int) -> int:
    return -(-rank // BLOCK_RANK)
