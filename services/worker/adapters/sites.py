"""The layers that adapters may change, and the slots that hold adapters on the device.

An adapter's image has a row for each block of its ranks, with the factors of all layers side by
side, cut and ordered as this rank's weights are. Loading it into a slot is one copy.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from radixmesh.arrays import Ints
from radixmesh.kernels.factors import BLOCK_RANK, Factors
from radixmesh.services.worker.adapters.files import Adapter, Change
from radixmesh.services.worker.adapters.options import MERGE, AdapterError
from radixmesh.services.worker.layers import Embedding, Linear
from radixmesh.services.worker.parts.decoder import Decoder
from radixmesh.services.worker.parts.experts import Mixture
from radixmesh.services.worker.parts.origins import Origin, Source
from radixmesh.services.worker.transfers import stage

_SKETCH_ROWS = 4096


class Image(NamedTuple):
    values: Tensor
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
        self, model: Decoder, slots: int, rank: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.slots, self._rank = slots, rank
        self.sites: dict[Origin | None, Site] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        size = count = 0
        for origin in _origins(model):
            modules = list(dict.fromkeys(_bare(source.module) for source in origin.sources))
            self.sites[origin] = site = Site(origin.sources, modules, size, count)
            size, count = size + site.size, count + len(modules)
            self._shapes |= {_bare(source.module): source.shape for source in origin.sources}
        self.memory = torch.empty(slots, _blocks(rank), size, device=device, dtype=dtype)
        self.used = np.zeros((1 + slots, count), np.int32)
        self._used = torch.zeros(self.used.shape, dtype=torch.int32, device=device)
        self.factors = {origin: self._factors(site) for origin, site in self.sites.items()}
        self.head = model.head.origin
        self._tables = _sketches(model)

    @property
    def most_bytes(self) -> int:
        """Of an adapter's file: the highest rank everywhere, both tables, and all in float32."""
        factors = self._rank * sum(map(sum, self._shapes.values()))
        tables = sum(int(np.prod(self._shapes[name])) for name in self._tables)
        return 4 * (factors + tables) + (16 << 20)

    def change_head(self, slots: Ints) -> bool:
        return bool(self.used[slots, self.sites[self.head].first_module].any())

    def arrange(self, adapter: Adapter) -> Image:
        """Check it against the model. Any thread may call this."""
        changes = {_bare(module): change for module, change in adapter.changes.items()}
        for module, table in adapter.copies.items():
            self._check_copy(module, table)
        for module, change in adapter.changes.items():
            self._check(module, change)
        blocks = _blocks(max(len(change.a) for change in changes.values()))
        memory, used = self.memory, np.zeros(self.used.shape[1], np.int32)
        values = torch.zeros(blocks, memory.shape[2], dtype=memory.dtype, pin_memory=memory.is_cuda)
        for site in self.sites.values():
            a, b = site.views(values)
            for source in site.sources:
                if change := changes.get(name := _bare(source.module)):
                    index, count = site.modules.index(name), _blocks(len(change.a))
                    used[site.first_module + index] = count
                    _fill(a[:count, index], b[:count, source.outputs], source, change)
        return Image(values, used)

    def load(self, slot: int, image: Image) -> None:
        self.memory[slot - 1, : len(image.values)].copy_(image.values, non_blocking=True)
        self.used[slot] = image.used
        self._used[slot].copy_(stage(image.used, self._used.device, torch.int32), non_blocking=True)

    def _factors(self, site: Site) -> Factors:
        owners = torch.empty(site.outputs, dtype=torch.int8)
        for source in site.sources:
            owners[source.outputs] = site.modules.index(_bare(source.module))
        used = self._used[:, site.columns]
        return Factors(*site.views(self.memory), owners.to(used.device), used)

    def _check(self, module: str, change: Change) -> None:
        if not (shape := self._shapes.get(_bare(module))):
            raise AdapterError(
                f"this model has no layer {module:.200} that an adapter can change: the adapter is "
                "for another model, or changes a router, kv_b_proj, a convolution or a vision tower"
            )
        if (found := (len(change.b), change.a.shape[1])) != shape:
            raise AdapterError(
                f"it is for another model: its {module} has shape {found}, and this one's {shape}"
            )
        if (rank := len(change.a)) > self._rank:
            raise AdapterError(f"{module} has rank {rank}, and --max-lora-rank is {self._rank}")

    def _check_copy(self, module: str, table: Tensor) -> None:
        if (name := _bare(module)) not in self._tables:
            raise AdapterError(f"modules_to_save ({module:.200}) is not supported: {MERGE}")
        first, ours = self._tables[name]
        if sorted(table.shape) != sorted(self._shapes[name]):
            raise AdapterError(
                f"its {module} has shape {tuple(table.shape)}: it is for another model, or it adds "
                f"tokens, which is not supported; {MERGE}"
            )
        theirs = _sketch(table[first:][: len(ours)])
        # By a rounding to 16 bits, a row's sums change by less than this share of its length.
        if not ((theirs - ours).abs().amax(1) <= ours[:, 0] / 128 + 1e-6).all():
            raise AdapterError(
                f"it has a {module} of its own (modules_to_save, or another model's), which is not "
                f"supported: {MERGE}"
            )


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


def _bare(module: str) -> str:
    """A name that is the same in a checkpoint and in transformers, with or without a wrapper."""
    module = module.replace(".block_sparse_moe.", ".mlp.").replace(".forget_gate.", ".")
    return re.sub(r"^((model|language_model|backbone)\.)*", "", module)


def _origins(part: object) -> Iterator[Origin]:
    """Of the layers that run through `Ops` on the step's own rows."""
    if isinstance(part, Linear | Embedding):
        yield from filter(None, [part.origin])
    elif isinstance(part, Mixture):
        yield from _origins(part.shared)
    elif isinstance(part, list | tuple):
        for each in part:
            yield from _origins(each)
    elif not isinstance(part, Tensor | Enum):
        for each in getattr(part, "__dict__", {}).values():
            yield from _origins(each)


def _sketches(model: Decoder) -> dict[str, tuple[int, Tensor]]:
    """By which a copy of the embedding or the head is known again: a first token, and a sketch."""
    embedding, head, first = model.embedding, model.head, model.embedding.first
    assert embedding.origin
    assert head.origin
    assert isinstance(head.weight, Tensor)
    source = head.origin.sources[0]
    return {
        _bare(embedding.origin.sources[0].module): (first, _sketch(embedding.weight)),
        _bare(source.module): (first, _sketch(head.weight, 1 / source.scale)),
    }


def _sketch(table: Tensor, scale: float = 1) -> Tensor:
    """Each row's length, and a few sums of its numbers with random signs."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (table.shape[1], 3))
    probes = torch.from_numpy(signs).to(table.device, torch.float32) / 4
    rows = (part.float() * scale for part in table.split(_SKETCH_ROWS))
    return torch.cat([torch.cat([x.norm(dim=1, keepdim=True), x @ probes], 1) for x in rows]).cpu()
