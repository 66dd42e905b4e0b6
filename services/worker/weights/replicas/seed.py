"""The side that serves, while its steps go on."""

import asyncio
import copy
import logging
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Any

import grpc
import torch
from torch import Tensor

from radixmesh.kernels.packed import Packed
from radixmesh.links import listen
from radixmesh.mesh.v1.seed_pb2 import Array, Description, Packing, Parcel, Wish
from radixmesh.mesh.v1.seed_pb2_grpc import SeedServicer, add_SeedServicer_to_server
from radixmesh.services.worker.weights import StoredWeights, Weights, replicas
from radixmesh.services.worker.weights.containers import TYPE_NAMES, bytes_of
from radixmesh.settings import Settings

log = logging.getLogger(__name__)

_PARCEL_BYTES = 1 << 20
"""The loop that launches steps also sends these, each in a fraction of a step's time."""


class WithdrawnError(Exception):
    pass


class Offer:
    """Made before a backend has the model. A CPU's repacks the matrices, and so has them twice."""

    def __init__(self, weights: Weights, *parts: object) -> None:
        self.weights_id, self.description = weights.identity, Description()
        self.device, self.dtype = weights.device, weights.dtype
        outline = weights.outline if isinstance(weights, StoredWeights) else {}
        for name, (dtype, shape, pieces) in outline.items():
            self.description.checkpoint.add(
                name=name, dtype=TYPE_NAMES[dtype], shape=shape, pieces=pieces
            )
        self._holders = replicas.holders(parts)
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        self._reading, self.withdrawn = threading.Lock(), False

    def withdraw(self) -> None:
        """Before its tensors are changed or freed. Copies that are under way fail."""
        with self._reading:
            self.withdrawn = True

    def renewed(self, weights_id: str) -> "Offer":
        """Of the same tensors, once they have changed or are back."""
        offer = copy.copy(self)
        offer.withdrawn, offer.weights_id = False, weights_id
        return offer

    def take(self, parcels: Iterator[Parcel]) -> Parcel | None:
        """On a stream of its own, which no step waits for."""
        with self._reading, torch.cuda.stream(self._stream) if self._stream else nullcontext():
            if self.withdrawn:
                raise WithdrawnError
            return next(parcels, None)

    def parcels(self) -> Iterator[Parcel]:
        sent = set()
        for path, holder in self._holders.items():
            fields = (
                {"": holder} if isinstance(holder, Tensor) else _fields(holder, "weight", "bias")
            )
            for field, value in fields.items():
                if isinstance(value, Tensor) and id(value) in sent:
                    continue
                sent.add(id(value))
                parcel, tensors = Parcel(path=path, field=field), {"": value}
                if isinstance(value, Packed):
                    plain = _fields(value, "kind", "group", "inputs", "rounds_inputs")
                    parcel.packing.CopyFrom(Packing(**plain))
                    tensors = _fields(value, "codes", "scales", "zeros", "order")
                parcel.arrays.extend(
                    Array(name=name, dtype=TYPE_NAMES[one.dtype], shape=one.shape)
                    for name, one in tensors.items()
                )
                yield parcel
                for tensor in tensors.values():
                    data = tensor.reshape(-1).view(torch.uint8)
                    for at in range(0, len(data), _PARCEL_BYTES):
                        yield Parcel(data=bytes(bytes_of(data[at : at + _PARCEL_BYTES].cpu())))
        yield Parcel(last=True)


def _fields(holder: object, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(holder, name)) is not None}


class _Seed(SeedServicer):
    def __init__(self, current: Callable[[], Offer | None], facts: dict[str, str]) -> None:
        self._current, self._facts = current, facts
        self._thread = ThreadPoolExecutor(1, "seed")

    async def Describe(self, wish: Wish, context: Any) -> Description:
        offer = await self._offer(wish, context)
        description = Description(weights_id=offer.weights_id, facts=self._facts)
        description.MergeFrom(offer.description)
        return description

    async def Copy(self, wish: Wish, context: Any) -> AsyncIterator[Parcel]:
        offer, loop = await self._offer(wish, context), asyncio.get_running_loop()
        log.info("copying the weights to %s", context.peer())
        take = partial(loop.run_in_executor, self._thread, offer.take, offer.parcels())
        try:
            while (parcel := await take()) is not None:
                yield parcel
        except WithdrawnError:
            await context.abort(grpc.StatusCode.ABORTED, "its weights were replaced or released")

    async def _offer(self, wish: Wish, context: Any) -> Offer:
        offer = self._current()
        if not offer or offer.withdrawn or wish.weights_id not in ("", offer.weights_id):
            await context.abort(grpc.StatusCode.ABORTED, "its weights were replaced or released")
        assert offer
        return offer


@asynccontextmanager
async def offering(
    settings: Settings, rank: int, current: Callable[[], Offer | None]
) -> AsyncIterator[None]:
    """Listens at --weights-address, if that is given."""
    if not (settings.weights_address and (offer := current())):
        yield
        return
    seed = _Seed(current, replicas.facts(settings, rank, offer.device, offer.dtype))
    address = replicas.address_of(settings.weights_address, settings, rank)
    async with listen(address, partial(add_SeedServicer_to_server, seed), settings):
        yield
