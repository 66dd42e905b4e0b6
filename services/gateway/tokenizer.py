"""The gateway's calls to the tokenizer."""

import asyncio

import grpc

from radixmesh import links
from radixmesh.mesh.v1.common_pb2 import Hello
from radixmesh.mesh.v1.tokenizer_pb2 import EncodeRequest, EncodeResponse
from radixmesh.mesh.v1.tokenizer_pb2_grpc import TokenizerStub
from radixmesh.services.gateway import limits
from radixmesh.services.gateway.errors import ApiError, Reason


class TokenizerClient:
    def __init__(self, channel: grpc.aio.Channel, patience_seconds: float) -> None:
        self.ready = False
        self._stub = TokenizerStub(channel)
        self._patience = patience_seconds

    async def run(self) -> None:
        await links.keep_linked("tokenizer", self._watch)

    async def encode(self, request: EncodeRequest, param: str) -> EncodeResponse:
        """A call holds no state, so one that a tokenizer's death cut short is made again."""
        for _ in range(limits.BREAKS_WITHOUT_PROGRESS):
            try:
                return await self._stub.Encode(request, wait_for_ready=True, timeout=self._patience)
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
            async for hello in call:
                links.check_hello(hello)
                self.ready = True
        finally:
            self.ready = False
            call.cancel()
