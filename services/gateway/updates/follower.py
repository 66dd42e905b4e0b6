"""Brings this gateway, and the replicas that it reaches, to what the store wants."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from radixmesh import links, members
from radixmesh.mesh.v1.scheduler_pb2 import COMMAND_KIND_HOLD
from radixmesh.mesh.v1.weights_pb2 import Holding, WantedWeights
from radixmesh.services.gateway.errors import ApiError, Reason
from radixmesh.services.gateway.gateway import Gateway
from radixmesh.services.gateway.replica import Replica
from radixmesh.services.gateway.updates.course import Course
from radixmesh.services.gateway.wanted import Wanted
from radixmesh.settings import Settings
from radixmesh.store import Store

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
_RETRY_SECONDS = 5.0
_RELINK_SECONDS = 3.0
"""A change ends a replica's links. One that is away for less may still come back with an error."""
_MOST_LOSSES = 3
_RELEASED = "the model's memory is released: call /resume_memory_occupation"


@dataclass
class _Attempts:
    """To give one replica what one serial asks for."""

    serial: int
    losses: int = 0
    ended_at: float = 0
    task: asyncio.Task[None] | None = None


class Follower:
    def __init__(self, gateway: Gateway, store: Store, settings: Settings) -> None:
        self.tick_seconds = members.tick_seconds(settings)
        self.settled = False
        """Every replica has what is wanted, or has said why not."""
        self._gateway, self._fleet = gateway, gateway.fleet
        self._patience = settings.recovery_timeout
        self._record = Wanted(store, "weights", WantedWeights)
        self._attempts: dict[str, _Attempts] = {}
        self._aborts = 0
        self._linked_at = time.monotonic()
        self._news = asyncio.Event()
        self._fleet.on_links = self._news.set

    @property
    def wanted(self) -> WantedWeights:
        return self._record.value

    async def start(self) -> None:
        """Before any link, or a restarted worker could serve the weights that it began with."""
        self._aborts = (await self._record.read()).aborts
        self._steer()
        if self._fleet.course.holds_new:
            log.warning("the store says that requests must wait: see `radixmesh weights show`")

    async def run(self) -> None:
        while True:
            self._news.clear()
            await self._record.read()
            await self._learn()
            await self._conclude()
            self._steer()
            self._fleet.expire_parked()
            with suppress(TimeoutError):
                async with asyncio.timeout(self.tick_seconds if self.settled else POLL_SECONDS):
                    await self._news.wait()

    async def change(self, edit: Callable[[WantedWeights], object]) -> None:
        def numbered(wanted: WantedWeights) -> None:
            edit(wanted)
            wanted.serial = max(wanted.serial + 1, time.time_ns() // 10**6)

        await self._record.change(numbered)
        self._steer()
        self._news.set()

    def governed(self) -> dict[Replica, Holding]:
        """The linked replicas that the record is about."""
        course, peers = Course.of(self.wanted), self._fleet.peers.values()
        infos = {replica: replica.model.info for replica in peers if replica.model}
        return {replica: info.holding for replica, info in infos.items() if course.governs(info)}

    def errors(self) -> list[str]:
        return [replica.error for replica in self.governed() if replica.error]

    async def _learn(self) -> None:
        """Workers may be ahead of all that we can read: the store is down, or has been emptied."""
        for replica in list(self._fleet.peers.values()):
            if replica.model and (info := replica.model.info).holding.serial > self.wanted.serial:
                await self._insist(partial(_catch_up, info.holding, info.path))

    async def _insist(self, edit: Callable[[WantedWeights], object]) -> None:
        """While the store is down, each gateway comes to the same conclusion by itself."""
        try:
            await self._record.change(edit)
        except ApiError:
            edit(self.wanted)

    async def _conclude(self) -> None:
        self._steer()
        serial, name, errors = self.wanted.serial, self.wanted.next.name, self.errors()
        if self.governed() or not name:
            self._linked_at = time.monotonic()
        elif time.monotonic() > self._linked_at + self._patience:
            errors = [f"no replica came back within {self._patience:g} s"]
        if not name or not (errors or self._all_done()):
            return

        def conclude(wanted: WantedWeights) -> None:
            if wanted.serial != serial:
                return
            if errors:
                wanted.error = errors[0]
                log.error("gave up the update to version %s: %s", name, errors[0])
            else:
                wanted.weights.CopyFrom(wanted.next)
                wanted.paused |= wanted.pause_after
                log.info("the weights are now version %s", name)
            wanted.ClearField("next")
            wanted.serial += 1

        await self._insist(conclude)

    def _steer(self) -> None:
        wanted, governed = self.wanted, self.governed()
        if self._aborts != wanted.aborts:
            self._aborts = wanted.aborts
            for choices in self._gateway.open_choices(of_all=True):
                self._gateway.cancel(choices)
        self._fleet.steer(Course.of(wanted))
        self._attempts = {
            at: each for at, each in self._attempts.items() if at in self._fleet.peers
        }
        for replica, holding in governed.items():
            self._bring(replica, holding)
        self.settled = not wanted.HasField("next") and (not wanted.serial or self._all_done())
        errors, self._gateway.refusal = self.errors(), None
        if wanted.released and not wanted.paused:
            self._gateway.refusal = Reason.MEMORY_RELEASED, _RELEASED
        elif errors and len(errors) == len(self._fleet.peers) and not self._fleet.ready:
            message = f"no replica can serve version {wanted.weights.name}: {errors[0]}"
            self._gateway.refusal = Reason.UNAVAILABLE, message
            self._fleet.fail_all(message)

    def _all_done(self) -> bool:
        governed, now = self.governed(), time.monotonic()
        away = [each for each in self._fleet.peers.values() if not each.ready]
        return (
            not any(now < replica.lost_at + _RELINK_SECONDS for replica in away)
            and all(each.error or self._suits(holding) for each, holding in governed.items())
            and bool(governed or not self.wanted.HasField("next"))
        )

    def _goal(self) -> Holding:
        wanted = self.wanted
        weights = wanted.next if wanted.HasField("next") else wanted.weights
        return Holding(serial=wanted.serial, weights=weights, released=wanted.released)

    def _suits(self, holding: Holding) -> bool:
        return _essence(holding) == _essence(self._goal())

    def _bring(self, replica: Replica, holding: Holding) -> None:
        serial, replica.error = self.wanted.serial, ""
        if self._suits(holding) or holding.serial > serial:
            self._attempts.pop(replica.address, None)
            return
        attempts = self._attempts.setdefault(replica.address, _Attempts(serial))
        if attempts.serial != serial:
            attempts.serial, attempts.losses = serial, 0
        if holding.serial == serial and holding.error:
            replica.error, attempts.losses = holding.error, 0
        elif attempts.losses >= _MOST_LOSSES:
            replica.error = "the worker is lost whenever it tries: see its log"
            return
        due = attempts.ended_at + (_RETRY_SECONDS if replica.error else POLL_SECONDS / 2)
        failed_update = replica.error and self.wanted.HasField("next")
        if not (attempts.task or failed_update) and time.monotonic() > due:
            attempts.task = asyncio.create_task(self._ask(replica, attempts))

    async def _ask(self, replica: Replica, attempts: _Attempts) -> None:
        """A reply means that sequences still run. Otherwise the link ends."""
        replica.changing = True
        try:
            await replica.command(COMMAND_KIND_HOLD, None, links.HOLD_SECONDS, holding=self._goal())
        except ApiError:
            attempts.losses += 1
        replica.changing, attempts.task, attempts.ended_at = False, None, time.monotonic()


def _essence(holding: Holding) -> object:
    return holding.weights.id, holding.weights.name, list(holding.released)


def _catch_up(holding: Holding, model_path: str, wanted: WantedWeights) -> None:
    if holding.serial > wanted.serial:
        wanted.serial, wanted.model_path = holding.serial, model_path
        wanted.weights.CopyFrom(holding.weights)
        wanted.released[:] = holding.released
        wanted.ClearField("next")
