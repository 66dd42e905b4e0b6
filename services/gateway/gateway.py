"""What every protocol talks to: a draft goes in, and a generation comes out."""

import asyncio
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager

from radixmesh.mesh.v1.tokenizer_pb2 import EncodeRequest
from radixmesh.services.gateway import limits
from radixmesh.services.gateway.errors import ApiError, Reason
from radixmesh.services.gateway.generation import Finish, Generation, Mailbox, Output
from radixmesh.services.gateway.replica import Replica
from radixmesh.services.gateway.request import (
    Draft,
    ServedModel,
    encode_request,
    output_limit,
    set_prompt,
    validate,
)
from radixmesh.services.gateway.tokenizer import TokenizerClient


class Stream:
    """A generation with a reader of its own."""

    def __init__(self, generation: Generation, mailbox: Mailbox) -> None:
        self.generation = generation
        self._mailbox = mailbox

    async def next(self) -> Output:
        """The last output has `finish`. A failure is raised, after all output that preceded it."""
        await self._mailbox.wait()
        return self._mailbox.pop().take()

    async def whole(self) -> Output:
        outputs = [await self.next()]
        while not outputs[-1].finish:
            outputs.append(await self.next())
        return Output.join(outputs)


class Gateway:
    def __init__(self, replica: Replica, tokenizer: TokenizerClient) -> None:
        self.replica = replica
        self._tokenizer = tokenizer
        self._encoding: dict[Generation, tuple[asyncio.Task[None], int]] = {}
        """The requests at the tokenizer, with their size in bytes."""
        self._encoding_bytes = 0

    @property
    def ready(self) -> bool:
        return self.replica.ready and self._tokenizer.ready

    @property
    def model(self) -> ServedModel:
        if self.replica.model is None:
            raise ApiError(Reason.UNAVAILABLE, "the model is not ready")
        return self.replica.model

    def submit(self, draft: Draft, mailbox: Mailbox) -> Generation:
        """Raises what is plain at once. Faults that only its tokens show fail the generation."""
        model, ledger = self.model, self.replica.ledger
        order = validate(draft, model)
        if (
            len(ledger) + len(self._encoding) >= limits.OPEN_REQUESTS
            or ledger.prompt_bytes + self._encoding_bytes >= limits.OPEN_PROMPT_BYTES
        ):
            raise ApiError(Reason.OVERLOADED, "the server holds too many requests")
        request_id = draft.request_id or f"{random.getrandbits(128):032x}"
        deadline = None if draft.seconds_left is None else time.monotonic() + draft.seconds_left
        generation = Generation(request_id, order, deadline, mailbox.notify)
        if isinstance(draft.prompt, bytes):
            self._start(generation, draft.prompt, draft, model)
        else:
            request = encode_request(draft.prompt, draft, model)
            task = asyncio.create_task(self._encode(generation, request, draft, model))
            self._encoding[generation] = task, (size := request.ByteSize())
            self._encoding_bytes += size
        return generation

    def cancel(self, generation: Generation) -> None:
        """Does nothing to one that has ended."""
        if task := self._leave_tokenizer(generation):
            task.cancel()
        if task or self.replica.ledger.cancel(generation):
            generation.finish(Finish("cancelled"))

    @contextmanager
    def stream(self, draft: Draft) -> Iterator[Stream]:
        """Leaving the block, as a handler does when its client goes away, cancels the request."""
        mailbox = Mailbox()
        generation = self.submit(draft, mailbox)
        try:
            yield Stream(generation, mailbox)
        finally:
            self.cancel(generation)

    def close(self) -> None:
        """Fail every request, so that no stream looks as if it had ended well."""
        message = "the server is shutting down"
        for generation in list(self._encoding):
            if task := self._leave_tokenizer(generation):
                task.cancel()
            generation.fail(ApiError(Reason.UNAVAILABLE, message))
        self.replica.model = None
        self.replica.ledger.fail_all(message)

    async def _encode(
        self, generation: Generation, request: EncodeRequest, draft: Draft, model: ServedModel
    ) -> None:
        try:
            encoded = await self._tokenizer.encode(request, draft.name("prompt"))
            if self.model.weights_id != model.weights_id:
                raise ApiError(Reason.UNAVAILABLE, "the model came back with other weights")
            output_limit(encoded.count, draft, model)  # an overlong prompt comes back as a count
            self._start(generation, encoded.ids, draft, model)
        except ApiError as error:
            generation.fail(error)
        finally:
            self._leave_tokenizer(generation)

    def _start(self, generation: Generation, ids: bytes, draft: Draft, model: ServedModel) -> None:
        set_prompt(generation.order, ids, draft, model)
        generation.prompt_tokens = len(ids) // 4
        self.replica.ledger.add(generation)

    def _leave_tokenizer(self, generation: Generation) -> asyncio.Task[None] | None:
        task, size = self._encoding.pop(generation, (None, 0))
        self._encoding_bytes -= size
        return task
