"""The streaming parser: an answer's text goes in, and its reasoning, text and calls come out.

What is no call to a declared tool stays text. A call that has been announced is never taken back.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from radixmesh.markup import formats, values
from radixmesh.markup.formats import CALL_FORMATS, HARMONY, REASONING_FORMATS, THINK, CallFormat
from radixmesh.markup.reader import SPACE, Reader, Reading, Sink, drop
from radixmesh.mesh.v1.common_pb2 import Markup

_BRACE = re.compile(r"\{")
_NEWLINES = re.compile(r"\n*")
_SPACE_OR_COMMA = re.compile(r"[\s,]*")
_BRACES = re.compile(r"\{*")
_AFTER_NAME = re.compile(r"[^\w.:/-]")
_ARGUMENT_KEYS = "arguments", "parameters"
_MESSAGE = re.compile(re.escape(formats.HARMONY_MESSAGE))
_RECIPIENT = re.compile(rf"to=functions\.({formats.NAME})")
_HEADER_STARTS = formats.HARMONY_START, formats.HARMONY_CHANNEL
_MESSAGE_ENDS = formats.HARMONY_END, *_HEADER_STARTS

Kind = Literal["text", "reasoning", "arguments"]


@dataclass(slots=True)
class Event:
    kind: Kind
    parts: list[str] = field(default_factory=list)
    call: int = 0
    name: str = ""
    """Set on a call's first event."""


