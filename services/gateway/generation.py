"""An accepted request: its whole state, and the output that its protocol has yet to send."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal

import msgspec

from radixmesh.mesh.v1.detokenizer_pb2 import ScoredToken, TextChunk, TextSequence
from radixmesh.services.gateway.errors import ApiError

TOKENS_PER_MESSAGE = 2048
"""Keeps a message with 20 top logprobs a token well below the 4 MiB that gRPC clients accept."""


class Logprob(msgspec.Struct, gc=False):
    id: int
    piece: bytes
    logprob: float
    text_offset: int
    top: list["Logprob"]

    @classmethod
    def of(cls, token: ScoredToken) -> "Logprob":
        top = [cls(other.id, other.piece, other.logprob, 0, []) for other in token.top]
        return cls(token.id, token.piece, token.logprob, token.text_offset, top)

    @property
    def token(self) -> str:
        """The piece as text; part of a character is spelled as OpenAI spells it."""
        try:
            return self.piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.piece)


class Finish(msgspec.Struct):
    reason: Literal["stop", "length", "cancelled"]
    matched: str | int | None = None


class Output(msgspec.Struct, gc=False):
    """Consecutive tokens, with the text that they released."""

    offset: int
    token_ids: list[int]
    text: str
    logprobs: Sequence[Logprob] = ()
    finish: Finish | None = None

    @property
    def end(self) -> int:
        return self.offset + len(self.token_ids)

    @classmethod
    def join(cls, parts: list["Output"]) -> "Output":
        return cls(
            parts[0].offset,
            [token_id for part in parts for token_id in part.token_ids],
            "".join(part.text for part in parts),
            [logprob for part in parts for logprob in part.logprobs],
            parts[-1].finish,
        )


class Generation:
    def __init__(
        self,
        request_id: str,
        order: TextSequence,
        deadline: float | None,
        notify: Callable[["Generation"], None],
    ) -> None:
        self.request_id = request_id
        self.order = order
        """With `token_ids`, all that a replica needs to continue."""
        self.deadline = deadline
        self.token_ids: list[int] = []
        self.id = 0
        """Of the sequence on the link."""
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.preemptions = 0
        self.breaks = 0
        """Broken links since the last token."""
        self.accepted_at = time.monotonic()
        self.first_token_seconds = 0.0
        self.error: ApiError | None = None
        self._outputs: deque[Output] = deque()
        self._notify = notify

    def add(self, chunk: TextChunk) -> None:
        token_ids = chunk.token_ids[:]
        output = Output(len(self.token_ids), token_ids, chunk.text)
        if not output.offset:
            # After a recovery, the scheduler would count a cache that the prompt never used.
            self.cached_tokens = chunk.started.cached_tokens
            self.first_token_seconds = time.monotonic() - self.accepted_at
        if chunk.logprobs:
            output.logprobs = [Logprob.of(token) for token in chunk.logprobs]
        self.token_ids += token_ids
        self.breaks = 0
        self._outputs.append(output)
        self._notify(self)

    def finish(self, finish: Finish) -> None:
        if not self._outputs:
            self._outputs.append(Output(len(self.token_ids), [], ""))
        self._outputs[-1].finish = finish
        self._notify(self)

    def fail(self, error: ApiError) -> None:
        self.error = error
        self._notify(self)

    def take(self) -> Output:
        """A message's worth of the waiting output. Once there is none, raises the error."""
        if not self._outputs:
            assert self.error, "a generation is read only after it has notified"
            raise self.error
        output = self._outputs.popleft()
        if self._outputs:
            parts, count = [output], len(output.token_ids)
            while self._outputs and count < TOKENS_PER_MESSAGE:
                parts.append(self._outputs.popleft())
                count += len(parts[-1].token_ids)
            output = Output.join(parts)
        if self._outputs or self.error:
            self._notify(self)
        return output


class Mailbox:
    """Tells one reader which of its generations have news, oldest first."""

    def __init__(self) -> None:
        self._news: dict[Generation, None] = {}
        self._reader: asyncio.Future[None] | None = None

    def __bool__(self) -> bool:
        return bool(self._news)

    def notify(self, generation: Generation) -> None:
        self._news[generation] = None
        self.wake()

    def wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    async def wait(self) -> None:
        """Until there is news, or someone calls `wake`."""
        if not self._news:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader

    def pop(self) -> Generation:
        generation = next(iter(self._news))
        del self._news[generation]
        return generation
