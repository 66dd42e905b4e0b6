"""The links from each rank to rank 0. They carry a greeting, and a last word."""

import asyncio
import logging
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial

import grpc

from radixmesh import links
from radixmesh.errors import StartupError
from radixmesh.links import BROKEN, PROTOCOL, Inbox, LinkError, Outbox, until_first_ends
from radixmesh.mesh.v1.common_pb2 import Hello
from radixmesh.mesh.v1.ranks_pb2 import Word
from radixmesh.mesh.v1.ranks_pb2_grpc import (
    MeetingServicer,
    MeetingStub,
    add_MeetingServicer_to_server,
)
from radixmesh.ranks import RankLostError, Seat
from radixmesh.services.worker.faults import FaultError, fault_of
from radixmesh.settings import Settings

log = logging.getLogger(__name__)

_SILENCE_SECONDS = links.PROFILE_SECONDS
"""Only for a machine that vanishes. Each node notices its own freezes, and a step any other's."""
_REPORT_SECONDS = 10


class Meeting(MeetingServicer):
    def __init__(self, seat: Seat, settings: Settings, facts: Mapping[str, str]) -> None:
        self.addresses: dict[int, str] = {}
        """On rank 0, by rank: those that came with the greetings."""
        self._seat, self._settings, self._facts = seat, settings, facts
        self._outboxes: dict[int, Outbox[Word]] = {}
        self._complete = asyncio.Event()
        self._last: asyncio.Future[Word] = asyncio.get_running_loop().create_future()

    @asynccontextmanager
    async def attend(self, address: str, greeting: Word) -> AsyncIterator[Word]:
        """Gives rank 0's greeting once all have joined. The others hear of an error within."""
        greeting.hello.CopyFrom(Hello(protocol=PROTOCOL))
        async with (self._call if self._seat.rank else self._host)(address, greeting) as answer:
            try:
                yield answer
            except RankLostError:
                raise
            except Exception as error:
                self._end(Word(rank=self._seat.rank, fault=fault_of(error)))
                raise
            finally:
                await asyncio.gather(*(outbox.drain() for outbox in self._outboxes.values()))

    async def watch(self) -> None:
        """Raise once a rank has gone. Only its own replica's requests can be to blame."""
        word = await asyncio.shield(self._last)
        if not word.HasField("fault"):
            raise RankLostError(f"rank {word.rank} has gone")
        word.fault.message = f"rank {word.rank}: {word.fault.message}"
        if self._seat.leads and word.rank // self._seat.in_replica == self._seat.replica:
            raise FaultError(word.fault)
        raise RankLostError(word.fault.message)

    async def Join(  # type: ignore[override]
        self, words: AsyncIterator[Word], context: "grpc.aio.ServicerContext[Word, Word]"
    ) -> None:
        greeting = await anext(words, Word())
        try:
            self._check(greeting)
        except LinkError as error:
            log.error("refusing rank %d: %s", greeting.rank, error)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        self._outboxes[rank := greeting.rank] = Outbox()
        if greeting.address:
            self.addresses[rank] = greeting.address
        if len(self._outboxes) == self._settings.tp_size - 1:
            self._complete.set()
        try:
            with suppress(*BROKEN):
                await self._talk(rank, self._inbox(rank, words), context.write)
        finally:
            del self._outboxes[rank]
            if self._complete.is_set():  # Until then, another process may take its place.
                self._end(Word(rank=rank))

    def _check(self, greeting: Word) -> None:
        links.check_hello(greeting.hello)
        node = greeting.rank // self._seat.on_node
        who = "node" if self._settings.nnodes > 1 else "rank"
        for name, ours in self._facts.items():
            if (theirs := greeting.facts.get(name, "unknown")) != ours:
                raise LinkError(f"the {who}s differ in {name}: {ours} on {who} 0, but {theirs}")
        if greeting.rank in self._outboxes or self._complete.is_set():
            raise LinkError(f"node {node} has joined already: give each its own --node-rank")

    @asynccontextmanager
    async def _host(self, address: str, greeting: Word) -> AsyncIterator[Word]:
        register = partial(add_MeetingServicer_to_server, self)
        async with links.listen(address, register, self._settings):
            await until_first_ends(self._complete.wait(), self._report(address))
            for outbox in self._outboxes.values():
                outbox.put(greeting)
            yield greeting

    @asynccontextmanager
    async def _call(self, address: str, greeting: Word) -> AsyncIterator[Word]:
        greeting.rank = self._seat.rank
        greeting.facts.update(self._facts)
        answer: asyncio.Future[Word] = asyncio.get_running_loop().create_future()
        self._outboxes[0] = Outbox()

        async def call() -> None:
            async with links.dial(address, self._settings) as channel:
                stream = MeetingStub(channel).Join(wait_for_ready=True)
                inbox = self._inbox(0, stream)
                try:
                    await stream.write(greeting)
                    await self._talk(0, inbox, stream.write, answer)
                except BROKEN:
                    if stream.done() and await stream.code() in links.REFUSALS:
                        raise StartupError(await stream.details()) from None

        async def keep() -> None:
            while not answer.done():  # Rank 0 may be replaced while it waits for the others.
                await call()
                await asyncio.sleep(0 if answer.done() else links.RETRY_SECONDS)
            del self._outboxes[0]
            self._end(Word(rank=0))

        talking = asyncio.create_task(keep())
        try:
            ends = asyncio.shield(answer), asyncio.shield(talking)
            await until_first_ends(*ends, self._report(address))
            yield answer.result()
        finally:
            talking.cancel()

    def _inbox(self, rank: int, words: AsyncIterable[Word]) -> Inbox[Word]:
        return Inbox(f"rank {rank}", words, _SILENCE_SECONDS + self._settings.freeze_timeout)

    async def _talk(
        self,
        rank: int,
        inbox: Inbox[Word],
        write: Callable[[Word], Awaitable[None]],
        answer: asyncio.Future[Word] | None = None,
    ) -> None:
        async def read() -> None:
            async for word in inbox:
                if answer and word.HasField("hello"):
                    answer.set_result(word)
                if word.HasField("fault"):
                    self._end(word)

        outbox = self._outboxes[rank]
        await inbox.guard(until_first_ends(read(), outbox.pump(write), outbox.beat(Word)))

    def _end(self, word: Word) -> None:
        """The first end is the cause of the rest."""
        if not self._last.done():
            for outbox in self._outboxes.values():
                outbox.put(Word.FromString(word.SerializeToString()))
            self._last.set_result(word)

    async def _report(self, address: str) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            missing = set(range(1, self._settings.tp_size)) - self._outboxes.keys()
            nodes = sorted({rank // self._seat.on_node for rank in missing})
            if self._seat.rank:
                log.info("waiting for all nodes to meet at %s", address)
            else:
                log.info("waiting at %s for node %s", address, ", ".join(map(str, nodes)))
