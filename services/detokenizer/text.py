"""Text as a pure function of tokens: how they were grouped on the way changes nothing."""

from codecs import utf_8_decode
from collections.abc import Sequence


class TextStream:
    """Holds back an incomplete character, and text that may yet become a stop string."""

    __slots__ = ("_bytes", "_held", "_include_stop", "_pieces", "_stops", "length", "matched")

    def __init__(
        self, pieces: Sequence[bytes], stops: Sequence[str] = (), include_stop: bool = False
    ) -> None:
        self._pieces = pieces
        self._stops = stops
        self._include_stop = include_stop
        self._bytes = b""
        self._held = ""
        self.length = 0
        """Characters decoded so far, released or not."""
        self.matched: str | None = None
        """The stop string that ended the text. Feed nothing after it."""

    def feed(self, token_ids: Sequence[int]) -> str:
        """The text that these tokens release. With stop strings, feed one token at a time."""
        data = self._bytes + b"".join(map(self._pieces.__getitem__, token_ids))
        text, used = utf_8_decode(data, "replace", False)
        self._bytes = data[used:]
        self.length += len(text)
        return self._screen(self._held + text) if self._stops else text

    def finish(self) -> str:
        """What was held back, now that nothing follows."""
        if self.matched is not None:
            return ""
        return self._held + self._bytes.decode(errors="replace")

    def _screen(self, text: str) -> str:
        if found := [(text.index(stop), len(stop)) for stop in self._stops if stop in text]:
            start, length = min(found)
            self.matched = text[start : start + length]
            return text[: start + length if self._include_stop else start]
        start = len(text)
        for stop in self._stops:
            at = text.find(stop[0], 0, start)
            while at >= 0 and not stop.startswith(text[at:]):
                at = text.find(stop[0], at + 1, start)
            if at >= 0:
                start = at
        self._held = text[start:]
        return text[:start]
