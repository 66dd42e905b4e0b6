"""What each service does as it starts: time its phases, then settle."""

import asyncio
import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

settled = threading.Event()
"""Set once the service has loaded. From then on, a silent loop means that it is frozen."""

leaving = asyncio.Event()
"""Set once a gateway has been asked to finish its requests and stop."""

excuse_silence: Callable[[], None] = lambda: None  # noqa: E731
"""Tells a supervisor, if there is one, that the loop is about to block for a profile."""

tell_started: Callable[[], None] = lambda: None  # noqa: E731
"""Tells it at once, or a crash on the first request could pass for a failed start."""


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Log how long a start-up phase took."""
    began = time.monotonic()
    yield
    log.info("%s: %.2f s", name, time.monotonic() - began)


@contextmanager
def importing() -> Iterator[None]:
    """Modules live for ever, so looking for garbage among them only slows a start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def freeze_heap() -> None:
    """Keep start-up's objects out of later garbage collections, which would stall a step.

    A service calls this once it listens, and before its loop turns again.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    settled.set()
    tell_started()
