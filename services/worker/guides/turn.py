"""What the guides do in one step: masks before the draw, and the result after it."""

import time

import numpy as np

from radixmesh.arrays import Ints, pack, unpack
from radixmesh.kernels.draws import UNMASKED
from radixmesh.mesh.v1.worker_pb2 import Result
from radixmesh.services.worker.backends import Masks
from radixmesh.services.worker.guides.guide import Guide
from radixmesh.services.worker.guides.workbench import Workbench
from radixmesh.services.worker.slots import Jumps, Step


class Turn:
    def __init__(
        self, step: Step, jumps: Jumps, guides: dict[int, Guide], bench: Workbench
    ) -> None:
        """`guides` is by span."""
        self.step, self.jumps = step, jumps
        self._guides, self._bench = guides, bench
        self._forced: dict[int, int] = {}
        self._codes = [UNMASKED] * len(step.slots)
        self._seconds = 0.0
        self.processed: list[tuple[int, Guide]] = []
        """After `make_masks`: the spans that operators' processors are to see."""

    def make_masks(self) -> None:
        """Call this once the guides have every earlier draw."""
        began, codes = time.perf_counter(), self._codes
        masked: list[Guide] = []
        for span, guide in self._guides.items():
            if (guide.matcher or guide.amends_masks) and not (guide.forced or guide.over):
                codes[span] = len(masked)
                masked.append(guide)
        self._bench.fill(masked)
        for span, guide in self._guides.items():
            if guide.forced:
                self._forced[span] = token = guide.take_forced()
                codes[span] = UNMASKED - 1 - token
            elif guide.processors and not guide.over:
                self.processed.append((span, guide))
        self._seconds += time.perf_counter() - began

    def masks(self, rows: Ints) -> Masks:
        """Span i draws from row `rows[i]`."""
        codes = np.empty(len(rows), np.int32)
        codes[rows] = self._codes
        return Masks(codes, self._bench.bits[: max(*self._codes, UNMASKED) + 1])

    def deliver(self, result: Result) -> None:
        """Tell the guides what was drawn, and put the forced tokens in their places."""
        began, step = time.perf_counter(), self.step
        drawn = iter(unpack(result.tokens).tolist())
        counts, slots = step.samples.astype(np.int32), step.slots.tolist()
        tokens: list[int] = []
        forced: list[int] = []
        for span in np.flatnonzero(step.samples).tolist():
            token = next(drawn)
            if guide := self._guides.get(span):
                if jump := self.jumps.get(slots[span]):
                    forced += range(len(tokens), len(tokens) + len(jump))
                    tokens += jump
                    counts[span] += len(jump)
                if span in self._forced:
                    forced.append(len(tokens))
                    if token != self._forced[span]:
                        guide.fail("min_tokens bans a token that is forced")
                elif not guide.over:
                    guide.accept(token)
                if guide.error:
                    result.failures.add(slot=slots[span], message=guide.error)
            tokens.append(token)
        result.tokens, result.counts = pack(tokens), counts.tobytes()
        result.forced.extend(forced)
        result.guide_seconds = self._seconds + time.perf_counter() - began
