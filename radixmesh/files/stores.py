"""Ordinary checkpoints on a web server, or in any store that fsspec knows."""

import base64
import urllib.error
import urllib.request
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from http.client import HTTPResponse, IncompleteRead
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from radixmesh.files import network
from radixmesh.files.base import Bytes, File, FileError, Range
from radixmesh.files.network import Entry, NetworkFolder

_BUCKETS = "s3", "s3a", "gs", "gcs"
_STAMPS = "ETag", "etag", "generation", "mtime"
_STEP_BYTES = 2 << 20
_UPLOAD_BYTES = 8 << 20


class HttpFolder(NetworkFolder):
    """Not fsspec's, which takes a failure for a missing file, and a whole file for a range."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._ignores_ranges = False

    def names(self) -> list[str]:
        return []

    def find(self, name: str) -> File | None:
        file = super().find(name)
        return _WholeFile(self, name, file) if file and self._ignores_ranges else file

    def _stat(self, name: str) -> Entry | None:
        """Not by HEAD, which a URL that is signed for GET does not allow."""
        try:
            with self._get(name, 0, 1) as response:
                self._ignores_ranges = response.status != 206
                headers = response.headers
        except urllib.error.HTTPError as error:
            with error:
                if error.code == 416:
                    return Entry(0, "")
                # A bucket that may not be listed forbids the files that it lacks.
                lacks = error.code == 403 and name != "config.json" and self._stat("config.json")
                if error.code == 404 or lacks:
                    return None
                raise (PermissionError if error.code in (401, 403) else OSError)(error) from None
        size = headers.get("Content-Range", headers.get("Content-Length", "")).rpartition("/")[2]
        if not size.isdigit():
            raise FileError("the server does not tell its size")
        return Entry(int(size), headers.get("ETag") or headers.get("Last-Modified", ""))

    def _read(self, name: str, entry: Entry, start: int, end: int) -> Bytes:
        with self._get(name, start, end) as response:
            if not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                raise FileError("the server sent another range than was asked for")
            return _body(response, end - start)

    def _get(self, name: str, start: int, end: int) -> HTTPResponse:
        parts = urlsplit(self.url)
        url = f"{quote(self.place, safe='%/:[]')}/{quote(name)}{parts.query and '?' + parts.query}"
        request = urllib.request.Request(url, headers={"Range": f"bytes={start}-{end - 1}"})
        if parts.username is not None:
            login = unquote(f"{parts.username}:{parts.password or ''}").encode()
            request.add_unredirected_header(
                "Authorization", f"Basic {base64.b64encode(login).decode()}"
            )
        response: HTTPResponse = urllib.request.urlopen(request, timeout=network.PATIENCE_SECONDS)
        return response


class _WholeFile(File):
    """From a server that knows no ranges, such as Python's own. It is kept in memory."""

    def __init__(self, folder: HttpFolder, name: str, file: File) -> None:
        self.place, self.size, self._folder, self._name = file.place, file.size, folder, name

    def fill(self, ranges: Sequence[Range]) -> None:
        for start, room in ranges:
            room[:] = self._data[start : start + len(room)]

    @cached_property
    def _data(self) -> memoryview:
        ask, data = partial(self._folder.ask, f"read {self.place}"), bytearray()
        response = ask(partial(self._folder._get, self._name, 0, self.size))
        while missing := self.size - len(data):
            data += ask(partial(_body, response, min(missing, _STEP_BYTES)), again=False)
        return memoryview(data)


def _body(response: HTTPResponse, size: int) -> bytes:
    with suppress(IncompleteRead):
        if len(data := response.read(size)) == size:
            return data
    raise OSError("the server broke off")


class ObjectFolder(NetworkFolder):
    """Its credentials and endpoint come from the store's own variables and files."""

    retries = False

    def __init__(self, url: str) -> None:
        import fsspec

        super().__init__(url)
        parts = urlsplit(url)
        if parts.scheme in _BUCKETS and (parts.query or "@" in parts.netloc):
            raise FileError(
                f"{self.place}: give credentials in the store's own variables, such as "
                "AWS_ACCESS_KEY_ID, and not in the URL"
            )
        try:
            fsspec.get_filesystem_class(parts.scheme)
        except ImportError as error:
            extra = "pip install 'radixmesh[s3]'" if parts.scheme.startswith("s3") else error
            raise FileError(f"{self.place} needs another package: {extra}") from None
        except ValueError:
            raise FileError(f"{self.place}: fsspec knows no {parts.scheme}://") from None
        connect = partial(fsspec.url_to_fs, url, use_listings_cache=False)
        self._store, root = self.ask(f"reach {self.place}", connect)
        self._root = root.rstrip("/")

    def names(self) -> list[str]:
        paths = self.ask(f"list {self.place}", partial(self._store.find, f"{self._root}/", 2))
        return sorted(path.removeprefix(f"{self._root}/") for path in paths)

    def _stat(self, name: str) -> Entry | None:
        try:
            info = self._store.info(f"{self._root}/{name}")
        except FileNotFoundError:
            return None
        stamp = next((info[key] for key in _STAMPS if key in info), "")
        return Entry(info["size"], str(stamp)) if info["type"] == "file" else None

    def _read(self, name: str, entry: Entry, start: int, end: int) -> Bytes:
        return self._store.cat_file(f"{self._root}/{name}", start=start, end=end)  # type: ignore[no-any-return]

    def write(self, name: str, chunks: Iterable[Bytes]) -> None:
        path = f"{self._root}/{name}"
        ask = partial(self.ask, f"write {self.place}/{name}")
        if self._store.root_marker:  # A file system, which has real folders.
            ask(partial(self._store.makedirs, path.rpartition("/")[0], exist_ok=True))
        options = {"autocommit": False, "block_size": _UPLOAD_BYTES}
        file: Any = ask(partial(self._store.open, path, "wb", **options))
        try:
            for chunk in chunks:
                for at in range(0, len(chunk), _UPLOAD_BYTES):
                    ask(partial(file.write, chunk[at : at + _UPLOAD_BYTES]))
            ask(file.close)
            ask(file.commit)
        except BaseException:
            with suppress(FileError):
                ask(file.discard)
            raise

    def remove(self, name: str) -> None:
        path = f"{self._root}/{name}"
        self.ask(f"remove {self.place}/{name}", partial(self._store.rm_file, path))
