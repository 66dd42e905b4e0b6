"""The gateway's calls to the tokenizer."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import grpc

from radixmesh import links
from radixmesh.mesh.v1 import tokenizer_pb2 as pb
from radixmesh.mesh.v1.common_pb2 import Hello
from radixmesh.mesh.v1.tokenizer_pb2_grpc import TokenizerStub
from radixmesh.services.gateway import limits
from radixmesh.services.gateway.errors import ApiError, Reason

Answer = TypeVar("Answer")

_CALLS = 256
"""At a time. A gRPC server starts to drop calls once a thousand wait for it."""


class TokenizerClient:
    def __init__(self, channel: grpc.aio.Channel, patience_seconds: float) -> None:
        self.ready = False
        self.greeting = pb.TokenizerHello()
        self._stub = TokenizerStub(channel)
        self._patience = patience_seconds
        self._calls = asyncio.Semaphore(_CALLS)

    async def run(self) -> None:
        await links.keep_linked("tokenizer", self._watch)

    async def encode(self, request: pb.EncodeRequest, param: str) -> pb.EncodeResponse:
        return await self._call(self._stub.Encode, request, param)

    async def decode(self, request: pb.DecodeRequest) -> str:
        response: pb.DecodeResponse = await self._call(self._stub.Decode, request, None)
        return response.text

    async def _call(
        self, method: Callable[..., Awaitable[Answer]], request: object, param: str | None
    ) -> Answer:
        """A call holds no state, so one that a tokenizer's death cut short is made again."""
        deadline = (now := asyncio.get_running_loop().time)() + self._patience
        for _ in range(limits.BREAKS_WITHOUT_PROGRESS):
            try:
                async with self._calls:
                    return await method(request, wait_for_ready=True, timeout=deadline - now())
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                    raise ApiError(Reason.INVALID_VALUE, error.details() or "", param) from None
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    break
            await asyncio.sleep(links.RETRY_SECONDS)
        raise ApiError(Reason.UNAVAILABLE, "the tokenizer did not answer")

    async def _watch(self) -> None:
        call = self._stub.Watch(Hello(protocol=links.PROTOCOL), wait_for_ready=True)
        try:
            async for greeting in call:
                links.check_hello(greeting.hello)
                self.greeting, self.ready = greeting, True
        finally:
            self.ready = False
            call.cancel()
