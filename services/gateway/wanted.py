"""A record in the store that says what every gateway and replica should do."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from google.protobuf.message import DecodeError, Message

from radixmesh.services.gateway.errors import ApiError, Reason
from radixmesh.store import ABSENT, ConflictError, Store, StoreError

Record = TypeVar("Record", bound=Message)


class Wanted(Generic[Record]):
    """If the store has come back empty, what we remember still holds."""

    def __init__(self, store: Store, key: str, kind: type[Record]) -> None:
        self.value = kind()
        """As it was when the store last answered."""
        self.has_answered = False
        self._store, self._key, self._kind = store, key, kind
        self._turn = asyncio.Lock()

    async def read(self) -> Record:
        async with self._turn:
            with suppress(StoreError, ConflictError):
                if await self._load() == ABSENT and self.value.ByteSize():
                    await self._store.put(self._key, self.value.SerializeToString(), expect=ABSENT)
        return self.value

    async def change(self, edit: Callable[[Record], object]) -> Record:
        """`edit` changes a copy, or raises. It runs again if another gateway wrote first."""
        async with self._turn:
            while True:
                try:
                    version = await self._load()
                    edit(changed := self._kind.FromString(self.value.SerializeToString()))
                    await self._store.put(self._key, changed.SerializeToString(), expect=version)
                except ConflictError:
                    continue
                except StoreError as error:
                    raise ApiError(Reason.STORE_UNAVAILABLE, str(error)) from None
                self.value = changed
                return changed

    async def _load(self) -> int:
        value, version = await self._store.get(self._key) or (None, ABSENT)
        self.has_answered = True
        if value is not None:
            with suppress(DecodeError):
                self.value = self._kind.FromString(value)
        return version
