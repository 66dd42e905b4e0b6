"""The detokenizer's span for each traced sequence of a link."""

from radixmesh.mesh.v1.scheduler_pb2 import END_REASON_INTERRUPTED, Orders, Updates
from radixmesh.tracing import Span


class Traces:
    def __init__(self) -> None:
        self._open: dict[int, Span] = {}

    def ordered(self, orders: Orders) -> None:
        for sequence in orders.submits:
            if context := sequence.trace:
                span = self._open[sequence.id] = Span("detokenize", context)
                span.attributes["radixmesh.replayed_tokens"] = len(sequence.output) // 4
        for sequence_id in orders.cancels:
            self._end(sequence_id)

    def translated(self, updates: Updates, stopped: list[int]) -> None:
        for sequence_id in stopped:
            self._end(sequence_id)
        for progress in updates.progress:
            for ended in progress.ended:
                self._end(ended.id, "interrupted" * (ended.reason == END_REASON_INTERRUPTED))

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].end("interrupted")

    def _end(self, sequence_id: int, error: str = "") -> None:
        if span := self._open.pop(sequence_id, None):
            span.end(error)
