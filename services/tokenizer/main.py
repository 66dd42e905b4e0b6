"""The tokenizer service: each prompt is its own call."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

import grpc

from radixmesh import links
from radixmesh.arrays import pack
from radixmesh.mesh.v1.common_pb2 import Hello
from radixmesh.mesh.v1.tokenizer_pb2 import Conversation, EncodeRequest, EncodeResponse
from radixmesh.mesh.v1.tokenizer_pb2_grpc import TokenizerServicer, add_TokenizerServicer_to_server
from radixmesh.services.tokenizer.encoder import Encoder, PromptError
from radixmesh.settings import Settings
from radixmesh.startup import freeze_heap, phase

_INLINE_BYTES = 2048
"""A longer prompt is encoded in a thread, so that it holds up no short one."""


class Tokenizer(TokenizerServicer):
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    async def Watch(
        self, hello: Hello, context: grpc.aio.ServicerContext[Hello, Hello]
    ) -> AsyncIterator[Hello]:
        yield Hello(protocol=links.PROTOCOL)
        await asyncio.Future()

    async def Encode(
        self,
        request: EncodeRequest,
        context: grpc.aio.ServicerContext[EncodeRequest, EncodeResponse],
    ) -> EncodeResponse:
        try:
            if request.ByteSize() <= _INLINE_BYTES:
                ids = self._encoder.encode(request)
            else:
                ids = await asyncio.to_thread(self._encoder.encode, request)
        except PromptError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        fits = len(ids) <= request.max_tokens
        return EncodeResponse(ids=pack(ids) if fits else b"", count=len(ids))


async def serve(settings: Settings) -> None:
    with phase("load tokenizer"):
        encoder = Encoder(settings)
        # First calls configure the tokenizer, which threads must not race to do, and compile the
        # template, which no request should wait for.
        encoder.encode(EncodeRequest(text="Hello"))
        with suppress(PromptError):
            greeting = Conversation(messages_json=b'[{"role": "user", "content": "Hello"}]')
            encoder.encode(EncodeRequest(conversation=greeting))
    freeze_heap()
    register = partial(add_TokenizerServicer_to_server, Tokenizer(encoder))
    async with links.listen(settings.tokenizer_address, register):
        await asyncio.Future()
