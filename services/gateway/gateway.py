"""What every protocol talks to: a draft goes in, and a generation for each choice comes out."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, Protocol

from radixmesh.mesh.v1.detokenizer_pb2 import TextSequence
from radixmesh.mesh.v1.tokenizer_pb2 import DecodeRequest, EncodeResponse
from radixmesh.services.gateway import limits
from radixmesh.services.gateway.draft import Chat, Draft, Embeddings
from radixmesh.services.gateway.errors import ApiError, Reason
from radixmesh.services.gateway.fleet import Fleet
from radixmesh.services.gateway.generation import Generation, Mailbox, Request
from radixmesh.services.gateway.model import ServedModel
from radixmesh.services.gateway.output import Finish
from radixmesh.services.gateway.prompts import encode_request
from radixmesh.services.gateway.request import check_ids, output_limit, set_prompt, validate
from radixmesh.services.gateway.sessions.records import Records
from radixmesh.services.gateway.tokenizer import TokenizerPool

Choices = list[Generation]
"""Of one request."""

_NEEDS_NO_TOKENIZER = bytes, Embeddings
_Encode = Callable[[], Awaitable[EncodeResponse]]


class Turn(Protocol):
    """What makes a request part of a stored conversation."""

    size: int
    """In bytes."""

    def generation(
        self, request: Request, order: TextSequence, notify: Callable[[Generation], None]
    ) -> Generation:
        """Its one choice, which stores itself."""

    async def encode(self, gateway: "Gateway") -> EncodeResponse:
        """The whole conversation's prompt."""


class _Encoding(NamedTuple):
    task: asyncio.Task[None]
    choices: Choices
    size: int


def new_id(prefix: str = "") -> str:
    return f"{prefix}{random.getrandbits(128):032x}"


