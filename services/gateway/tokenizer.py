"""The gateway's calls to its pool of tokenizers."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import grpc

from radixmesh import links, tracing
from radixmesh.mesh.v1 import tokenizer_pb2 as pb
from radixmesh.mesh.v1.common_pb2 import Hello
from radixmesh.mesh.v1.tokenizer_pb2_grpc import TokenizerStub
from radixmesh.metrics import process
from radixmesh.services.gateway.errors import ApiError, Reason
from radixmesh.settings import Settings

_CALLS = 256
"""At a time. A gRPC server starts to drop calls once a thousand wait for it."""
_ATTEMPTS = 5
"""A prompt that so many tokenizers failed on may be the cause."""


class _Tokenizer:
    def __init__(self, address: str, settings: Settings, on_change: Callable[[], None]) -> None:
        self.greeting: pb.TokenizerHello | None = None
        self.calls: set[asyncio.Timeout] = set()
        self._address = address
        self._settings = settings
        self._on_change = on_change
        self._measures = process.links["tokenizer"]

    @property
    def ready(self) -> bool:
        return self.greeting is not None

    async def run(self) -> None:
        async with links.dial(self._address, self._settings) as channel:
            self._stub = TokenizerStub(channel)
            await links.keep_linked("tokenizer", self._watch)

    async def call(self, method: str, request: object) -> Any:
        """Raises TimeoutError if the tokenizer is lost meanwhile."""
        async with asyncio.timeout(None) as alarm:
            self.calls.add(alarm)
            began = time.monotonic()
            try:
                return await getattr(self._stub, method)(request, metadata=tracing.metadata())
            finally:
                self.calls.discard(alarm)
                self._measures.round_trips.observe(time.monotonic() - began)

    async def _watch(self) -> None:
        call = self._stub.Watch(Hello(protocol=links.PROTOCOL), wait_for_ready=True)
        inbox = links.Inbox("tokenizer", call, self._settings.freeze_timeout)

        async def read() -> None:
            async for _ in inbox:
                pass

        try:
            if (greeting := await anext(inbox, None)) is not None:
                links.check_hello(greeting.hello)
                self.greeting = greeting
                self._on_change()
                await inbox.guard(read())
        finally:
            call.cancel()
            self._measures.losses += self.ready
            self.greeting = None
            self._on_change()
            while self.calls:
                self.calls.pop().reschedule(0)


class TokenizerPool:
    def __init__(self, settings: Settings) -> None:
        self.peers: dict[str, _Tokenizer] = {}
        self.greeting = pb.TokenizerHello()
        self._settings = settings
        self._up: list[_Tokenizer] = []
        self._any_up = asyncio.Event()
        self._calls = asyncio.Semaphore(_CALLS)

    @property
    def ready(self) -> bool:
        return bool(self._up)

    def join(self, address: str) -> Coroutine[Any, Any, None]:
        """Returns what must run for as long as the tokenizer is known."""
        self.peers[address] = _Tokenizer(address, self._settings, self._review)
        return self.peers[address].run()

    def leave(self, address: str) -> None:
        del self.peers[address]

    async def encode(self, request: pb.EncodeRequest, param: str) -> pb.EncodeResponse:
        response: pb.EncodeResponse = await self._call("Encode", request, param)
        return response

    async def decode(self, request: pb.DecodeRequest) -> str:
        response: pb.DecodeResponse = await self._call("Decode", request, None)
        return response.text

    async def _call(self, method: str, request: object, param: str | None) -> Any:
        """A call holds no state, so one whose tokenizer dies or freezes is made again."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.recovery_timeout), self._calls:
                for _ in range(_ATTEMPTS):
                    while not self._up:
                        await self._any_up.wait()
                    tokenizer = min(self._up, key=lambda each: len(each.calls))
                    try:
                        return await tokenizer.call(method, request)
                    except TimeoutError:
                        continue
                    except grpc.aio.AioRpcError as error:
                        if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                            message = error.details() or ""
                            raise ApiError(Reason.INVALID_VALUE, message, param) from None
                    await asyncio.sleep(links.RETRY_SECONDS)
        raise ApiError(Reason.UNAVAILABLE, "the tokenizer did not answer")

    def _review(self) -> None:
        self._up = [tokenizer for tokenizer in self.peers.values() if tokenizer.ready]
        if self._up:
            self.greeting = self._up[0].greeting or self.greeting
            self._any_up.set()
        else:
            self._any_up.clear()
