"""All replicas as one: each open sequence is on one of them, or parked until there is one."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterator, Set
from contextlib import suppress
from itertools import chain
from typing import Any

from radixmesh import links
from radixmesh.mesh.v1.scheduler_pb2 import (
    COMMAND_KIND_PREFIXES,
    COMMAND_KIND_STATS,
    CommandKind,
    Reply,
)
from radixmesh.services.gateway.errors import ApiError, Reason
from radixmesh.services.gateway.generation import Generation
from radixmesh.services.gateway.ledger import Ledger
from radixmesh.services.gateway.model import ServedModel
from radixmesh.services.gateway.replica import Replica
from radixmesh.services.gateway.routing import Router
from radixmesh.settings import Settings

log = logging.getLogger(__name__)

_LOAD_SECONDS = 0.25
_PREFIXES_SECONDS = 1.0


class Fleet:
    def __init__(self, settings: Settings) -> None:
        self.model: ServedModel | None = None
        """Outlives the last link for as long as requests may wait for the next."""
        self.peers: dict[str, Replica] = {}
        """By address, linked or not."""
        self.serving: dict[str, Replica] = {}
        """Those that get sequences."""
        self.on_models: Callable[[list[ServedModel]], None] = lambda _: None
        """Is told theirs after each change, unless there are none."""
        self._settings = settings
        self._given = set(filter(None, settings.detokenizer_address.split(",")))
        self._identity: object = None
        self._draining: Set[str] = set()
        self._parked = Ledger()
        self._router = Router()
        self._give_up: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return sum(map(len, self._ledgers))

    def __iter__(self) -> Iterator[Generation]:
        return chain.from_iterable(self._ledgers)

    @property
    def ready(self) -> bool:
        return bool(self.serving)

    def add(self, generation: Generation) -> None:
        serving = self.serving
        if len(serving) > 1:
            own = {address: replica.ledger.active for address, replica in serving.items()}
            ledger = serving[self._router.choose(generation.order.sequence, own)].ledger
        else:
            ledger = next(iter(serving.values())).ledger if serving else self._parked
        ledger.add(generation)

    def ledger_of(self, generation: Generation) -> Ledger:
        """The one that has it now. Once it has ended, one that knows nothing of it."""
        for replica in self.peers.values():
            if generation in replica.ledger:
                return replica.ledger
        return self._parked

    def fail_all(self, message: str) -> None:
        self.model = None
        for ledger in self._ledgers:
            ledger.fail_all(message)

    def linked(self) -> list[Replica]:
        """Those with this model, drained or not. There must be one."""
        if not (linked := list(filter(self._fits, self.peers.values()))):
            raise ApiError(Reason.UNAVAILABLE, "the model is not ready")
        return linked

    async def command(self, kind: CommandKind.ValueType) -> list[Reply]:
        return await asyncio.gather(*(replica.command(kind) for replica in self.linked()))

    def state_of(self, address: str) -> str:
        if address in self.serving:
            return "ready"
        if not (replica := self.peers[address]).ready:
            return "down"
        return "drained" if self._fits(replica) else "other_model"

    def drain(self, addresses: Set[str]) -> None:
        """From now on, use these only while there is no other."""
        if addresses != self._draining:
            self._draining = addresses
            self._rearrange()

    def join(self, address: str) -> Coroutine[Any, Any, None]:
        """Returns what must run for as long as the replica is known."""
        replica = self.peers[address] = Replica(address, self._settings, self._rearrange)
        return self._keep(replica)

    def leave(self, address: str) -> None:
        """Forget one that is not linked."""
        for generation in self.peers.pop(address).ledger.hand_over():
            self.add(generation)

    @property
    def _ledgers(self) -> list[Ledger]:
        return [self._parked, *(replica.ledger for replica in self.peers.values())]

    def _fits(self, replica: Replica) -> bool:
        return replica.model is not None and _identity(replica.model) == self._identity

    def _rearrange(self) -> None:
        """After any change of a link or a drain, put every sequence where it now belongs."""
        # A replica that was only found in the store may be another server's, with another model.
        own = [each for at, each in self.peers.items() if at in (self._given or self.peers)]
        offered = [_identity(replica.model) for replica in own if replica.model]
        if offered and self._identity not in offered:
            self.fail_all("the model came back with other weights")
            self._identity = offered[0]
        fitting = {at: each for at, each in self.peers.items() if self._fits(each)}
        willing = {at: each for at, each in fitting.items() if at not in self._draining}
        was_ready, self.serving = self.ready, willing or fitting
        self._router.use(self.serving)
        if models := [replica.model for replica in self.serving.values() if replica.model]:
            self.model = min(models, key=lambda model: model.max_length)
            self.on_models(models)
            if self._give_up:
                self._give_up.cancel()
        elif was_ready:
            seconds = self._settings.recovery_timeout
            message = f"the model did not come back within {seconds:g} s"
            self._give_up = asyncio.get_running_loop().call_later(seconds, self.fail_all, message)
        self._move()

    def _move(self) -> None:
        moving = self._parked.hand_over() if self.ready else []
        for replica in self.peers.values():
            if replica.address in self.serving:
                continue
            patience_ends = replica.lost_at + self._settings.recovery_timeout / 2
            waits = not replica.ready and time.monotonic() < patience_ends
            for generation in list(replica.ledger):
                suspect = generation.order.sequence.interruptions >= links.SUSPECT_AFTER
                if not (waits and suspect):
                    replica.ledger.cancel(generation)
                    moving.append(generation)
        if moving and self.ready:
            log.info("continuing %d requests", len(moving))
        elif moving:
            log.warning("lost the link to the model; %d requests wait", len(moving))
        for generation in moving:
            self.add(generation)

    async def _keep(self, replica: Replica) -> None:
        await links.until_first_ends(replica.run(), self._poll(replica))

    async def _poll(self, replica: Replica) -> None:
        """Only a choice between replicas needs their load and their prefixes."""
        prefixes_due = 0.0
        while True:
            if len(self.serving) > 1 and replica.address in self.serving:
                own = replica.ledger.active
                whole = time.monotonic() >= prefixes_due
                with suppress(ApiError):
                    kind = COMMAND_KIND_PREFIXES if whole else COMMAND_KIND_STATS
                    reply = await replica.command(kind)
                    self._router.report_load(replica.address, reply.stats, own)
                    if whole:
                        self._router.report_prefixes(replica.address, reply.prefixes)
                        prefixes_due = time.monotonic() + _PREFIXES_SECONDS
            elif replica.ledger and not replica.ready:
                self._move()  # A suspect's wait may be over.
            await asyncio.sleep(_LOAD_SECONDS)


def _identity(model: ServedModel) -> object:
    """Random weights of any shape have the same id."""
    info = model.info
    return model.weights_id, model.task, info.architecture, info.vocab_size, info.hidden_size
