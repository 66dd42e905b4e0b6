"""The sequences that hold slots: who joins them, who gives way, and what each step runs."""

from array import array
from collections import deque

from radixmesh.mesh.v1.common_pb2 import Capacity
from radixmesh.mesh.v1.scheduler_pb2 import Stats
from radixmesh.services.scheduler.pages import PagePool
from radixmesh.services.scheduler.sequence import Sequence
from radixmesh.services.scheduler.step import Step
from radixmesh.services.scheduler.waiting import WaitingQueue


class Horizon:
    """For how many more tokens of every running sequence an admission must leave room.

    Output lengths are unknown, so it is learned: a preemption shows that it was too short.
    """

    def __init__(self, pool_tokens: int) -> None:
        self._least = min(max(pool_tokens / 256, 16), 256)
        self._most = max(pool_tokens, self._least)
        self.tokens = self._least

    def lengthen(self) -> None:
        self.tokens = min(self.tokens * 1.5, self._most)

    def shorten(self) -> None:
        self.tokens = max(self.tokens * 0.98, self._least)

    def reset(self) -> None:
        self.tokens = self._least


class Batch:
    """A sequence waits, is fed its known tokens, advances, and retires.

    A retired sequence gets no more spans, but keeps its slot and pages, and still takes its tokens,
    until the steps in flight are acknowledged. If it has not ended by then, it waits again.
    """

    def __init__(
        self, capacity: Capacity, pool: PagePool, queue: WaitingQueue, totals: Stats
    ) -> None:
        self.in_flight: deque[Step] = deque()
        self.horizon = Horizon(capacity.num_pages * capacity.page_size)
        self._pool = pool
        self._queue = queue
        self._totals = totals
        self._whole_prompts = capacity.whole_prompts
        self._page_indices = array("i", range(capacity.num_pages))
        # In the order of admission. Only the latest admission can be partly fed.
        self._advancing: dict[Sequence, None] = {}
        self._feeding: Sequence | None = None
        self._retired: set[Sequence] = set()
        self._headroom = 0

    def fill(self, step: Step) -> None:
        """Add advancing spans to `step`, then feeding spans."""
        all_have_room = self._make_room(step)
        self._advance(step)
        if self._feeding:
            self._feed(step, self._feeding)
        # With no one left running, a preempted sequence starts again at once.
        if (all_have_room or not self._advancing) and self._queue and self._has_space(step):
            self._headroom = self._growth()
            self._queue.take_while(lambda sequence: self._admit(step, sequence))

    def remove(self, sequence: Sequence) -> None:
        """Plan nothing more for a sequence that has ended."""
        self.horizon.shorten()
        if sequence in self._advancing or sequence is self._feeding:
            self._retire(sequence, self.in_flight[-1] if self.in_flight else None)
        elif sequence not in self._retired:
            self._queue.discard(sequence)

    def release(self, sequence: Sequence) -> None:
        self._retired.discard(sequence)
        self._pool.release(sequence)
        if not sequence.ended:
            self._queue.add(sequence)

    def _retire(self, sequence: Sequence, last_step: Step | None) -> None:
        if sequence is self._feeding:
            self._feeding = None
        else:
            self._advancing.pop(sequence, None)
        if last_step:
            self._retired.add(sequence)
            last_step.releases.append(sequence)
        else:
            self.release(sequence)

    def _make_room(self, step: Step) -> bool:
        """Give a page to each sequence that has filled its last, oldest first."""
        full = [sequence for sequence in self._advancing if sequence.planned == sequence.room]
        if not full:
            return True
        enough = len(full) <= self._pool.available()
        if not enough:
            self._preempt_for(full)
        step.write_pages(self._pool.grow(full[: self._pool.available()]))
        return enough

    def _preempt_for(self, full: list[Sequence]) -> None:
        """Preempt the latest admissions until the pages on their way back may be enough.

        Shared pages make that a hope; if it fails, a later step preempts more.
        """
        size = self._pool.page_size
        returning = sum(sequence.room // size for sequence in self._retired)
        while len(full) > self._pool.available() + returning:
            victim = self._feeding or next(reversed(self._advancing))
            if victim is full[-1]:
                full.pop()
            victim.preemptions += 1
            self._totals.preemptions += 1
            self.horizon.lengthen()
            if self.in_flight:
                returning += victim.room // size
            self._retire(victim, self.in_flight[-1] if self.in_flight else None)

    def _advance(self, step: Step) -> None:
        """Those without room sit this step out."""
        ready = [sequence for sequence in self._advancing if sequence.planned < sequence.room]
        step.advance(ready)
        for sequence in ready:
            sequence.planned += 1
            # The last token is never fed, so it needs no step and no KV.
            if sequence.planned + 1 == sequence.limit:
                self._retire(sequence, step)

    def _feed(self, step: Step, sequence: Sequence) -> None:
        known = len(sequence.tokens)
        sequence.planned = end = step.feed(sequence, sequence.planned)
        self._pool.share(sequence, end)
        self._feeding = sequence if end < known else None
        if end + 1 == sequence.limit:
            self._retire(sequence, step)
        elif end == known:
            self._advancing[sequence] = None

    def _has_space(self, step: Step) -> bool:
        return bool(self._pool.free_slots) and step.budget > 0

    def _growth(self) -> int:
        """Pages that the advancing sequences may take within the horizon."""
        horizon, size = int(self.horizon.tokens), self._pool.page_size
        pages = 0
        for sequence in self._advancing:
            reach = sequence.planned + horizon
            if reach >= sequence.limit:
                reach = sequence.limit - 1
            pages -= (sequence.room - reach) // size
        return pages

    def _admit(self, step: Step, sequence: Sequence) -> bool:
        if not self._has_space(step) or (
            self._whole_prompts and len(sequence.tokens) > step.budget
        ):
            return False
        pool = self._pool
        prefix = pool.find_prefix(sequence)
        reach = min(len(sequence.tokens) + int(self.horizon.tokens), sequence.limit - 1)
        if pool.cost(prefix, reach) + self._headroom > pool.available():
            return False
        pages = pool.acquire(sequence, prefix)
        self._headroom += pool.pages_for(reach) - len(pages)
        if not sequence.preemptions:
            sequence.cached_tokens = min(sequence.planned, sequence.prompt_length)
            self._totals.cached_tokens += sequence.cached_tokens
        step.admit(sequence, pages, self._page_indices)
        self._feed(step, sequence)
        return True
