"""Runs a plan's copies beside the steps, and says when every rank has ended them."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from radixmesh.arrays import unpack
from radixmesh.mesh.v1.handover_pb2 import Role
from radixmesh.mesh.v1.worker_pb2 import Copied, Copy, Plan
from radixmesh.ranks import RankLostError
from radixmesh.services.worker.feature import Feature
from radixmesh.services.worker.group import Group, Team
from radixmesh.services.worker.layers import Cache
from radixmesh.services.worker.moving.packing import Packer

if TYPE_CHECKING:
    from radixmesh.services.worker.moving.peers import Counter

log = logging.getLogger(__name__)

Place = Callable[[Copy], None]
"""Does one rank's part of a copy, in a thread and on a stream of its own. It may block or raise.

The copy has ended once this has returned and the stream has run.
"""


class _Lane(NamedTuple):
    """One place's copies in one direction, which run in order."""

    place: Place
    thread: ThreadPoolExecutor
    stream: torch.cuda.Stream | None
    ranks: Group


def side_thread(name: str) -> ThreadPoolExecutor:
    """A second team of OpenMP's threads would compete with the steps'."""
    cores, thread = torch.get_num_threads(), ThreadPoolExecutor(1, name)
    # The first call settles this thread's count, so that no later setting reaches it.
    thread.submit(torch.get_num_threads)
    thread.submit(torch.set_num_threads, 1).result()
    torch.set_num_threads(cores)
    return thread


class Mover(Feature):
    role: Role | None = None
    counter: "Counter | None" = None
    """A prefill replica's."""

    def __init__(
        self, caches: list[Cache], device: torch.device, uses_kernels: bool, team: Team
    ) -> None:
        pools: tuple[list[Cache], ...] = [], [], []
        for cache in caches:
            pools[2 if cache.state else bool(cache.window)].append(cache)
        self.packers = [Packer(pool, uses_kernels) for pool in pools]
        """In the order of `Copy.units`."""
        self.device, self.team = device, team
        self.answer: Callable[[Copied], object] = lambda copied: None
        """Other threads call it."""
        self._lanes: dict[tuple[str, bool], _Lane] = {}
        self._open: set[Future[None]] = set()

    def add(self, name: str, place: Place) -> None:
        """At start-up. All ranks must add the same places in the same order."""
        for inward in False, True:
            stream = torch.cuda.Stream(priority=-1) if self.device.type == "cuda" else None
            thread, ranks = side_thread(name), self.team.another_replica()
            self._lanes[name, inward] = _Lane(place, thread, stream, ranks)

    def move(self, copy: Copy, buffers: list[Tensor]) -> None:
        """All that a place must do if it has a buffer for each pool."""
        for pool, (units, rows) in enumerate(zip(copy.units, copy.rows, strict=True)):
            self.packers[pool].move(unpack(units), buffers[pool], unpack(rows), copy.inward)

    def warm_up(self, place: str, copy: Copy) -> None:
        """At start-up, so that no request waits for a kernel to compile. Raises what fails."""
        lane = self._lanes[place, copy.inward]
        lane.thread.submit(_run, lane, copy, self._mark()).result()

    def start_copies(self, copies: Plan) -> None:
        for copy in copies.copies:
            lane = self._lanes[copy.place, copy.inward]
            mark = self._mark() if copy.waits else None
            job = lane.thread.submit(self._carry, lane, copy, mark, self.answer)
            if not self.team.replica.rank:
                self._open.add(job)
                job.add_done_callback(self._open.discard)

    def reset(self) -> None:
        """The first rank waits for the copies of all."""
        wait(self._open.copy())
        if self.counter:
            self.counter.close()

    def _mark(self) -> torch.cuda.Event | None:
        return torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None

    def _carry(
        self,
        lane: _Lane,
        copy: Copy,
        mark: torch.cuda.Event | None,
        answer: Callable[[Copied], object],
    ) -> None:
        began, error = time.perf_counter(), ""
        try:
            _run(lane, copy, mark)
        except Exception as failure:
            error = str(failure)[:600] or type(failure).__name__
            log.warning("a copy of KV has failed (%s): %s", copy.place, error)
        with suppress(RankLostError):  # Then all ranks are about to end.
            if lane.ranks.handle and lane.ranks.most(bool(error))[0]:
                error = error or "it failed on another rank"
            answer(Copied(id=copy.id, error=error, seconds=time.perf_counter() - began))


@torch.inference_mode()
def _run(lane: _Lane, copy: Copy, mark: torch.cuda.Event | None) -> None:
    if not lane.stream:
        return lane.place(copy)
    with torch.cuda.stream(lane.stream):
        if mark:
            mark.wait()
        try:
            lane.place(copy)
        finally:
            # Even after a failure, nothing may still be written once the pages are given back.
            (end := torch.cuda.Event(blocking=not copy.inward)).record()
            end.synchronize()
