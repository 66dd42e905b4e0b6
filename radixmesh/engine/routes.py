"""Calls to the server's HTTP routes, as many at once as keep it full."""

import asyncio
import json
import resource
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cached_property
from typing import Any

import aiohttp
import msgspec
from aiohttp import ClientResponse
from grpc import StatusCode

from radixmesh.client import errors
from radixmesh.client.errors import RadixmeshError
from radixmesh.engine.process import ServerProcess

Body = dict[str, Any]

_CONNECTIONS = 2048
"""Enough to keep a GPU full, and well within the default queue."""
_OUTAGE_SECONDS = 30.0
"""How long a call is sent again while the gateway is being replaced."""
_STATUSES = {
    400: StatusCode.INVALID_ARGUMENT,
    404: StatusCode.NOT_FOUND,
    409: StatusCode.ABORTED,
    413: StatusCode.INVALID_ARGUMENT,
    429: StatusCode.RESOURCE_EXHAUSTED,
    503: StatusCode.UNAVAILABLE,
}


def allow_connections() -> int:
    """Raise the limit on open files, for this process and the server that inherits it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in 4 * _CONNECTIONS, hard:
        if 0 <= soft < wanted <= 4 * _CONNECTIONS:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                soft = wanted
    return _CONNECTIONS if soft < 0 else min(_CONNECTIONS, soft // 2)


class Routes:
    def __init__(self, server: ServerProcess, connections: int) -> None:
        self._server = server
        self._connections = connections
        self._open = 0
        self._sent = 0
        self._refused: deque[asyncio.Future[None]] = deque()

    async def aclose(self) -> None:
        await self._session.close()

    async def call(self, path: str, body: Body | None = None) -> Any:
        """POST `body`, or GET without one. It must be safe to send twice."""
        async with self._accepted(path, body) as response:
            answer = await response.read()
        is_json = response.content_type == "application/json"
        return msgspec.json.decode(answer) if is_json else answer.decode()

    async def call_each(
        self, path: str, bodies: Iterable[Body], count: int, on_answer: Callable[[Any], None]
    ) -> list[Any]:
        """The answers, in order. The first call to fail raises, and cancels the others."""
        answers: list[Any] = [None] * count
        pending = enumerate(bodies)

        async def work() -> None:
            for position, body in pending:
                try:
                    answers[position] = await self.call(path, body)
                except RadixmeshError as error:
                    error.add_note(f"It is prompt {position} of the batch.")
                    raise
                on_answer(answers[position])

        try:
            async with asyncio.TaskGroup() as workers:
                for started in range(1, min(count, self._connections) + 1):
                    workers.create_task(work())
                    if started % 8 == 0:
                        await asyncio.sleep(0)  # The first prompts leave before the last are ready.
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        return answers

    async def events(self, path: str, body: Body) -> AsyncGenerator[Body, None]:
        async with self._accepted(path, body) as response:
            rest = b""
            async for data in response.content.iter_any():
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line == b"data: [DONE]":
                        return
                    if line.startswith(b"data: "):
                        if "error" in (event := msgspec.json.decode(line[6:])):
                            raise _failure(StatusCode.UNAVAILABLE, event["error"])
                        yield event
        raise errors.cut_off("the stream ended before the request did")

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            self._server.url,
            headers={"Content-Type": "application/json", **self._server.headers},
            connector=aiohttp.TCPConnector(limit=self._connections, ssl=False),  # our own child
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    @asynccontextmanager
    async def _accepted(self, path: str, body: Body | None) -> AsyncIterator[ClientResponse]:
        data, give_up_at = _encode(body), None
        async with AsyncExitStack() as stack:
            while True:
                self._sent += 1
                number, others = self._sent, self._open
                try:
                    response = await stack.enter_async_context(self._request(path, data))
                    break
                except RadixmeshError as error:
                    alone = not others and number == self._sent
                    if error.status is StatusCode.RESOURCE_EXHAUSTED and not alone:
                        await self._wait_for_room()
                        continue
                    give_up_at = give_up_at or time.monotonic() + _OUTAGE_SECONDS
                    passing = error.status is StatusCode.UNAVAILABLE and self._server.running
                    if (
                        not passing
                        or error.code == "memory_released"
                        or time.monotonic() > give_up_at
                    ):
                        raise
                    await asyncio.sleep(0.25)
            yield response

    async def _wait_for_room(self) -> None:
        """Our own calls have filled the queue, so each that ends lets a refused one try again."""
        if self._open:
            self._refused.append(turn := asyncio.get_running_loop().create_future())
            try:
                await asyncio.wait([turn], timeout=10)  # Whoever was let in may have given up.
            finally:
                if not turn.done():
                    self._refused.remove(turn)

    @asynccontextmanager
    async def _request(self, path: str, data: bytes | None) -> AsyncIterator[ClientResponse]:
        self._open += 1
        method, status = "POST" if data else "GET", None
        try:
            async with self._session.request(method, path, data=data) as response:
                if response.status != 200:
                    status = _STATUSES.get(response.status, StatusCode.INTERNAL)
                    raise _failure(status, msgspec.json.decode(await response.read())["error"])
                yield response
        except aiohttp.ClientError as error:
            raise errors.failure(StatusCode.UNAVAILABLE, f"the server is gone: {error}") from None
        finally:
            self._open -= 1
            if self._refused and (status is not StatusCode.RESOURCE_EXHAUSTED or not self._open):
                self._refused.popleft().set_result(None)


def _failure(status: StatusCode, error: Body) -> RadixmeshError:
    return errors.failure(status, error["message"], str(error["code"]), error.get("param") or "")


def _encode(body: Body | None) -> bytes | None:
    """Not with msgspec, which would turn NaN into null, and so into the default."""
    if body is None:
        return None
    return json.dumps(body, separators=(",", ":"), default=_as_list).encode()


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be part of a request")
    return value.tolist()
