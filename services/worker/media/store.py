"""The arrays that wait to be encoded, and the embeddings that steps read."""

import logging
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby

import grpc
import numpy as np
import torch
from torch import Tensor

from radixmesh import links
from radixmesh.arrays import Ints
from radixmesh.media import from_pieces, runs
from radixmesh.mesh.v1.media_pb2 import FetchRequest, Media
from radixmesh.mesh.v1.tokenizer_pb2_grpc import TokenizerStub
from radixmesh.mesh.v1.worker_pb2 import Encoding, Failure, Plan, Preparation, Prepared
from radixmesh.services.worker.faults import fault_of
from radixmesh.services.worker.feature import Preparer
from radixmesh.services.worker.group import Group
from radixmesh.services.worker.media import Item, Tower
from radixmesh.services.worker.transfers import upload
from radixmesh.settings import Settings
from radixmesh.tracing import Span

log = logging.getLogger(__name__)

_FETCHES = 4
_SLOWEST_BYTES_PER_SECOND = 10 << 20
"""A fetch may take the freeze timeout, and as long as this rate needs."""
_MOST_CHANNELS = 1024


class Fetcher(Preparer):
    """Only a replica's first rank uses it."""

    reads = "media"

    __slots__ = "_channels", "_pins", "_settings", "_threads", "items"  # No tensor of it is kept.

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.items: dict[int, Item] = {}
        """By preparation. Their arrays are on the host."""
        self._settings, self._pins = settings, device.type == "cuda"
        self._threads = ThreadPoolExecutor(_FETCHES)
        self._channels: dict[str, grpc.Channel] = {}

    def reset(self) -> None:
        self.items = {}  # Fetches of the last epoch end in the old one.

    def forget(self, ids: Iterable[int]) -> None:
        for id in ids:
            self.items.pop(id, None)

    def prepare(self, preparation: Preparation) -> Future[Prepared]:
        if not (channel := self._channels.get(source := preparation.media.source)):
            if len(self._channels) >= _MOST_CHANNELS:
                self._channels = {}
            channel = self._channels[source] = links.dial_blocking(source, self._settings)
        return self._threads.submit(self._prepare, preparation, channel, self.items)

    def _prepare(
        self, preparation: Preparation, channel: grpc.Channel, items: dict[int, Item]
    ) -> Prepared:
        media, prepared, lost = preparation.media, Prepared(id=preparation.id), ""
        span = Span("fetch", preparation.trace, {"radixmesh.bytes": media.bytes})
        try:
            if self._channels.get(media.source) is channel:
                items[preparation.id] = Item(media, self._fetch(media, channel))
            else:  # Each of those in line would wait for a silent tokenizer in turn.
                lost = "an earlier fetch failed"
        except grpc.RpcError as error:
            lost = error.code().name.lower().replace("_", " ")
            if lost != "not found" and self._channels.get(media.source) is channel:
                self._channels.pop(media.source, None)
        except Exception as error:
            prepared.error = f"the worker cannot use the arrays of a media item: {error}"
        if lost:
            prepared.error = f"the worker cannot fetch media from {media.source}: {lost}"
            prepared.lost = True
        if preparation.trace:
            span.end("failed" if prepared.error else "")
        return prepared

    def _fetch(self, media: Media, channel: grpc.Channel) -> dict[str, Tensor]:
        seconds = self._settings.freeze_timeout + media.bytes / _SLOWEST_BYTES_PER_SECOND
        pieces = TokenizerStub(channel).Fetch(FetchRequest(hash=media.hash), timeout=seconds)
        tensors = {}
        for name, values in from_pieces(pieces).items():
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                raise ValueError(f"{name} is not finite")
            tensor = torch.from_numpy(values)
            tensors[name] = tensor.pin_memory() if self._pins and _is_bulk(tensor) else tensor
        return tensors


def _is_bulk(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.dtype == torch.uint8


class Store:
    """The scheduler counts its rows, and so never asks for more than there are."""

    def __init__(
        self, tower: Tower, table: Tensor, fetcher: Fetcher, group: Group, batches: bool
    ) -> None:
        self.tower, self.table, self.fetcher = tower, table, fetcher
        self.rows: dict[int, Ints] = {}
        """By the id of an encoding."""
        self._group, self._batches = group, batches
        self._free = np.arange(len(table), dtype=np.int32)

    def apply(self, plan: Plan) -> list[Failure]:
        """Returns the encodings that failed."""
        if drops := list(self.rows) if not plan.step else plan.media_drops:
            self._free = np.concatenate([self._free, *map(self.rows.pop, drops)])
        failures: list[Failure] = []
        if not (encodings := plan.encodings):
            return failures
        for encoding in encodings:
            self.rows[encoding.id], self._free = np.split(self._free, [encoding.tokens])
        rows = np.concatenate([self.rows[encoding.id] for encoding in encodings])
        if self._group.rank:
            made = self.table.new_empty(len(rows), self.table.shape[1])
        else:
            batches = [list(batch) for _, batch in groupby(encodings, self._batch_of)]
            made = torch.cat([self._encode(batch, failures) for batch in batches])
        self.table[upload(rows, made.device)] = self._group.broadcast(made)
        return failures

    def _batch_of(self, encoding: Encoding) -> int:
        """Alone, an item's embeddings are the same whatever else the step has."""
        item = self.fetcher.items[encoding.arrays_id]
        return item.media.modality if self._batches else encoding.id

    def _encode(self, batch: list[Encoding], failures: list[Failure]) -> Tensor:
        shape = sum(encoding.tokens for encoding in batch), self.table.shape[1]
        try:
            made = self.tower.encode([self._item(encoding) for encoding in batch])
            if made.shape != shape:
                raise ValueError(f"the model makes {len(made)} tokens of it, not {shape[0]}")
            return made.to(self.table.dtype)
        except Exception as error:
            if (fault := fault_of(error)).out_of_memory:
                raise
            if len(batch) == 1:
                log.exception("cannot encode a media item")
                message = f"a media item cannot be encoded: {fault.message}"
                failures.append(Failure(slot=batch[0].id, message=message))
                return self.table.new_zeros(shape)
        return torch.cat([self._encode([encoding], failures) for encoding in batch])

    def _item(self, encoding: Encoding) -> Item:
        item = self.fetcher.items[encoding.arrays_id]
        if len(runs(item.media)) > 1:
            item = self.tower.part(item, encoding.run)
        arrays = {
            name: tensor.to(self.table.device, non_blocking=True) if _is_bulk(tensor) else tensor
            for name, tensor in item.arrays.items()
        }
        return Item(item.media, arrays)