class Gateway:
    records: Records

    def __init__(self, fleet: Fleet, tokenizer: TokenizerPool) -> None:
        self.fleet = fleet
        self.tokenizer = tokenizer
        self._encoding: dict[Request, _Encoding] = {}
        """The requests at the tokenizer."""
        self._encoding_choices = 0
        self._encoding_bytes = 0

    @property
    def ready(self) -> bool:
        return self.fleet.ready and self.tokenizer.ready

    @property
    def model(self) -> ServedModel:
        if self.fleet.model is None:
            raise ApiError(Reason.UNAVAILABLE, "the model is not ready")
        return self.fleet.model

    def submit(self, draft: Draft, mailbox: Mailbox, first_place: int = 0) -> Choices:
        """Raises what is plain at once. Faults that only its tokens show fail the first choice."""
        model = self.model
        order = validate(draft, model)
        request = Request(draft.request_id or new_id(), draft, model, first_place)
        request.seed = order.sequence.sampling.seed
        if turn := draft.turn:
            choices = [turn.generation(request, order, mailbox.notify)]
            self._await_prompt(choices, partial(turn.encode, self), turn.size, draft)
            return choices
        choices = [Generation(request, 0, order, mailbox.notify)]
        for index in range(1, request.unfinished):
            choices.append(Generation(request, index, TextSequence(), mailbox.notify))
        if isinstance(draft.prompt, _NEEDS_NO_TOKENIZER):
            self._start(choices, draft.prompt, draft)
        else:
            question = encode_request(draft.prompt, draft, model)
            encode = partial(self.tokenizer.encode, question, draft.name("prompt"))
            self._await_prompt(choices, encode, question.ByteSize(), draft)
        return choices

    async def admitted(self, choices: Choices) -> None:
        """Wait until the prompt's tokens have been checked, and raise their fault."""
        if encoding := self._encoding.get(choices[0].request):
            await asyncio.wait([encoding.task])
        if error := choices[0].error:
            raise error

    def cancel(self, choices: Choices) -> None:
        """Does nothing to those that have ended."""
        if encoding := self._leave_tokenizer(choices[0].request):
            encoding.task.cancel()
        for generation in choices:
            if encoding or self.fleet.ledger_of(generation).cancel(generation):
                generation.finish(Finish("cancelled"))

    def open_choices(self) -> list[Choices]:
        """In groups that `cancel` takes."""
        waiting = [encoding.choices for encoding in self._encoding.values()]
        return waiting + [[generation] for generation in self.fleet]

    def close(self) -> None:
        """Fail every request, so that no stream looks as if it had ended well."""
        message = "the server is shutting down"
        for request, encoding in list(self._encoding.items()):
            self._leave_tokenizer(request)
            encoding.task.cancel()
            encoding.choices[0].fail(ApiError(Reason.UNAVAILABLE, message))
        self.fleet.fail_all(message)

    async def tokenize(self, draft: Draft, add_special_tokens: bool) -> bytes:
        model = self.model
        model.check(draft.model)
        assert isinstance(draft.prompt, str | Chat)
        question = encode_request(draft.prompt, draft, model, must_fit=False)
        question.bare = not add_special_tokens
        return (await self.tokenizer.encode(question, draft.name("prompt"))).ids

    async def detokenize(self, draft: Draft) -> str:
        model, ids = self.model, draft.prompt
        model.check(draft.model)
        assert isinstance(ids, bytes)
        if len(ids) // 4 > (limit := max(model.max_length, limits.UNFITTED_TEXT_BYTES)):
            raise draft.invalid("prompt", f"may have {limit} ids")
        check_ids(ids, draft, model)
        question = DecodeRequest(ids=ids, keep_special_tokens=draft.keep_special_tokens)
        return await self.tokenizer.decode(question)

    def _await_prompt(self, choices: Choices, encode: _Encode, size: int, draft: Draft) -> None:
        self._check_room(len(choices), size)
        task = asyncio.create_task(self._encode(choices, encode, draft))
        self._encoding[choices[0].request] = _Encoding(task, choices, size)
        self._encoding_choices += len(choices)
        self._encoding_bytes += size

    async def _encode(self, choices: Choices, encode: _Encode, draft: Draft) -> None:
        request, order = choices[0].request, choices[0].order
        try:
            try:
                encoded = await encode()
            finally:
                self._leave_tokenizer(request)
            if self.model.weights_id != request.model.weights_id:
                raise ApiError(Reason.UNAVAILABLE, "the model came back with other weights")
            output_limit(encoded.count, draft, request.model)  # an overlong prompt has no ids
            order.sequence.second_segment_start = encoded.second_segment_start
            if not draft.ignore_eos:
                order.sequence.stop_token_ids.extend(encoded.stop_token_ids)
                order.options.stop_strings.extend(encoded.stop_strings)
            self._start(choices, encoded.ids, draft)
        except ApiError as error:
            choices[0].fail(error)

    def _start(self, choices: Choices, prompt: bytes | Embeddings, draft: Draft) -> None:
        request, order = choices[0].request, choices[0].order
        size = set_prompt(order, prompt, draft, request.model)
        self._check_room(len(choices), size * len(choices))
        request.prompt_tokens = len(prompt) // 4 if isinstance(prompt, bytes) else len(prompt.rows)
        reads = draft.max_tokens == 0 or draft.hidden_states or bool(draft.prompt_logprobs_start)
        for generation in choices:
            if generation.index:
                generation.order.CopyFrom(order)
                _derive(generation, draft)
            generation.held_bytes, generation.has_readouts = size, reads
            self.fleet.add(generation)

    def _check_room(self, choices: int, size: int) -> None:
        fleet = self.fleet
        if (
            len(fleet) + self._encoding_choices + choices > limits.OPEN_SEQUENCES
            or fleet.held_bytes + self._encoding_bytes + size > limits.OPEN_BYTES
        ):
            raise ApiError(Reason.OVERLOADED, "the server holds too many requests")

    def _leave_tokenizer(self, request: Request) -> _Encoding | None:
        if encoding := self._encoding.pop(request, None):
            self._encoding_choices -= len(encoding.choices)
            self._encoding_bytes -= encoding.size
        return encoding


def _derive(generation: Generation, draft: Draft) -> None:
    """Turn a copy of the first choice's order into this one's."""
    sequence = generation.order.sequence
    sequence.sampling.seed = (sequence.sampling.seed + generation.index) % (1 << 64)
    if draft.prompt_readouts_once:
        sequence.ClearField("prompt_logprobs_start")
        sequence.ClearField("hidden_states_start")
        if draft.hidden_states and sequence.max_tokens:
            sequence.hidden_states_start = generation.request.prompt_tokens - 1
