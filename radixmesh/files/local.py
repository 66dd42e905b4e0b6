"""Files on this machine."""

import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from radixmesh.files.base import Bytes, File, FileError, Folder, Range


@contextmanager
def _trying(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot {verb} {path}: {error.strerror}") from error


class LocalFile(File):
    """It stays open, so that one which is renamed into its place is not read."""

    def __init__(self, path: Path) -> None:
        self.path, self.place = path, str(path)
        with _trying("read", path):
            self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.status = os.fstat(self._descriptor)
        self.size = self.status.st_size

    def fill(self, ranges: Sequence[Range]) -> None:
        with _trying("read", self.path):
            for start, room in ranges:
                while room:
                    if not (count := os.preadv(self._descriptor, [room[: 1 << 30]], start)):
                        raise FileError(f"{self.place} was truncated while it was read")
                    start, room = start + count, room[count:]


class LocalFolder(Folder):
    def __init__(self, path: Path) -> None:
        self.path, self.place = path, str(path)
        self._opened: dict[Path, os.stat_result] = {}

    def names(self) -> list[str]:
        paths = [*self.path.glob("*"), *self.path.glob("*/*")]
        return sorted(str(one.relative_to(self.path)) for one in paths if os.path.isfile(one))

    def find(self, name: str) -> File | None:
        if not os.path.isfile(path := self.path / name):
            return None
        self._opened.setdefault(path, (file := LocalFile(path)).status)
        return file

    def confirm(self) -> None:
        """One that was removed, or renamed over, is still read as it was."""
        for path, then in self._opened.items():
            with suppress(OSError):
                if os.path.samestat(now := path.stat(), then) and now.st_mtime != then.st_mtime:
                    raise FileError(f"{path} was changed while it was read")

    def write(self, name: str, chunks: Iterable[Bytes]) -> None:
        path = self.path / name
        partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
        try:
            with _trying("write", path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with partial.open("wb") as file:
                    file.writelines(chunks)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)
