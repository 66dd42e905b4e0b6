"""The sequences that a replica owes us, and their recovery. No I/O."""

import time
from collections.abc import Callable, Iterator
from itertools import count

from radixmesh.mesh.v1 import scheduler_pb2
from radixmesh.mesh.v1.detokenizer_pb2 import TextChunk, TextOrders
from radixmesh.services.gateway import limits
from radixmesh.services.gateway.errors import ApiError, Reason
from radixmesh.services.gateway.generation import Generation
from radixmesh.services.gateway.output import Finish

_REFUSALS = {
    scheduler_pb2.END_REASON_DEADLINE: Reason.DEADLINE_EXCEEDED,
    scheduler_pb2.END_REASON_INVALID: Reason.INVALID_REQUEST,
    scheduler_pb2.END_REASON_OVERLOADED: Reason.OVERLOADED,
}


class Ledger:
    """With a link, every sequence here has been submitted on it. Without one, all are parked."""

    def __init__(self) -> None:
        self._open: dict[int, Generation] = {}
        self._numbers = count(1)
        self._frame: Callable[[int], TextOrders] | None = None
        self.held_bytes = 0

    def __len__(self) -> int:
        return len(self._open)

    def __iter__(self) -> Iterator[Generation]:
        return iter(self._open.values())

    def add(self, generation: Generation) -> None:
        sequence = generation.order.sequence
        scored = sequence.sampling.HasField("top_logprobs")
        generation.id = sequence.id = 2 * next(self._numbers) + scored
        self._open[generation.id] = generation
        self.held_bytes += generation.held_bytes
        self._submit(generation)

    def cancel(self, generation: Generation) -> bool:
        """Whether it was still open."""
        if generation.id not in self._open:
            return False
        self._remove(generation)
        if self._frame:
            self._frame(0).cancels.append(generation.id)
        return True

    def receive(self, chunk: TextChunk) -> None:
        if (generation := self._open.get(chunk.id)) is None:
            return
        generation.add(chunk)
        if chunk.HasField("ended"):
            self._remove(generation)
            _end(generation, chunk)

    def connect(self, frame: Callable[[int], TextOrders]) -> None:
        """Continue every sequence on a new link, in their order of arrival.

        `frame` gives a frame that has yet to leave, with room for about so many bytes.
        """
        self._frame = frame
        for generation in self._open.values():
            generation.catch_up()
            self._submit(generation)

    def disconnect(self) -> None:
        self._frame = None
        for generation in list(self._open.values()):
            generation.breaks += 1
            if generation.breaks >= limits.BREAKS_WITHOUT_PROGRESS:
                self._remove(generation)
                message = f"a service failed {generation.breaks} times without giving a token"
                generation.fail(ApiError(Reason.INTERNAL, message))

    def fail_all(self, message: str) -> None:
        for generation in list(self._open.values()):
            self.cancel(generation)
            generation.fail(ApiError(Reason.UNAVAILABLE, message))

    def _submit(self, generation: Generation) -> None:
        if self._frame:
            if generation.request.deadline is not None:
                left = generation.request.deadline - time.monotonic()
                generation.order.sequence.seconds_left = max(left, 0)
            self._frame(generation.held_bytes).submits.append(generation.order)

    def _remove(self, generation: Generation) -> None:
        del self._open[generation.id]
        self.held_bytes -= generation.held_bytes


def _end(generation: Generation, chunk: TextChunk) -> None:
    ended = chunk.ended
    generation.preemptions = ended.preemptions
    match ended.reason:
        case scheduler_pb2.END_REASON_LENGTH:
            generation.finish(Finish("length"))
        case scheduler_pb2.END_REASON_STOP_TOKEN:
            generation.finish(Finish("stop", generation.token_ids[-1]))
        case scheduler_pb2.END_REASON_STOP_STRING:
            generation.finish(Finish("stop", chunk.stop_string))
        case other:
            reason = _REFUSALS.get(other, Reason.INTERNAL)
            generation.fail(ApiError(reason, ended.message or reason.name.lower()))
