"""The client's side of a GenerateBatch stream, with no I/O: what to send, and what came back."""

import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from radixmesh.client import errors, requests
from radixmesh.client.errors import RadixmeshError
from radixmesh.client.requests import Options, Prompt, Request
from radixmesh.client.results import Chunk, Result, add_response, resume
from radixmesh.v1 import inference_pb2 as pb

MAX_OPEN = 2048
"""Enough to keep a GPU full, and well within a server's default queue."""

_MESSAGE_BYTES = 64 << 10
"""Small, so that the server starts on the first prompts while later ones are being encoded."""


@dataclass(slots=True)
class Update:
    """News of one prompt of a batch. Its last update has `done`."""

    position: int
    """The prompt's place in the batch."""
    result: Result
    """All output so far."""
    chunks: list[Chunk] = field(default_factory=list)
    error: RadixmeshError | None = None
    done: bool = False

    def check(self) -> None:
        """Raise this prompt's error, if it has one."""
        if self.error:
            self.error.add_note(f"It is prompt {self.position} of the batch.")
            raise self.error


@dataclass(slots=True)
class _Entry:
    position: int
    request: pb.GenerateRequest
    result: Result = field(default_factory=Result)
    sent_alone: bool = False


class Batch:
    """Takes prompts only as there is room for them, so there may be any number."""

    def __init__(
        self, prompts: Iterable[Prompt | Request], options: Options, max_open: int
    ) -> None:
        if isinstance(prompts, str):
            raise errors.invalid("prompts", "must be a list, even of one text")
        if max_open < 1:
            raise errors.invalid("max_open", "must be at least 1")
        requests.check_names(options)
        self._prompts = enumerate(prompts)
        self._options = options
        self._name = uuid.uuid4().hex
        self._max_open = max_open
        self._window = float(max_open)
        self._open: dict[str, _Entry] = {}
        self._again: deque[_Entry] = deque()

    @property
    def started(self) -> bool:
        """Whether a prompt that has not ended has output."""
        return any(entry.result.started for entry in self._open.values())

    @property
    def running(self) -> bool:
        """After `advance`, False means that the batch has ended."""
        return bool(self._open)

    def advance(self) -> Iterator[pb.GenerateBatchRequest | Update]:
        """Fill the window: messages to send, and the ends of prompts that cannot be sent."""
        message, size = pb.GenerateBatchRequest(), 0
        while len(self._open) + 1 <= self._window and (entry := self._next()):
            if isinstance(entry, Update):
                yield entry
                continue
            entry.sent_alone = self._window < 2
            self._open[entry.request.request_id] = entry
            message.submits.append(entry.request)
            if (size := size + entry.request.ByteSize()) >= _MESSAGE_BYTES:
                yield message
                message, size = pb.GenerateBatchRequest(), 0
        if size:
            yield message

    def receive(self, message: pb.GenerateBatchResponse) -> Iterator[Update]:
        for response in message.responses:
            if response.HasField("error"):
                yield from self._refused(response.request_id, errors.from_batch(response.error))
                continue
            entry = self._open[response.request_id]
            chunks = add_response(entry.result, response)
            if entry.result.done:
                del self._open[response.request_id]
                self._window = min(self._window + 1 / self._window, self._max_open)
            yield Update(entry.position, entry.result, chunks, done=entry.result.done)

    def reopen(self) -> None:
        """The stream is gone: send what was open on it again."""
        self._again.extendleft(reversed(self._open.values()))
        self._open.clear()

    def _next(self) -> _Entry | Update | None:
        if self._again:
            entry = self._again.popleft()
            resume(entry.request, entry.result)
            return entry
        for position, prompt in self._prompts:
            try:
                request = requests.generation(prompt, self._options)
                request.request_id = request.request_id or f"{self._name}-{position}"
                if request.request_id in self._open:
                    complaint = f"{request.request_id[:100]!r} is in this batch twice"
                    raise errors.invalid("request_id", complaint, "duplicate_request_id")
            except RadixmeshError as error:
                return Update(position, Result(), error=error, done=True)
            return _Entry(position, request)
        return None

    def _refused(self, request_id: str, error: RadixmeshError) -> Iterator[Update]:
        if request_id not in self._open:  # The server cuts an id that is too long.
            request_id = next(each for each in self._open if each.startswith(request_id))
        entry = self._open[request_id]
        crowded = error.code == "overloaded" and not entry.sent_alone
        waits = entry.result.started and error.retry_after is not None and not crowded
        if error.code == "unavailable" or waits:
            raise errors.SetbackError(error)
        del self._open[request_id]
        if crowded:
            # The batch itself may have filled the queue: keep no more open than the server took.
            self._window = max(min(len(self._open), self._window), 1)
            self._again.append(entry)
        else:
            yield Update(entry.position, entry.result, error=error, done=True)
