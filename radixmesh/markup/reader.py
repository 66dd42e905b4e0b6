"""Reading a text that is still being written.

A reading is a generator that yields when it needs more text. It looks at each character a bounded
number of times, and keeps only a bounded tail unread.
"""

import re
from collections.abc import Callable, Collection, Generator
from functools import cache
from typing import TypeVar

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")
LOOKAHEAD = 320
"""In characters: a call's header, with the longest name."""


def drop(text: str) -> None:
    pass


class Reader:
    def __init__(self, token_markers: Collection[str] = ()) -> None:
        """Each of `token_markers` counts only at the positions in `marked`."""
        self.marked: set[int] = set()
        self.ended = False
        self._token_markers = token_markers
        self._text = ""
        self._at = 0
        self._offset = 0
        self._record: list[str] | None = None

    def add(self, text: str) -> None:
        self._offset += self._at
        self._text, self._at = self._text[self._at :] + text, 0

    def record(self, record: list[str] | None) -> None:
        """Append all that is read from now on to this list."""
        self._record = record

    def step(self, count: int = 1) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        if self._record is not None:
            self._record.append(text)
        return text

    def peek(self) -> Reading[str]:
        """The next character, or none at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, *literals: str) -> Reading[str]:
        """Read whichever comes next, if one does."""
        while True:
            for literal in literals:
                if self._text.startswith(literal, self._at) and self._counts(literal, self._at):
                    return self.step(len(literal))
            rest = self._text[self._at : self._at + LOOKAHEAD]
            if self.ended or not any(each != rest and each.startswith(rest) for each in literals):
                return ""
            yield

    def span(self, run: re.Pattern[str], sink: Sink = drop) -> Reading[None]:
        """`run` is any number of the characters of one class."""
        while True:
            match = run.match(self._text, self._at)
            if match and match.end() > self._at:
                sink(self.step(match.end() - self._at))
            if self._at < len(self._text) or self.ended:
                return
            yield

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Read up to a marker, and that. Returns it, or nothing at the end."""
        finder = _finder(markers)
        while True:
            match = finder.search(self._text, self._at)
            while match and match[1] and not self._counts(match[1], match.start()):
                match = finder.search(self._text, match.start() + 1)
            end = match.start() if match and (match[1] or not self.ended) else len(self._text)
            if end > self._at:
                sink(self.step(end - self._at))
            if match and match[1]:
                return self.step(len(match[1]))
            if self.ended:
                return ""
            yield

    def ahead(self, stop: re.Pattern[str]) -> Reading[str]:
        """The text before `stop` or the end, left unread. It is at most LOOKAHEAD long."""
        while True:
            rest = self._text[self._at : self._at + LOOKAHEAD]
            if match := stop.search(rest):
                return rest[: match.start()]
            if self.ended or len(rest) == LOOKAHEAD:
                return rest
            yield

    def _counts(self, marker: str, at: int) -> bool:
        return marker not in self._token_markers or self._offset + at in self.marked


@cache
def _finder(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Group 1 is a marker. Without it, the text ends with the beginning of one."""
    beginnings = {marker[:size] for marker in markers for size in range(1, len(marker))}
    whole, partial = ("|".join(map(re.escape, each)) or "(?!)" for each in (markers, beginnings))
    return re.compile(rf"({whole})|(?:{partial})\Z")
