"""The side that starts: `--load-format remote_instance`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
import torch
from torch import Tensor

from radixmesh.errors import StartupError
from radixmesh.files import network
from radixmesh.kernels.packed import Kind, Packed
from radixmesh.links import dial_blocking
from radixmesh.mesh.v1.seed_pb2 import Array, Parcel, Wish
from radixmesh.mesh.v1.seed_pb2_grpc import SeedStub
from radixmesh.services.worker.weights import RandomWeights, StoredWeights, replicas
from radixmesh.services.worker.weights.containers import TYPES
from radixmesh.services.worker.weights.stored import Tensors
from radixmesh.settings import Settings


class CopiedWeights(StoredWeights):
    def __init__(
        self, settings: Settings, rank: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        if not settings.seed_instance_address:
            raise StartupError("--load-format remote_instance needs --seed-instance-address")
        self._address = replicas.address_of(settings.seed_instance_address, settings, rank)
        self._settings = settings
        with self._seed() as seed:
            found = seed.Describe(Wish(), timeout=network.PATIENCE_SECONDS)
        for name, own in replicas.facts(settings, rank, device, dtype).items():
            if (theirs := found.facts.get(name)) != own:
                raise self._error(f"{name} is {theirs} there, and {own} here")
        tensors = {one.name: [_zeros(one, device)] * one.pieces for one in found.checkpoint}
        super().__init__(tensors, found.weights_id, device, dtype)

    def pieces(self, name: str, *shape: int) -> list[Tensor]:
        if self.outline:
            return super().pieces(name, *shape)
        return [RandomWeights(0, self.device, self.dtype).view(name, *shape)]  # As the seed's are.

    def replace(self, tensors: Tensors) -> None:
        raise StartupError("copied weights take no single tensors: update from a checkpoint first")

    def complete(self, *parts: object) -> None:
        holders = replicas.holders(parts)
        with self._seed() as seed, _watched(seed.Copy(Wish(weights_id=self.identity))) as parcels:
            while not (parcel := next(parcels)).last:
                if (holder := holders.get(parcel.path)) is None:
                    raise self._error(f"its model has a part that this one lacks, {parcel.path}")
                self._receive(holder, parcel, parcels)

    def _receive(self, holder: Any, parcel: Parcel, parcels: Iterator[Parcel]) -> None:
        own = getattr(holder, parcel.field) if parcel.field else holder
        tensors: dict[str, Any] = {"zeros": None}
        for array in parcel.arrays:
            tensor = torch.empty([*array.shape], dtype=TYPES[array.dtype], device=self.device)
            room = tensor.view(-1).view(torch.uint8)
            while len(room):
                data = torch.frombuffer(bytearray(next(parcels).data), dtype=torch.uint8)
                room[: len(data)], room = data, room[len(data) :]
            tensors[array.name] = tensor
        if parcel.HasField("packing"):
            how = parcel.packing
            tensors |= {
                "group": how.group,
                "inputs": how.inputs,
                "rounds_inputs": how.rounds_inputs,
            }
            setattr(holder, parcel.field, Packed(Kind(how.kind), **tensors))
        elif isinstance(own, Tensor):
            own.copy_(tensors[""])  # Other parts may share it.
        else:
            setattr(holder, parcel.field, tensors[""])

    @contextmanager
    def _seed(self) -> Iterator[Any]:
        try:
            with dial_blocking(self._address, self._settings) as channel:
                yield SeedStub(channel)
        except grpc.RpcError as error:
            cause = {
                grpc.StatusCode.UNAVAILABLE: "it is down, or has gone; check its --weights-address "
                f"and --link-tls ({error.details()})",
                grpc.StatusCode.UNIMPLEMENTED: "that is not a replica's --weights-address",
                **dict.fromkeys(
                    (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED),
                    f"no answer for {network.PATIENCE_SECONDS:g} s",
                ),
            }
            raise self._error(cause.get(error.code(), error.details() or "")) from None

    def _error(self, cause: str) -> StartupError:
        return StartupError(f"cannot copy weights from the replica at {self._address}: {cause}")


def _zeros(array: Array, device: torch.device) -> Tensor:
    """They take no memory. Large ones are on the device, so that nothing is sent there."""
    where = device if len(array.shape) > 1 else "cpu"
    return torch.zeros((), dtype=TYPES[array.dtype], device=where).expand([*array.shape])


@contextmanager
def _watched(call: Any) -> Iterator[Iterator[Parcel]]:
    """Cancels a call that falls silent."""
    heard, ended = threading.Event(), False

    def watch() -> None:
        while heard.wait(network.PATIENCE_SECONDS) and not ended:
            heard.clear()
        call.cancel()

    def parcels() -> Iterator[Parcel]:
        for parcel in call:
            heard.set()
            yield parcel

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield parcels()
    finally:
        ended = True
        heard.set()
