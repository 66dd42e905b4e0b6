"""The time limit for a client that keeps its stream open and does not read it."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import NoReturn

from radixmesh.services.gateway import limits
from radixmesh.services.gateway.errors import ApiError, Reason


def _unavailable() -> NoReturn:
    """To the SDKs this is an outage, so one that reads again resumes by itself."""
    raise ApiError(Reason.UNAVAILABLE, f"the client read nothing for {limits.STALLED_SECONDS:g} s")


@asynccontextmanager
async def limited(
    give_up: Callable[[], NoReturn] = _unavailable,
) -> AsyncIterator[Callable[[Awaitable[None]], Awaitable[None]]]:
    """Gives what to pass each write through. One timer serves them all, as they are many."""
    loop, began = asyncio.get_running_loop(), math.inf

    async def timed(write: Awaitable[None]) -> None:
        nonlocal began
        began = time.monotonic()
        await write
        began = math.inf

    timer: asyncio.TimerHandle

    def check() -> None:
        nonlocal timer
        if (left := limits.STALLED_SECONDS - max(time.monotonic() - began, 0)) > 0:
            timer = loop.call_later(left, check)
        else:
            alarm.reschedule(0)

    timer = loop.call_later(limits.STALLED_SECONDS, check)
    try:
        async with asyncio.timeout(None) as alarm:
            yield timed
    except TimeoutError:
        give_up()
    finally:
        timer.cancel()
