"""Threads shared among grammars, so that many sequences of a costly one hold up no other."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass
class _Lane(Generic[T]):
    jobs: deque[tuple[Callable[[], T], Future[T]]] = field(default_factory=deque)
    seconds: float = 0.0
    """That its last job took."""


class Lanes(Generic[T]):
    """A free thread takes the oldest job of the lane whose jobs are the shortest."""

    def __init__(self, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, "guides")
        self._lanes: dict[str, _Lane[T]] = {}
        self._lock = threading.Lock()

    def submit(self, key: str, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._lanes.setdefault(key, _Lane()).jobs.append((job, future))
        self._threads.submit(self._run_next)
        return future

    def _run_next(self) -> None:
        with self._lock:
            waiting = (each for each in self._lanes.items() if each[1].jobs)
            key, lane = min(waiting, key=lambda each: each[1].seconds)
            job, future = lane.jobs.popleft()
        began = time.thread_time()
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
        with self._lock:
            lane.seconds = time.thread_time() - began
            if not lane.jobs and self._lanes.get(key) is lane:
                del self._lanes[key]
