"""The gateway's link to a replica, through its detokenizer."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from itertools import count
from typing import Any

from radixmesh import links
from radixmesh.mesh.v1.common_pb2 import Hello
from radixmesh.mesh.v1.detokenizer_pb2 import TextOrders, TextUpdates
from radixmesh.mesh.v1.detokenizer_pb2_grpc import DetokenizerStub
from radixmesh.mesh.v1.scheduler_pb2 import COMMAND_KIND_REPORT, CommandKind, Profile, Reply
from radixmesh.metrics import process
from radixmesh.services.gateway.errors import ApiError, Reason
from radixmesh.services.gateway.ledger import Ledger
from radixmesh.services.gateway.model import ServedModel
from radixmesh.settings import Settings

_COMMAND_SECONDS = 10
_GAP_SECONDS = 0.002
"""Separate calls arrive one by one. A frame for each would cost every service more than they do."""
_FRAME_BYTES = 1 << 20
_ORDER_BYTES = 1 << 10
"""What an order counts for besides its prompt, so that a frame has a bounded number of them."""


class Orders(links.Outbox[TextOrders]):
    """Orders are written into the frame that carries them, since merging would copy each prompt."""

    _room = 0

    def frame(self, size: int) -> TextOrders:
        if not self._frames or size > self._room:
            self.put(TextOrders())
            self._room = _FRAME_BYTES
        self._room -= size + _ORDER_BYTES
        return self._frames[-1]

    def _take(self) -> TextOrders:
        return self._frames.popleft()


class Replica:
    def __init__(self, address: str, settings: Settings, on_change: Callable[[], None]) -> None:
        self.address = address
        self.ledger = Ledger()
        self.model: ServedModel | None = None
        """Set while it is linked."""
        self.lost_at = 0.0
        self.changing = False
        """It has been told to change, which ends the link."""
        self.error = ""
        """Why it lacks the wanted weights, or could not release or resume its memory."""
        self._settings = settings
        self._on_change = on_change
        self._outbox: Orders | None = None
        self._replies: dict[int, asyncio.Future[Reply | None]] = {}
        self._command_ids = count(1)
        self._measures = process.links["replica"]

    @property
    def ready(self) -> bool:
        return self._outbox is not None

    async def run(self) -> None:
        async with links.dial(self.address, self._settings) as channel:
            self._stub = DetokenizerStub(channel)
            await links.keep_linked("detokenizer", self._link)

    async def command(
        self,
        kind: CommandKind.ValueType,
        profile: Profile | None = None,
        seconds: float = _COMMAND_SECONDS,
        **fields: Any,
    ) -> Reply:
        if self._outbox is None:
            raise ApiError(Reason.UNAVAILABLE, "the model is not ready")
        command_id, began = next(self._command_ids), time.monotonic()
        future = self._replies[command_id] = asyncio.Future[Reply | None]()
        self._outbox.frame(0).commands.add(id=command_id, kind=kind, profile=profile, **fields)
        try:
            await asyncio.wait([future], timeout=seconds)
        finally:
            self._replies.pop(command_id, None)
        if not future.done() or (reply := future.result()) is None:
            raise ApiError(Reason.UNAVAILABLE, "the scheduler did not answer")
        if kind == COMMAND_KIND_REPORT:
            self._measures.round_trips.observe(time.monotonic() - began)
        return reply

    async def _link(self) -> None:
        call = self._stub.Link(wait_for_ready=True)
        inbox = links.Inbox[TextUpdates]("detokenizer", call, self._settings.freeze_timeout)

        async def follow() -> None:
            if (hello := await inbox.greeting()) is not None:
                outbox = self._connect(ServedModel(hello, self._settings))
                await links.until_first_ends(
                    self._read(inbox), outbox.pump(call.write, _GAP_SECONDS)
                )

        try:
            await call.write(TextOrders(hello=Hello(protocol=links.PROTOCOL)))
            await inbox.guard(follow())
        finally:
            call.cancel()
            if self.ready:
                self._disconnect()

    async def _read(self, frames: AsyncIterator[TextUpdates]) -> None:
        async for updates in frames:
            if chunks := updates.chunks:
                self.ledger.receive_frame(chunks)
            for reply in updates.replies:
                if future := self._replies.pop(reply.id, None):
                    future.set_result(reply)

    def _connect(self, model: ServedModel) -> Orders:
        self.model = model
        self._outbox = outbox = Orders()
        self._on_change()  # first, in case it has come back with other weights
        self.ledger.connect(outbox.frame)
        return outbox

    def _disconnect(self) -> None:
        self.model = self._outbox = None
        self.lost_at = time.monotonic()
        self._measures.losses += not self.changing
        self.ledger.disconnect()
        while self._replies:
            self._replies.popitem()[1].set_result(None)
        self._on_change()
