"""A call's arguments, passed on as JSON while they are read. Each reading says if it was whole."""

import json
import re
from typing import Any

from radixmesh.markup.reader import SPACE, Reader, Reading, Sink

_IN_STRING = re.compile(r'[^"\\]*')
# No JSON has < or ` outside a string, and the markers that follow arguments begin with them.
_IN_COMPOUND = re.compile(r'[^"\[\]{}<`]*')
_WORD = re.compile(r"[\w.+-]*")
_KEYWORD = re.compile(r"[^=(),\n]*")
_IN_QUOTES = re.compile(r"[^\"'\\]*")
_ESCAPES = dict(zip("\\'\"/abfnrtv", "\\'\"/\a\b\f\n\r\t\v", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CLOSERS = {"[": "]", "(": ")", "{": "}"}


def json_value(reader: Reader, sink: Sink) -> Reading[bool]:
    depth = 0
    while char := (yield from reader.peek()):
        if char == '"':
            if not (yield from _json_string(reader, sink)):
                break
        elif char in "[{" or (depth and char in "]}"):
            depth += 1 if char in "[{" else -1
            sink(reader.step())
        elif char in "]}<`":
            break
        else:
            yield from reader.span(_IN_COMPOUND if depth else _WORD, sink)
        if not depth:
            return True
    return False


def decoded(reader: Reader) -> Reading[Any]:
    """The next JSON value, or None if there is none."""
    parts: list[str] = []
    yield from json_value(reader, parts.append)
    try:
        return json.loads("".join(parts), strict=False)
    except (ValueError, RecursionError):
        return None


def _json_string(reader: Reader, sink: Sink) -> Reading[bool]:
    sink(reader.step())
    while True:
        yield from reader.span(_IN_STRING, sink)
        sink(char := reader.step())
        if char != "\\":
            return bool(char)
        yield from reader.peek()
        sink(reader.step())


def keywords(reader: Reader, sink: Sink) -> Reading[bool]:
    """Python's `a=1, b="x")`, after the opening bracket."""
    sink("{")
    separator = ""
    while True:
        yield from reader.span(SPACE)
        if (yield from reader.take(")")):
            sink("}")
            return True
        key: list[str] = []
        yield from reader.span(_KEYWORD, key.append)
        if not (yield from reader.take("=")):
            return False
        sink(f"{separator}{json.dumps(''.join(key).strip(), ensure_ascii=False)}: ")
        if not (yield from _literal(reader, sink)):
            return False
        yield from reader.span(SPACE)
        yield from reader.take(",")
        separator = ", "


def _literal(reader: Reader, sink: Sink) -> Reading[bool]:
    closers: list[str] = []
    comma = False
    """It waits for the next item, as JSON has none after the last."""
    while True:
        yield from reader.span(SPACE)
        char = yield from reader.peek()
        if closers and char == closers[-1]:
            reader.step()
            sink(closers.pop().replace(")", "]"))
            comma = False
        elif closers and char == ",":
            comma = bool(reader.step())
        elif closers and char == ":":
            sink(reader.step() + " ")
        else:
            if comma:
                sink(", ")
                comma = False
            if char in _CLOSERS:
                closers.append(_CLOSERS[reader.step()])
                sink(char.replace("(", "["))
            elif char in ("'", '"'):
                if not (yield from _quoted(reader, sink)):
                    return False
            elif not (yield from _word(reader, sink, may_be_key=closers[-1:] == ["}"])):
                return False
        if not closers:
            return True


def _word(reader: Reader, sink: Sink, may_be_key: bool) -> Reading[bool]:
    parts: list[str] = []
    yield from reader.span(_WORD, parts.append)
    yield from reader.span(SPACE)
    if not (parts and (following := (yield from reader.peek()))):
        return False
    word = _CONSTANTS.get(word := "".join(parts), word)
    sink(f'"{word}"' if may_be_key and following == ":" else _as_json(word))
    return True


def _as_json(word: str) -> str:
    """A word that is no number or constant is taken for a string that lacks its quotes."""
    if re.fullmatch(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?", word):
        return word
    try:
        return json.dumps(float(word) if "." in word else int(word, 0), allow_nan=False)
    except ValueError:
        return f'"{word}"'


def _quoted(reader: Reader, sink: Sink) -> Reading[bool]:
    def write(text: str) -> None:
        sink(json.dumps(text, ensure_ascii=False)[1:-1])

    mark = yield from reader.peek()
    quote = yield from reader.take(mark * 3)
    quote = quote or reader.step()
    sink('"')
    while True:
        yield from reader.span(_IN_QUOTES, write)
        if (yield from reader.take(quote)):
            sink('"')
            return True
        if not (char := reader.step()):
            return False
        if char == "\\":
            char = yield from _escaped(reader)
        # Half of a surrogate pair is no text, but JSON can spell it.
        sink(json.dumps(char, ensure_ascii="\ud800" <= char <= "\udfff")[1:-1])


def _escaped(reader: Reader) -> Reading[str]:
    """What the escape after a backslash stands for."""
    kind = yield from reader.peek()
    if kind in _ESCAPES:
        return _ESCAPES[reader.step()]
    if digits := _HEX_DIGITS.get(kind):
        code = yield from reader.ahead(re.compile(rf"(?<=.{{{digits + 1}}})", re.DOTALL))
        if re.fullmatch(rf".[0-9a-fA-F]{{{digits}}}", code) and int(code[1:], 16) < 0x110000:
            return chr(int(reader.step(len(code))[1:], 16))
    return "\\"
