"""An event loop on a thread of its own, so that callers may have any loop of theirs, or none."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from concurrent.futures import CancelledError, Future, wait
from typing import Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")
Job = Coroutine[Any, Any, T]

_SHUT_DOWN = "the Engine is shut down"
_TICK_SECONDS = 0.1


class Background:
    """`last` runs on the loop once all else has ended."""

    def __init__(self, last: Callable[[], Job[None]]) -> None:
        self._last = last
        self._streams: WeakSet[AsyncGenerator[Any, None]] = WeakSet()
        self._owner = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._serve, name="radixmesh", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Cancel what still runs."""
        if os.getpid() != self._owner:
            return
        self._stopped = True
        self._loop.call_soon_threadsafe(self._stopping.set)
        # The garbage collector may end an Engine from any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def run(self, job: Job[T], tick: Callable[[], object] = lambda: None) -> T:
        """Wait for `job`, calling `tick` on the caller's thread. An interrupt cancels it."""
        future = self._submit(job)
        try:
            while not (wait([future], _TICK_SECONDS).done or future.cancelled()):
                if not self._thread.is_alive():
                    future.cancel()
                tick()
            return future.result()
        except CancelledError:
            raise RuntimeError(_SHUT_DOWN) from None
        finally:
            future.cancel()

    async def arun(self, job: Job[T]) -> T:
        """Await `job` from any loop."""
        try:
            return await asyncio.wrap_future(self._submit(job))
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if self._stopped and task and not task.cancelling():
                raise RuntimeError(_SHUT_DOWN) from None
            raise

    def iterate(self, items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
        """Once it is dropped, the loop closes `items`."""
        while (item := self.run(self._next(items))) is not None:
            yield item

    async def aiterate(self, items: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
        while (item := await self.arun(self._next(items))) is not None:
            yield item

    def _submit(self, job: Job[T]) -> Future[T]:
        if self._stopped or os.getpid() != self._owner:
            job.close()
            forked = "an Engine works only in the process that made it: use its url from others"
            raise RuntimeError(_SHUT_DOWN if self._stopped else forked)
        return asyncio.run_coroutine_threadsafe(job, self._loop)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._until_stopped())

    async def _until_stopped(self) -> None:
        await self._stopping.wait()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        # The loop's own clean-up would close a stream and the generators inside it all at once.
        for items in list(self._streams):
            await items.aclose()
        await self._last()

    async def _next(self, items: AsyncGenerator[T, None]) -> T | None:
        self._streams.add(items)
        return await anext(items, None)
