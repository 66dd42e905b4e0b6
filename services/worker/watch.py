"""Tells a step that is stuck from one that is slow, from outside the step."""

import asyncio
import ctypes
import faulthandler
import logging
import operator
import os
import resource
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from radixmesh.links import BEAT_SECONDS

log = logging.getLogger(__name__)

Oldest = Callable[[], tuple[object, int] | None]
"""Gives what marks the step that the device is on, and its count of tokens."""

unwatched = threading.Lock()
"""Whoever holds this may block the loop and the interpreter for as long as they like."""

_STANDARD_ERROR = 2
_MOST_TIMEOUTS = 120
"""How many freeze timeouts one layer may take on a CPU, while it visibly computes."""
_DEVICE_TOKEN_SECONDS = 0.0005
_DEVICE_SLOWDOWN = 4
"""A device shows nothing of a step's progress. Beyond the freeze timeout, it gets so long for each
token, or so many times its longest step."""
_STAND_IN_BEATS = 5
_LOCKED_TIMEOUTS = 4

_sleep_with_lock = ctypes.PyDLL(None).usleep
"""Takes microseconds, in which no other thread can run Python."""


class StuckError(Exception):
    pass


async def watch_thread(mark: Callable[[], object], timeout: float) -> None:
    """Raise once a step on a CPU neither passes a layer nor computes.

    `mark` changes with each step and layer, and is None while there is no step.
    """
    last, still, quiet, ran = None, 0.0, 0.0, _others_time()
    while True:
        await asyncio.sleep(BEAT_SECONDS)
        before, ran = ran, _others_time()
        if (now := mark()) is None or now != last:
            last, still, quiet = now, 0, 0
            continue
        still += BEAT_SECONDS
        # On crowded cores, a step answers only for the time that it was given.
        quiet += min(BEAT_SECONDS, ran - before) if _another_can_run() else BEAT_SECONDS
        if quiet > timeout / 2 and _computes():
            quiet = 0
        if quiet > timeout or still > _MOST_TIMEOUTS * timeout:
            raise StuckError(f"a step has made no progress for {still:.0f} s")


async def watch_device(oldest: Oldest, timeout: float) -> None:
    """Raise once a step is overdue, or end the process if it also blocks this loop."""
    watch, over = _DeviceWatch(oldest, timeout), threading.Event()
    threading.Thread(target=watch.stand_in, args=[over], name="watch", daemon=True).start()
    try:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            watch.look(BEAT_SECONDS)
    finally:
        over.set()


class _DeviceWatch:
    def __init__(self, oldest: Oldest, timeout: float) -> None:
        self._oldest, self._timeout = oldest, timeout
        self._last: object = None
        self._still = self._longest = 0.0
        self._looks = 0

    def look(self, passed: float) -> None:
        self._looks += 1
        self._still = still = self._still + passed
        if (now := self._oldest()) is None or now != self._last:
            self._longest = max(self._longest, still if self._last else 0)
            self._last, self._still = now, 0
        elif still > self._timeout + self._allowance(now[1]):
            raise StuckError(f"the device has not finished a step in {still:.0f} s")

    def stand_in(self, over: threading.Event) -> None:
        """Look while the loop cannot: a kernel's first use, for one, waits for the device."""
        seen, seconds = self._looks, _STAND_IN_BEATS * BEAT_SECONDS
        while not over.wait(seconds):
            if self._looks == seen:
                with unwatched:
                    self._look_or_exit(seconds)
            seen = self._looks

    def _look_or_exit(self, passed: float) -> None:
        # The look may wait for a lock of the driver's, while it holds the interpreter's.
        patience = _LOCKED_TIMEOUTS * self._timeout + self._allowance(0)
        faulthandler.dump_traceback_later(patience, file=_STANDARD_ERROR, exit=True)
        try:
            self.look(passed)
        except StuckError as error:
            log.error("%s, and holds up the worker", error)
            log_stacks()
            os._exit(1)
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _allowance(self, tokens: int) -> float:
        return max(tokens * _DEVICE_TOKEN_SECONDS, _DEVICE_SLOWDOWN * self._longest)


def log_stacks() -> None:
    faulthandler.dump_traceback(_STANDARD_ERROR)


def _others_time() -> float:
    """The processor time of this process's other threads."""
    return time.process_time() - time.thread_time()


def _another_can_run() -> bool:
    """Whether another thread runs or waits for a core. Only Linux tells.

    Its own count of such waits will not do: a wait is added only when it ends.
    """
    own = str(threading.get_native_id())
    for path in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):
            if path.parent.name != own and path.read_bytes().rpartition(b") ")[2].startswith(b"R"):
                return True
    return False


def _computes() -> bool:
    """Whether a kernel is at work, or waits for the disk: not a loop in Python, nor a sleep."""
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_majflt
    settle, wait = partial(_sleep_with_lock, 5_000), partial(_sleep_with_lock, 25_000)
    # No bytecode runs between these calls, so the interpreter's lock cannot change hands.
    calls = settle, time.process_time, wait, time.process_time
    _, before, _, after = list(map(operator.methodcaller("__call__"), calls))
    return after - before > 0.002 or resource.getrusage(resource.RUSAGE_SELF).ru_majflt > faults
