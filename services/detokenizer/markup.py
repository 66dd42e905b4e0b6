"""A sequence whose text is parsed into reasoning, text and tool calls."""

import hashlib
import zlib

from radixmesh.markup.parser import Parser
from radixmesh.mesh.v1.detokenizer_pb2 import TextChunk, TextSequence
from radixmesh.mesh.v1.scheduler_pb2 import END_REASON_STOP_STRING, END_REASON_STOP_TOKEN
from radixmesh.services.detokenizer.pieces import Pieces
from radixmesh.services.detokenizer.text import Stops, TextStream
from radixmesh.v1.inference_pb2 import Delta, ToolCallDelta


class _WithMarkers:
    """Markers are shown to the parser, even if they are special tokens."""

    def __init__(self, shown: list[bytes], markers: dict[int, str]) -> None:
        self._shown = shown
        self._markers = {token_id: text.encode() for token_id, text in markers.items()}

    def __getitem__(self, token_id: int) -> bytes:
        return self._markers.get(token_id) or self._shown[token_id]


class Parsed:
    def __init__(self, submit: TextSequence, pieces: Pieces, stops: Stops | None) -> None:
        options, sequence = submit.options, submit.sequence
        self._markers = {each: pieces.all[each].decode() for each in options.markup.marker_ids}
        shown = pieces.all if options.keep_special_tokens else pieces.visible
        self.stream = TextStream(_WithMarkers(shown, self._markers), stops)
        self._parser = Parser(options.markup, frozenset(self._markers.values()))
        self._origin = f"{sequence.sampling.seed} {zlib.crc32(sequence.prompt)}"
        """Of call ids, which so are the same after a recovery, and differ from turn to turn."""
        self._replayed: list[Delta] = []

    @property
    def done(self) -> bool:
        return self._parser.done

    def feed(self, token_id: int) -> None:
        text = self.stream.feed((token_id,))
        if marker := self._markers.get(token_id):
            self._parser.reader.marked.add(self.stream.length - len(marker))
        self._parser.feed(text)

    def end_replay(self, tell: bool) -> None:
        if tell:
            self._replayed = self._deltas()
        self._parser.events.clear()

    def write(self, chunk: TextChunk, skip_text: bool) -> None:
        """Complete a chunk that has its end, if it is the last."""
        parser = self._parser
        if chunk.HasField("ended"):
            by_itself = parser.done or chunk.ended.reason == END_REASON_STOP_TOKEN
            # Some templates end a turn with a stop string, and some clients end a call with one.
            stopped = by_itself or chunk.ended.reason == END_REASON_STOP_STRING
            parser.finish(self.stream.finish(), cut=not by_itself)
            chunk.called_tools = stopped and 0 < parser.calls == parser.whole_calls
        if self._replayed:
            chunk.replayed_deltas.extend(self._replayed)
            self._replayed = []
        if not skip_text:
            chunk.deltas.extend(self._deltas())
        parser.events.clear()
        chunk.reasoning_tokens = parser.reasoning_tokens

    def _deltas(self) -> list[Delta]:
        deltas = []
        for event in self._parser.events:
            text = "".join(event.parts)
            if event.kind != "arguments":
                deltas.append(Delta(text=text) if event.kind == "text" else Delta(reasoning=text))
                continue
            call = ToolCallDelta(index=event.call, name=event.name, arguments=text)
            if event.name:
                digest = hashlib.sha256(f"{self._origin} {event.call}".encode())
                call.id = f"call_{digest.hexdigest()[:24]}"
            deltas.append(Delta(tool_call=call))
        return deltas
