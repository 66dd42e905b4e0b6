"""What all folders on servers share: many requests at once, a time limit, and safe errors."""

import queue
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from radixmesh import remote
from radixmesh.files.base import Bytes, File, FileError, Folder, Range

PATIENCE_SECONDS = 30.0
"""A source is given up when it has finished no request for so long."""

_THREADS = 16
_REQUEST_BYTES = 2 << 20
_PAUSES = 0.1, 0.5
"""Before a request that failed is tried again."""

T = TypeVar("T")


class Entry(NamedTuple):
    size: int
    stamp: str
    """Changes when the file does."""


class NetworkFolder(Folder):
    retries = True
    """Unless the store's library tries again by itself."""

    def __init__(self, url: str) -> None:
        self.url, self.place = url, remote.shown(url)
        self._opened: dict[str, Entry] = {}

    @abstractmethod
    def _stat(self, name: str) -> Entry | None: ...

    @abstractmethod
    def _read(self, name: str, entry: Entry, start: int, end: int) -> Bytes: ...

    def find(self, name: str) -> File | None:
        if not (entry := self.ask(f"read {self.place}/{name}", partial(self._stat, name))):
            return None
        return _NetworkFile(self, name, self._opened.setdefault(name, entry))

    def confirm(self) -> None:
        for name, entry in self._opened.items():
            if self.ask(f"read {self.place}/{name}", partial(self._stat, name)) != entry:
                raise FileError(f"{self.place}/{name} was changed while it was read")

    def ask(self, what: str, request: Callable[[], T], again: bool = True) -> T:
        answers: list[T] = []
        self.run(what, [lambda: answers.append(request())], again)
        return answers[0]

    def run(self, what: str, requests: Sequence[Callable[[], None]], again: bool = True) -> None:
        """In threads that nobody waits for, since no library's own limits cover every stall."""
        waiting = list(reversed(requests))
        outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

        def work() -> None:
            while True:
                try:
                    request = waiting.pop()
                except IndexError:
                    return
                outcomes.put(_attempt(request, _PAUSES if again and self.retries else ()))

        for _ in requests[:_THREADS]:
            threading.Thread(target=work, name="files", daemon=True).start()
        try:
            for _ in requests:
                if error := outcomes.get(timeout=PATIENCE_SECONDS):
                    if isinstance(error, TimeoutError):  # A socket has the same limit as we do.
                        raise error
                    cause = str(error).strip().partition("\n")[0] or type(error).__name__
                    raise FileError(f"cannot {what}: {remote.scrub(cause, self.url)}")
        except (queue.Empty, TimeoutError):
            raise FileError(f"cannot {what}: no answer for {PATIENCE_SECONDS:g} s") from None
        finally:
            waiting.clear()


def _attempt(request: Callable[[], None], pauses: Sequence[float]) -> Exception | None:
    try:
        request()
    except Exception as error:  # The stores' libraries share no base.
        if not pauses or isinstance(error, FileError | PermissionError | TimeoutError):
            return error
        time.sleep(pauses[0])
        return _attempt(request, pauses[1:])
    return None


class _NetworkFile(File):
    def __init__(self, folder: NetworkFolder, name: str, entry: Entry) -> None:
        self.place, self.size = f"{folder.place}/{name}", entry.size
        self._folder, self._read = folder, partial(folder._read, name, entry)

    def fill(self, ranges: Sequence[Range]) -> None:
        requests = [
            partial(self._fetch, start + at, room[at : at + _REQUEST_BYTES])
            for start, room in ranges
            for at in range(0, len(room), _REQUEST_BYTES)
        ]
        self._folder.run(f"read {self.place}", requests)

    def _fetch(self, start: int, room: memoryview) -> None:
        if len(data := self._read(start, start + len(room))) != len(room):
            raise OSError(f"the source broke off after {len(data)} of {len(room)} bytes")
        room[:] = data