class Parser:
    def __init__(self, markup: Markup, token_markers: Collection[str] = ()) -> None:
        self.reader = Reader(token_markers)
        self.events: list[Event] = []
        """Whoever takes them empties the list."""
        self.calls = 0
        self.whole_calls = 0
        self.done = False
        """The one call that may be made is whole, and nothing more is read."""
        self.reasoning_tokens = 0
        self._markup = Markup.FromString(markup.SerializeToString())  # a part keeps its frame alive
        self._names = frozenset(markup.tool_names)
        self._format = CALL_FORMATS.get(markup.call_format)
        self._reasoning_ends: tuple[str, ...] = (THINK.end,)
        if self._format and self._format.ends_reasoning and self._format.opener in token_markers:
            self._reasoning_ends += (self._format.opener,)
        self._tokens = 0
        self._thinking = False
        self._cut = False
        self._space: list[str] = []
        """Whitespace that is text only if text follows."""
        self._reading = self._answer()
        next(self._reading)

    def feed(self, text: str) -> None:
        """Take what one token has released."""
        self._tokens += 1
        was_thinking = self._thinking
        self.reader.add(text)
        next(self._reading, None)
        if was_thinking or self._thinking:
            self.reasoning_tokens = self._tokens

    def finish(self, text: str, cut: bool) -> None:
        """`text` is what was held back. An answer is `cut` if the model had more to say."""
        self.reader.add(text)
        self.reader.ended, self._cut = True, cut
        next(self._reading, None)
        if not self.calls and not (cut and self._markup.call_required):
            self._emit("text", "".join(self._space))

    # The answer

    def _answer(self) -> Reading[None]:
        reasoning = REASONING_FORMATS.get(self._markup.reasoning_format)
        if reasoning is HARMONY:
            yield from self._messages()
        else:
            if reasoning:
                yield from self._think_block()
            if self._format:
                yield from self._text_and_calls(self._format)
        if not self.done:
            yield from self.reader.until((), self._text)

    def _think_block(self) -> Reading[None]:
        reader, inline = self.reader, self._markup.reasoning_inline
        self._thinking = self._markup.reasoning_open
        yield from reader.span(SPACE, self._space.append)
        if start := (yield from reader.take(THINK.start)):
            self._thinking = True
            if inline:
                self._text(start)
            else:
                self._space.clear()
                yield from reader.span(_NEWLINES)
        if not self._thinking:
            return
        end = yield from reader.until(self._reasoning_ends, self._reasoning)
        if self._format and end == self._format.opener:
            self._thinking = False
            self._space.clear()
            return (yield from self._calls(self._format, end))
        if inline:
            self._text(end)
        else:
            space = "".join(self._space)
            self._emit("reasoning", space.rstrip("\n") if end else space)
            self._space.clear()
        self._thinking = False
        if not inline:
            for _ in range(2):
                yield from reader.take("\n")

    def _messages(self) -> Reading[None]:
        """gpt-oss: messages, each with a header that names its channel and its recipient."""
        reader = self.reader
        if self._markup.reasoning_open:
            marker = yield from self._body(is_reasoning=True)
        else:
            marker = yield from reader.take(*_HEADER_STARTS, " to=")
            marker = marker or (yield from self._body(is_reasoning=False))
        while marker and not self.done:
            header = yield from reader.ahead(_MESSAGE)
            reader.step(len(header))
            if not (yield from reader.take(formats.HARMONY_MESSAGE)):
                if not (self._cut and reader.ended):
                    self._emit("text", header)
                marker = yield from self._body(is_reasoning=False)
                continue
            header = marker + header
            if (recipient := _RECIPIENT.search(header)) and recipient[1] in self._names:
                self._begin(recipient[1])
                yield from reader.span(SPACE)
                yield from self._arguments(values.json_value(reader, self._argument))
                marker = yield from reader.until(_MESSAGE_ENDS, drop)
            else:
                marker = yield from self._body(f"{formats.HARMONY_CHANNEL}analysis" in header)

    def _body(self, is_reasoning: bool) -> Reading[str]:
        self._thinking = is_reasoning
        kind: Kind = "reasoning" if is_reasoning and not self._markup.reasoning_inline else "text"
        sink = (
            drop if self._markup.call_required and not is_reasoning else partial(self._emit, kind)
        )
        marker = yield from self.reader.until(_MESSAGE_ENDS, sink)
        self._thinking = False
        return marker

    # Calls

    def _text_and_calls(self, form: CallFormat) -> Reading[None]:
        reader, openers = self.reader, (form.opener, *form.openers)
        if form.bare:
            yield from reader.span(SPACE, self._space.append)
            if (yield from reader.peek()) == form.bare:
                yield from self._calls(form, "")
        # Where only a call can come, this is the beginning of an opener.
        sink = drop if self._markup.call_required else self._text
        while not self.done and (opener := (yield from reader.until(openers, sink))):
            yield from self._calls(form, opener)

    def _calls(self, form: CallFormat, opener: str) -> Reading[None]:
        """Read calls for as long as they follow each other."""
        reader, read, is_first = self.reader, [opener], True
        while True:
            before = self.calls
            reader.record(read)
            yield from reader.span(SPACE)
            yield from self._python_call(is_first) if form.pythonic else self._json_call(form)
            reader.record(None)
            if self.calls == before:
                break
            read, is_first = [], False
            while not self.done:
                yield from reader.span(SPACE, self._space.append)
                if not (yield from reader.take(*form.fillers)):
                    break
                self._space.clear()
            if self.done or not (form.pythonic or (yield from reader.peek()) == "{"):
                return
        if reader.ended and self._cut and (opener or self.calls or self._markup.call_required):
            yield from reader.until((), drop)
        else:
            self._text("".join(read))

    def _json_call(self, form: CallFormat) -> Reading[None]:
        reader = self.reader
        lead = yield from reader.ahead(_BRACE)
        match = re.fullmatch(f"{form.lead}|", lead.rstrip(), re.ASCII)
        name = match.groupdict().get("name") if match else None
        if not match or (name and name not in self._names):
            return
        reader.step(len(lead))
        if (yield from reader.peek()) != "{":
            return
        if name:
            self._begin(name)
            yield from self._arguments(values.json_value(reader, self._argument))
        else:
            yield from self._call_object()

    def _call_object(self) -> Reading[None]:
        """The name and the arguments may come in either order, and with an id or a type."""
        reader, name, begun = self.reader, "", False
        early: list[str] = []
        yield from reader.span(_BRACES)  # Qwen2.5's first template taught it to double them
        while not self.done:
            yield from reader.span(_SPACE_OR_COMMA)
            if (yield from reader.peek()) != '"':
                if (yield from reader.take("}")) and name and not begun:
                    self._whole_call(name, "{}")
                return
            key = yield from values.decoded(reader)
            yield from reader.span(SPACE)
            if not (yield from reader.take(":")):
                return
            yield from reader.span(SPACE)
            if begun or key in ("id", "type"):
                yield from values.json_value(reader, drop)
            elif key == "name":
                name = yield from values.decoded(reader)
                if not (isinstance(name, str) and name in self._names):
                    return
                if begun := bool(early):
                    self._whole_call(name, "".join(early))
            elif key not in _ARGUMENT_KEYS:
                return
            elif begun := bool(name):
                self._begin(name)
                yield from self._arguments(_object(reader, self._argument))
            elif early or not (yield from _object(reader, early.append)):
                return

    def _python_call(self, is_first: bool) -> Reading[None]:
        reader = self.reader
        if not (yield from reader.take("[")) and is_first:
            return
        yield from reader.span(SPACE)
        name = yield from reader.ahead(_AFTER_NAME)
        if name in self._names:
            reader.step(len(name))
            if (yield from reader.take("(")):
                self._begin(name)
                yield from self._arguments(values.keywords(reader, self._argument))

    def _begin(self, name: str) -> None:
        self.reader.record(None)
        self.events.append(Event("arguments", [], self.calls, name))
        self.calls += 1

    def _arguments(self, reading: Reading[bool]) -> Reading[None]:
        self._end((yield from reading))

    def _whole_call(self, name: str, arguments: str) -> None:
        self._begin(name)
        self._argument(arguments)
        self._end(is_whole=True)

    def _end(self, is_whole: bool) -> None:
        self.whole_calls += is_whole
        self.done = self._markup.single_call

    # Events

    def _argument(self, text: str) -> None:
        self._emit("arguments", text)

    def _text(self, text: str) -> None:
        if self._format or self._space:
            self._spaced("text", text)
        else:
            self._emit("text", text)

    def _reasoning(self, text: str) -> None:
        self._spaced("text" if self._markup.reasoning_inline else "reasoning", text)

    def _spaced(self, kind: Kind, text: str) -> None:
        if solid := text.rstrip():
            self._emit(kind, "".join(self._space) + solid)
            self._space.clear()
        if len(solid) < len(text):
            self._space.append(text[len(solid) :])

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            if not (self.events and self.events[-1].kind == kind):
                self.events.append(Event(kind, [], self.calls - 1 if kind == "arguments" else 0))
            self.events[-1].parts.append(text)


def _object(reader: Reader, sink: Sink) -> Reading[bool]:
    """Some models write their arguments as a string of JSON, and some write null for none."""
    if (yield from reader.peek()) == "{":
        return (yield from values.json_value(reader, sink))
    value = yield from values.decoded(reader)
    if reader.ended:
        return False
    text = value if isinstance(value, str) else json.dumps(value)
    sink("{}" if value in (None, "") else text.encode(errors="replace").decode())
    return True
