"""What every kind of folder and file provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from radixmesh.errors import StartupError

Range = tuple[int, memoryview]
"""A place in a file, and the room for the bytes from there on."""

Bytes = bytes | bytearray | memoryview


class FileError(StartupError):
    """A file cannot be read or written, or is damaged."""


class File(ABC):
    place: str
    """For messages."""
    size: int

    @abstractmethod
    def fill(self, ranges: Sequence[Range]) -> None:
        """All lie within the file."""

    def read(self, start: int, size: int) -> bytearray:
        """Less if the file ends first."""
        data = bytearray(max(min(size, self.size - start), 0))
        self.fill([(start, memoryview(data))])
        return data

    def chunks(self, size: int = 32 << 20) -> Iterable[bytearray]:
        return (self.read(start, size) for start in range(0, self.size, size))


class Folder(ABC):
    place: str
    """For messages. It holds no credentials."""

    @abstractmethod
    def names(self) -> list[str]:
        """Of its files and those one level down, if it can list them."""

    @abstractmethod
    def find(self, name: str) -> File | None: ...

    def open(self, name: str) -> File:
        if not (file := self.find(name)):
            raise FileError(f"{self.place}/{name} is missing")
        return file

    def confirm(self) -> None:  # noqa: B027
        """Fail if a file has been replaced since it was opened, so that two versions never mix."""

    def write(self, name: str, chunks: Iterable[Bytes]) -> None:
        """The file appears whole, or not at all."""
        raise FileError(f"{self.place} cannot be written to: upload a folder by your own means")

    def remove(self, name: str) -> None:
        raise NotImplementedError


def in_blocks(chunks: Iterable[Bytes], size: int) -> Iterator[bytes]:
    """The same bytes in blocks of one size. The last may be shorter."""
    held = b""
    for each in chunks:
        chunk = memoryview(each)
        while len(held) + len(chunk) >= size:
            cut = size - len(held)
            yield held + chunk[:cut]
            held, chunk = b"", chunk[cut:]
        held += chunk
    if held:
        yield held
