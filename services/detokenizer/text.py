"""Text as a pure function of tokens: how they were grouped on the way changes nothing."""

from codecs import utf_8_decode
from collections.abc import Sequence
from typing import Protocol

from radixmesh.patterns import Match, Matcher, compile_patterns


class Stops:
    """Holds back text that may yet become a stop string or match a pattern."""

    def __init__(
        self,
        strings: Sequence[str],
        patterns: Sequence[str] = (),
        include_stop: bool = False,
        min_tokens: int = 0,
    ) -> None:
        self._strings = strings
        self._matcher = Matcher(compile_patterns(tuple(patterns))) if patterns else None
        self._include_stop = include_stop
        self._early_tokens = min_tokens - 1
        """How many more tokens may complete a match in vain."""
        self._least_end = 0
        self._released = 0
        self.held = ""
        self.matched: str | None = None
        """The string or pattern that ended the text. Screen nothing after it."""

    def screen(self, new: str) -> str:
        """What may be released, given one token's text."""
        text = self.held + new
        if self._early_tokens > 0:
            self._early_tokens -= 1
            self._least_end = self._released + len(text) + 1
        if found := self._search(text, new):
            start, end, self.matched = found
            self.held = ""
            return text[: end if self._include_stop else start]
        start = self._matcher.open_since - self._released if self._matcher else len(text)
        for stop in self._strings:
            at = text.find(stop[0], max(len(text) - len(stop) + 1, 0), start)
            while at >= 0 and not stop.startswith(text[at:]):
                at = text.find(stop[0], at + 1, start)
            if at >= 0:
                start = at
        self.held = text[start:]
        self._released += start
        return text[:start]

    def _search(self, text: str, new: str) -> Match | None:
        """The leftmost match that `new` completes, as a span of `text`."""
        found = []
        if self._matcher and (match := self._matcher.feed(new, self._least_end)):
            start, end = match.start - self._released, match.end - self._released
            found.append(Match(start, end, match.pattern))
        if self._released + len(text) >= self._least_end:
            for stop in self._strings:
                if (at := text.find(stop, max(len(self.held) - len(stop) + 1, 0))) >= 0:
                    found.append(Match(at, at + len(stop), stop))
        return min(found, default=None)


class PieceTable(Protocol):
    def __getitem__(self, token_id: int, /) -> bytes: ...


class TextStream:
    """Holds back an incomplete character."""

    __slots__ = ("_bytes", "_pieces", "_stops", "length")

    def __init__(self, pieces: PieceTable, stops: Stops | None = None) -> None:
        self._pieces = pieces
        self._stops = stops
        self._bytes = b""
        self.length = 0
        """Characters decoded so far, released or not."""

    @property
    def matched(self) -> str | None:
        return self._stops.matched if self._stops else None

    def feed(self, token_ids: Sequence[int]) -> str:
        """The text that these tokens release. With stops, feed one token at a time."""
        data = self._bytes + b"".join(map(self._pieces.__getitem__, token_ids))
        text, used = utf_8_decode(data, "replace", False)
        self._bytes = data[used:]
        self.length += len(text)
        return self._stops.screen(text) if self._stops else text

    def finish(self) -> str:
        """What was held back, now that nothing follows."""
        if self.matched is not None:
            return ""
        return (self._stops.held if self._stops else "") + self._bytes.decode(errors="replace")
