"""Who is in the mesh. Every process has a lease in the store, which ends unless it is renewed."""

import logging
import os
import socket
import time
from collections.abc import Iterable
from pathlib import Path

from google.protobuf.message import DecodeError

from radixmesh import __version__
from radixmesh.settings import SERVICES, Service, Settings
from radixmesh.store import SqliteStore, StoreError, open_store
from radixmesh.v1alpha.admin_pb2 import Member

log = logging.getLogger(__name__)

PRIVATE_STORE = "RADIXMESH_MEMBERS"
"""Names the SQLite file in which a `serve` with no Redis lists its processes."""

HOST = socket.gethostname()

LOCAL = "unix:", "127.", "localhost:", "[::1]:"
"""How the addresses begin that only their own host can dial."""


def describe(service: Service, pid: int, address: str, replica: str) -> Member:
    return Member(
        service=service,
        pid=pid,
        host=HOST,
        state="starting",
        replica=replica,
        address=address,
        started_at=time.time(),
        version=__version__,
    )


def place_of(member: Member) -> tuple[str, ...]:
    """Of two processes in one place, the later has replaced the earlier."""
    if member.replica:
        return member.service, member.replica
    return member.service, member.host, member.address


def current(members: Iterable[Member]) -> list[Member]:
    """Those that have not been replaced. One that is still starting has replaced nobody yet."""
    kept: list[Member] = []
    taken = set()
    for member in sorted(members, key=lambda member: -member.started_at):
        if place_of(member) not in taken:
            kept.append(member)
            if member.state != "starting":
                taken.add(place_of(member))
    return sorted(kept, key=lambda each: (each.replica, SERVICES.index(each.service), each.host))


def can_be_dialled(member: Member) -> bool:
    local = member.address.startswith(LOCAL)
    return member.state != "starting" and (member.host == HOST or not local)


class Roster:
    """The members, as they were when the store last answered."""

    def __init__(self, settings: Settings, private_store: str | None = None) -> None:
        self.members: list[Member] = []
        self.error = ""
        self.tick_seconds = tick_seconds(settings)
        # A slow store should cost no lease.
        self._lease_seconds = max(settings.freeze_timeout, 3)
        self._held: dict[str, bytes] = {}
        if settings.redis_url:
            self.store = open_store(settings)
        else:
            path = private_store or os.environ.get(PRIVATE_STORE)
            self.store = SqliteStore(Path(path) if path else None)

    async def refresh(self, own: Iterable[Member] = ()) -> None:
        """Hold leases for exactly these members, and read all."""
        held = {
            f"{each.host}/{each.pid}/{each.started_at}/{each.replica}": each.SerializeToString()
            for each in own
        }
        try:
            if ended := {name: b"" for name in self._held if name not in held}:
                await self.store.lease(ended, 0)
            self._held = held
            leases = await self.store.lease(held, self._lease_seconds)
        except StoreError as error:
            if not self.error:
                log.warning("going on with the last known members: %s", error)
            self.error = str(error)
            return
        if self.error:
            log.info("the store answers again")
        self.error = ""
        self.members = current(filter(None, map(_parse, (leases | held).values())))


def tick_seconds(settings: Settings) -> float:
    """How often a process gives a sign of life, and looks at the members."""
    return min(settings.freeze_timeout / 10, 0.5)


def _parse(value: bytes) -> Member | None:
    """A later version may have services that this one does not know."""
    try:
        member = Member.FromString(value)
    except DecodeError:
        return None
    return member if member.service in SERVICES else None
