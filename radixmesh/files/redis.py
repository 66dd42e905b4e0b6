"""A model's files in Redis. docs/weights.md has the layout, which every release must read."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

from redis import Redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from radixmesh import remote
from radixmesh.files import network
from radixmesh.files.base import Bytes, FileError, in_blocks
from radixmesh.files.network import Entry, NetworkFolder

_VERSION = b"1"
_BLOCK = (1 << 20) - 64
"""With Redis's own header, it fills one of the allocator's sizes."""


class RedisFolder(NetworkFolder):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        parts = urlsplit(url)
        if not (name := unquote(parts.path).strip("/")):
            raise FileError(f"{self.place} names no model: write {self.place}/NAME")
        self._key = f"radixmesh:weights:{name}"
        try:
            self._redis: Any = Redis.from_url(
                parts._replace(path="").geturl(),
                socket_timeout=network.PATIENCE_SECONDS,
                socket_connect_timeout=network.PATIENCE_SECONDS,
                retry=Retry(NoBackoff(), 0),
            )
        except ValueError as error:
            raise FileError(f"{self.place}: {remote.scrub(str(error), url)}") from None

    def names(self) -> list[str]:
        fields = self.ask(f"list {self.place}", partial(self._redis.hkeys, self._key))
        return sorted(field[1:].decode() for field in fields if field.startswith(b"/"))

    def _stat(self, name: str) -> Entry | None:
        version, entry = self._redis.hmget(self._key, ["version", f"/{name}"])
        if version not in (None, _VERSION):
            raise FileError("a later release of Radixmesh stored it")
        return Entry(int(entry.split()[0]), entry.split()[1].decode()) if entry else None

    def _read(self, name: str, entry: Entry, start: int, end: int) -> Bytes:
        batch = self._redis.pipeline(transaction=False)
        for first in range(start - start % _BLOCK, end, _BLOCK):
            key = self._block(entry.stamp, first // _BLOCK)
            batch.getrange(key, max(start - first, 0), end - 1 - first)
        if len(data := b"".join(batch.execute())) != end - start:
            raise FileError("a part of it is gone: Redis has evicted it, or it was deleted")
        return data

    def write(self, name: str, chunks: Iterable[Bytes]) -> None:
        ask, stamp, size = partial(self.ask, f"write {self.place}/{name}"), os.urandom(8).hex(), 0
        try:
            for index, block in enumerate(in_blocks(chunks, _BLOCK)):
                size += len(block)
                ask(partial(self._redis.set, self._block(stamp, index), block))
            fields = {"version": _VERSION, f"/{name}": f"{size} {stamp}"}
            ask(partial(self._redis.hset, self._key, mapping=fields))
        except BaseException:
            with suppress(FileError):
                ask(partial(self._drop, Entry(size, stamp)), again=False)
            raise

    def remove(self, name: str) -> None:
        def remove() -> None:
            if entry := self._stat(name):
                self._redis.hdel(self._key, f"/{name}")
                self._drop(entry)

        self.ask(f"remove {self.place}/{name}", remove)

    def _drop(self, entry: Entry) -> None:
        blocks = range(entry.size // _BLOCK + 1)
        self._redis.unlink(*(self._block(entry.stamp, index) for index in blocks))

    def _block(self, stamp: str, index: int) -> str:
        return f"{self._key}:{stamp}:{index}"
