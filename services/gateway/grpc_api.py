"""The public gRPC service."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, NoReturn

import grpc

from radixmesh import links
from radixmesh.services.gateway import grpc_messages, limits
from radixmesh.services.gateway.errors import ApiError, Reason, invalid
from radixmesh.services.gateway.gateway import Gateway
from radixmesh.services.gateway.generation import TOKENS_PER_MESSAGE, Generation, Mailbox
from radixmesh.v1 import inference_pb2 as pb
from radixmesh.v1.inference_pb2_grpc import InferenceServicer

_TURN_SECONDS = 0.0005
"""How long a batch's submits may hold the loop, before those accepted so far are sent on."""
_REFUSALS_PER_MESSAGE = 1024


class Inference(InferenceServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Generate(  # type: ignore[override]
        self,
        request: pb.GenerateRequest,
        context: grpc.aio.ServicerContext[pb.GenerateRequest, pb.GenerateResponse],
    ) -> None:
        try:
            seconds_left = context.time_remaining()
            draft = grpc_messages.to_draft(request, limits.GRPC_STREAM_CHUNKS, seconds_left)
            with self._gateway.stream(draft) as stream, suppress(*links.BROKEN):
                while True:
                    output, response = await stream.next(), pb.GenerateResponse()
                    grpc_messages.write_output(response, stream.generation, output)
                    await context.write(response)
                    if output.finish:
                        return
        except ApiError as error:
            await _abort(context, error)

    async def GenerateBatch(  # type: ignore[override]
        self,
        requests: AsyncIterator[pb.GenerateBatchRequest],
        context: grpc.aio.ServicerContext[pb.GenerateBatchRequest, pb.GenerateBatchResponse],
    ) -> None:
        batch = Batch(self._gateway, context.write, context.time_remaining)
        try:
            with suppress(*links.BROKEN):
                await links.until_first_ends(batch.read(requests), batch.write())
        except ApiError as error:
            await _abort(context, error)
        finally:
            batch.cancel_all()


class Batch:
    """One GenerateBatch stream."""

    def __init__(
        self,
        gateway: Gateway,
        write: Callable[[pb.GenerateBatchResponse], Awaitable[None]],
        seconds_left: Callable[[], float | None],
    ) -> None:
        self._gateway = gateway
        self._write = write
        self._seconds_left = seconds_left
        self._write_lock = asyncio.Lock()
        self._mailbox = Mailbox()
        self._open: dict[str, Generation] = {}
        """Those whose last response has not been written."""
        self._reading = True

    async def read(self, requests: AsyncIterator[pb.GenerateBatchRequest]) -> None:
        async for request in requests:
            grpc_messages.refuse_own_unknown_fields(request)
            await self._submit_all(request)
            for request_id in request.cancels:
                if generation := self._open.get(request_id):
                    self._gateway.cancel(generation)
        self._reading = False
        self._mailbox.wake()
        await asyncio.Future()  # the writer ends the stream

    async def write(self) -> None:
        while self._reading or self._open:
            await self._mailbox.wait()
            message, room = pb.GenerateBatchResponse(), TOKENS_PER_MESSAGE
            while self._mailbox and room > 0:
                room -= 1 + self._respond(self._mailbox.pop(), message.responses.add())
            await self._send(message)

    def cancel_all(self) -> None:
        for generation in self._open.values():
            self._gateway.cancel(generation)

    async def _submit_all(self, request: pb.GenerateBatchRequest) -> None:
        refusals = pb.GenerateBatchResponse()
        seconds_left = self._seconds_left()
        turn_ends = time.monotonic() + _TURN_SECONDS
        for submit in request.submits:
            try:
                self._submit(submit, seconds_left)
            except ApiError as error:
                request_id = submit.request_id[: limits.NAME_CHARACTERS + 1]
                refusals.responses.add(request_id=request_id, error=grpc_messages.to_error(error))
                if len(refusals.responses) >= _REFUSALS_PER_MESSAGE:
                    await self._send(refusals)
                    refusals = pb.GenerateBatchResponse()
            if time.monotonic() > turn_ends:
                await asyncio.sleep(0)
                turn_ends = time.monotonic() + _TURN_SECONDS
        await self._send(refusals)

    def _submit(self, request: pb.GenerateRequest, seconds_left: float | None) -> None:
        request_id = request.request_id
        if not request_id:
            raise invalid("request_id", "is needed in a batch")
        if request_id in self._open:
            message = f"a request with the id {request_id!r} is running on this stream, and goes on"
            raise ApiError(Reason.DUPLICATE_REQUEST_ID, message)
        if len(self._open) >= limits.OPEN_REQUESTS:
            raise ApiError(Reason.OVERLOADED, "this stream has too many open requests")
        draft = grpc_messages.to_draft(request, limits.SHARED_CHUNKS, seconds_left)
        self._open[request_id] = self._gateway.submit(draft, self._mailbox)

    def _respond(self, generation: Generation, response: pb.GenerateResponse) -> int:
        """Returns the number of tokens in the response."""
        try:
            output = generation.take()
        except ApiError as error:
            del self._open[generation.request_id]
            response.request_id = generation.request_id
            response.error.CopyFrom(grpc_messages.to_error(error))
            return 0
        grpc_messages.write_output(response, generation, output)
        if output.finish:
            del self._open[generation.request_id]
        return len(output.token_ids)

    async def _send(self, message: pb.GenerateBatchResponse) -> None:
        if message.responses:
            async with self._write_lock:
                await self._write(message)


async def _abort(context: grpc.aio.ServicerContext[Any, Any], error: ApiError) -> NoReturn:
    details = (("grpc-status-details-bin", grpc_messages.status_details(error)),)
    await context.abort(error.reason.grpc_status, error.message, details)
