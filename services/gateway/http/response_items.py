"""The output items of OpenAI's Responses, and the events that stream them."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from radixmesh.services.gateway.deltas import Delta, merged
from radixmesh.services.gateway.gateway import new_id
from radixmesh.services.gateway.output import Output

Fields = dict[str, Any]
Scored = list[msgspec.Raw]

_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_EVENTS = {
    "text": "response.output_text",
    "reasoning": "response.reasoning_text",
    "call": "response.function_call_arguments",
}
_EMPTY = Delta("text", "")


class Items:
    """An item is a run of deltas of one kind. The first message has the logprobs of all tokens."""

    def __init__(self, event: Callable[[str, Fields], bytes]) -> None:
        self._event = event
        self._id = new_id()
        self._index = -1
        """Of the item that is being streamed."""
        self._run: list[Delta] = []
        self._has_message = False
        self._scores_run = False
        self.scored: Scored = []
        """The logprobs of the outputs that were streamed."""
        self._scored_sent = 0

    def whole(self, output: Output, scored: Scored, status: str) -> list[Fields]:
        """`status` is that of the last."""
        runs, items = merged(output.deltas) or [Delta("text", output.text)], []
        for index, run in enumerate(runs):
            items.append(self._item(index, run, status if run is runs[-1] else "completed", scored))
            if run.kind == "text":
                scored = []
        return items

    def add(self, output: Output, scored: Scored) -> bytes:
        self.scored += scored
        deltas: Sequence[Delta] = output.deltas
        if not deltas and (output.text or (scored and self._scores_run)):
            deltas = [Delta("text", output.text)]
        return b"".join(map(self._add, deltas))

    def close(self, status: str) -> bytes:
        return (b"" if self._run else self._open(_EMPTY)) + self._close(status)

    def _add(self, delta: Delta) -> bytes:
        events = b""
        if not self._run or delta.kind != self._run[0].kind or delta.name:
            events = (self._close("completed") if self._run else b"") + self._open(delta)
        self._run.append(delta)
        fields = self._place() | {"delta": delta.text}
        if delta.kind == "text":
            fields["logprobs"] = self.scored[self._scored_sent :] if self._scores_run else []
            self._scored_sent = len(self.scored)
        elif not delta.text:
            return events
        return events + self._event(f"{_EVENTS[delta.kind]}.delta", fields)

    def _open(self, first: Delta) -> bytes:
        self._index += 1
        self._run = [empty := msgspec.structs.replace(first, text="")]
        self._scores_run = first.kind == "text" and not self._has_message
        self._has_message |= self._scores_run
        item = self._item(self._index, empty, "in_progress", [])
        if first.kind == "call":
            return self._item_event("added", item)
        part = self._place() | {"part": item["content"].pop()}
        return self._item_event("added", item) + self._event("response.content_part.added", part)

    def _close(self, status: str) -> bytes:
        (run,), place = merged(self._run), self._place()
        scored = self.scored if self._scores_run else []
        item, done = self._item(self._index, run, status, scored), f"{_EVENTS[run.kind]}.done"
        if run.kind == "call":
            events = self._event(done, place | {"name": run.name, "arguments": run.text})
        else:
            extras = {"logprobs": scored} if run.kind == "text" else {}
            events = self._event(done, place | {"text": run.text} | extras)
            events += self._event(
                "response.content_part.done", place | {"part": item["content"][0]}
            )
        return events + self._item_event("done", item)

    def _item_event(self, kind: str, item: Fields) -> bytes:
        fields = {"output_index": self._index, "item": item}
        return self._event(f"response.output_item.{kind}", fields)

    def _place(self) -> Fields:
        first = self._run[0]
        place = {"item_id": self._item_id(self._index, first), "output_index": self._index}
        return place if first.kind == "call" else place | {"content_index": 0}

    def _item_id(self, index: int, run: Delta) -> str:
        return f"{_PREFIXES[run.kind]}_{self._id}{index:x}"

    def _item(self, index: int, run: Delta, status: str, scored: Scored) -> Fields:
        item = {"id": self._item_id(index, run), "status": status}
        if run.kind == "call":
            call = {"call_id": run.id, "name": run.name, "arguments": run.text}
            return {**item, "type": "function_call", **call}
        if run.kind == "reasoning":
            content = [{"type": "reasoning_text", "text": run.text}]
            return {**item, "type": "reasoning", "summary": [], "content": content}
        part = {"type": "output_text", "text": run.text, "annotations": [], "logprobs": scored}
        return {**item, "type": "message", "role": "assistant", "content": [part]}
