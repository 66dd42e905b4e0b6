"""The store in Redis. A key is a hash of its value and version, and all leases share one hash."""

import asyncio
import logging
from contextlib import suppress
from itertools import chain
from math import ceil
from typing import Any

from redis import ReadOnlyError, RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from radixmesh.errors import StartupError
from radixmesh.store.base import (
    CALL_SECONDS,
    LAYOUT,
    Charge,
    ConflictError,
    Entry,
    QuotaError,
    Store,
    StoreError,
    new_version,
)

log = logging.getLogger(__name__)

_KEY = f"radixmesh:v{LAYOUT}:key:"
_LEASES = f"radixmesh:v{LAYOUT}:leases"
_OWNER = f"radixmesh:v{LAYOUT}:owner:"
_CONNECTIONS = 16

_NOW = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
"""
# An owner has a sorted set of its keys' ends, and a hash of their sizes, whose sum is under "".
# Nothing tells of an expiry, so each write takes some of the keys that have ended off the sum.
# A write that is sent again, because its answer was lost, finds its own version.
# HSET is the first write, as Redis holds only a script's first one to its maxmemory.
_PUT = (
    _NOW
    + """
local key, ends, sizes = unpack(KEYS)
local value, version, expected, milliseconds, size, most = unpack(ARGV)
local current = redis.call('HGET', key, 'version') or '0'
if expected ~= '' and current ~= expected and current ~= version then return 'conflict' end
local function size_of(name) return tonumber(redis.call('HGET', sizes, name) or 0) end
local ended, total, growth = {}, 0, 0
if ends then
    ended, total = redis.call('ZRANGEBYSCORE', ends, 0, now, 'LIMIT', 0, 8192), size_of('')
    growth = size - size_of(key)
    for _, name in ipairs(ended) do
        total = total - size_of(name)
        if name == key then growth = tonumber(size) end
    end
end
local fits = growth <= 0 or total + growth <= tonumber(most)
if fits then
    redis.call('HSET', key, 'value', value, 'version', version)
    redis.call('PERSIST', key)
    if milliseconds ~= '' then redis.call('PEXPIRE', key, milliseconds) end
end
for _, name in ipairs(ended) do
    redis.call('ZREM', ends, name)
    redis.call('HDEL', sizes, name)
end
if ends and fits then
    redis.call('ZADD', ends, milliseconds == '' and 'inf' or now + milliseconds, key)
    redis.call('HSET', sizes, key, size, '', total + growth)
elseif ended[1] then
    redis.call('HSET', sizes, '', total)
end
return fits and 'stored' or 'full'
"""
)
_TOUCH = (
    _NOW
    + """
local found = redis.call('PEXPIRE', KEYS[1], ARGV[1])
if KEYS[2] and found == 1 then redis.call('ZADD', KEYS[2], 'XX', now + ARGV[1], KEYS[1]) end
return found
"""
)
# Fields expire by themselves only from Redis 7.4 on, so a value begins with its end, in 16 digits.
# HDEL is the first write, so that a Redis which sessions have filled still takes leases.
_LEASE = (
    _NOW
    + """
local all, live = redis.call('HGETALL', KEYS[1]), {}
for i = 1, #all, 2 do
    if tonumber(all[i + 1]:sub(1, 16)) > now then
        table.insert(live, {all[i], all[i + 1]:sub(17)})
    else
        redis.call('HDEL', KEYS[1], all[i])
    end
end
for i = 2, #ARGV, 2 do
    redis.call('HDEL', KEYS[1], ARGV[i])
    redis.call('HSET', KEYS[1], ARGV[i], string.format('%016.0f', now + ARGV[1]) .. ARGV[i + 1])
end
return live
"""
)


class RedisStore(Store):
    def __init__(self, url: str) -> None:
        try:
            # One retry replaces a pooled connection that a restart of Redis has closed, or that
            # still leads to the old primary after a failover.
            pool = BlockingConnectionPool.from_url(
                url,
                max_connections=_CONNECTIONS,
                retry=Retry(NoBackoff(), 1),
                retry_on_error=[ReadOnlyError],
            )
            pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, RedisError) as error:
            raise StartupError(f"--redis-url cannot be used: {error}") from error
        self._client, self._has_written = Redis.from_pool(pool), False

    async def get(self, key: str) -> Entry | None:
        value, version = await self._call("HMGET", _KEY + key, "value", "version")
        return None if version is None else Entry(value, int(version))

    async def put(
        self,
        key: str,
        value: bytes,
        *,
        seconds: float | None = None,
        expect: int | None = None,
        charge: Charge | None = None,
    ) -> int:
        version = new_version()
        terms = "" if expect is None else expect, "" if seconds is None else ceil(1000 * seconds)
        owner, *sizes = charge or [""]
        outcome = await self._call("EVAL", _PUT, *_keys(key, owner), value, version, *terms, *sizes)
        if outcome != b"stored":
            raise ConflictError(key) if outcome == b"conflict" else QuotaError(owner)
        if not self._has_written:
            self._has_written = True
            await self._warn_if_evicting()
        return version

    async def touch(self, key: str, seconds: float, owner: str = "") -> bool:
        return bool(await self._call("EVAL", _TOUCH, *_keys(key, owner), ceil(1000 * seconds)))

    async def delete(self, key: str, owner: str = "") -> bool:
        return await self.touch(key, 0, owner)

    async def lease(self, values: dict[str, bytes], seconds: float) -> dict[str, bytes]:
        pairs = chain.from_iterable(values.items())
        live = await self._call("EVAL", _LEASE, 1, _LEASES, ceil(1000 * seconds), *pairs)
        return {name.decode(): value for name, value in live}

    async def close(self) -> None:
        await self._client.aclose()

    async def _warn_if_evicting(self) -> None:
        with suppress(StoreError):  # An ACL may forbid it.
            memory = await self._call("INFO", "memory")
            policy = memory.get("maxmemory_policy", "noeviction")
            if memory.get("maxmemory") and policy != "noeviction":
                log.warning("when full, Redis will drop sessions (%s): use noeviction", policy)

    async def _call(self, *command: object) -> Any:
        # In a task of its own: the client's `wait_for` can swallow a cancellation in Python 3.11.
        call = asyncio.create_task(self._execute(command))
        call.add_done_callback(lambda _: call.cancelled() or call.exception())
        try:
            if not (await asyncio.wait([call], timeout=CALL_SECONDS))[0]:
                raise StoreError(f"Redis did not answer within {CALL_SECONDS:g} s")
        finally:
            call.cancel()
        return call.result()

    async def _execute(self, command: tuple[object, ...]) -> Any:
        try:
            return await self._client.execute_command(*command)  # type: ignore[no-untyped-call]
        except (RedisError, OSError) as error:
            raise StoreError(f"cannot use Redis: {error}") from error


def _keys(key: str, owner: str) -> tuple[object, ...]:
    """As EVAL takes them."""
    if not owner:
        return 1, _KEY + key
    return 3, _KEY + key, f"{_OWNER}ends:{owner}", f"{_OWNER}sizes:{owner}"
