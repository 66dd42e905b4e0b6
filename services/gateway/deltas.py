"""The parts of an answer that was parsed: reasoning, text and tool calls, in their order."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal

import msgspec

from radixmesh.v1 import inference_pb2 as pb

Kind = Literal["text", "reasoning", "call"]


class Delta(msgspec.Struct, gc=False):
    kind: Kind
    text: str
    """Of a call: its arguments."""
    index: int = 0
    # These two are set on a call's first delta.
    id: str = ""
    name: str = ""

    @classmethod
    def of(cls, delta: pb.Delta) -> "Delta":
        if delta.HasField("tool_call"):
            call = delta.tool_call
            return cls("call", call.arguments, call.index, call.id, call.name)
        return cls("text", delta.text) if delta.text else cls("reasoning", delta.reasoning)

    def to_proto(self) -> pb.Delta:
        if self.kind == "call":
            call = pb.ToolCallDelta(
                index=self.index, id=self.id, name=self.name, arguments=self.text
            )
            return pb.Delta(tool_call=call)
        return pb.Delta(text=self.text) if self.kind == "text" else pb.Delta(reasoning=self.text)


def text_of(deltas: Iterable[Delta], kind: Kind = "text") -> str:
    return "".join([delta.text for delta in deltas if delta.kind == kind])


def merged(deltas: Iterable[Delta]) -> list[Delta]:
    """One for each call, and for each run of text or reasoning."""
    runs = ([*run] for _, run in groupby(deltas, lambda delta: (delta.kind, delta.index)))
    return [msgspec.structs.replace(run[0], text=text_of(run, run[0].kind)) for run in runs]
