"""An epoch's guides, from their preparation until the scheduler forgets them."""

from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial

import numpy as np

from radixmesh.arrays import ADVANCE, unpack
from radixmesh.matchers import complaint
from radixmesh.mesh.v1.common_pb2 import Capacity, ModelInfo
from radixmesh.mesh.v1.worker_pb2 import Plan, Preparation, Prepared
from radixmesh.services.worker.feature import Preparer
from radixmesh.services.worker.guides.guide import Guide
from radixmesh.services.worker.guides.lanes import Lanes
from radixmesh.services.worker.guides.library import Compiled, Library
from radixmesh.services.worker.guides.turn import Turn
from radixmesh.services.worker.guides.workbench import Workbench
from radixmesh.services.worker.slots import Jumps, Step, most_draws

_THREADS = 4


class Guides(Preparer):
    reads = "guide"

    def __init__(self, library: Library, info: ModelInfo, capacity: Capacity) -> None:
        self._library, self._max_rows = library, capacity.max_feed_tokens
        self._threads = Lanes[Prepared](_THREADS)
        self._bench = Workbench(info, most_draws(capacity))
        self.reset()

    def reset(self) -> None:
        # A new dictionary, as threads may still add to the last epoch's.
        self.prepared: dict[int, tuple[Guide, Compiled | None]] = {}
        self._by_slot: dict[int, Guide] = {}

    def prepare(self, preparation: Preparation) -> Prepared | Future[Prepared]:
        """What may take long runs in a thread."""
        wanted = preparation.guide
        compiled = self._library.borrow(wanted.grammar)
        if preparation.output or wanted.processors or (wanted.grammar and not compiled):
            job = partial(self._prepare, preparation, compiled, self.prepared)
            return self._threads.submit(wanted.grammar, job)
        return self._prepare(preparation, compiled, self.prepared)

    def forget(self, ids: Iterable[int]) -> None:
        for id in filter(self.prepared.__contains__, ids):
            guide, compiled = self.prepared[id]
            # In this order, since `revise` may run meanwhile, and clears no slot if none is left.
            self._unseat(guide)
            del self.prepared[id]
            if compiled and guide.matcher and not guide.matcher.is_error():
                self._library.give_back(compiled, guide.length)

    def revise(self, plan: Plan, jumps: Jumps) -> Jumps:
        """Seat a plan's new sequences, and take the forced tokens that its spans have room for."""
        if not self.prepared:
            return jumps
        for admission in plan.admissions:
            self._by_slot.pop(admission.slot, None)
            if admission.guide_id:
                new, _ = self.prepared[admission.guide_id]
                self._unseat(new)
                new.slot, self._by_slot[admission.slot] = admission.slot, new
        forced, room = {}, self._max_rows - len(plan.tokens) // 4
        for slot, start, most, logits in unpack(plan.spans).reshape(-1, 4).tolist():
            if start == ADVANCE and most > logits and (guide := self._by_slot.get(slot)):
                tokens: list[int] = []
                guide.settle()
                while guide.forced and len(tokens) < min(most - logits, room):
                    tokens.append(guide.take_forced())
                if tokens:
                    forced[slot], room = tokens, room - len(tokens)
        return forced

    def turn(self, step: Step, jumps: Jumps) -> Turn | None:
        """None if the step draws for no guide."""
        if not self._by_slot:
            return None
        step = step.pieces or step
        spans = np.flatnonzero(step.samples)
        slots = zip(spans.tolist(), step.slots[spans].tolist(), strict=True)
        guides = {span: guide for span, slot in slots if (guide := self._by_slot.get(slot))}
        return Turn(step, jumps, guides, self._bench) if guides else None

    def _unseat(self, guide: Guide) -> None:
        if self._by_slot.get(guide.slot) is guide:
            del self._by_slot[guide.slot]

    def _prepare(
        self,
        preparation: Preparation,
        compiled: Compiled | None,
        prepared: dict[int, tuple[Guide, Compiled | None]],
    ) -> Prepared:
        wanted, library, answer = preparation.guide, self._library, Prepared(id=preparation.id)
        if wanted.grammar and not compiled:
            compiled = library.compile(wanted.grammar)
            if compiled.matcher.is_error():
                answer.error = f"the constraint cannot be used: {complaint(compiled.matcher)}"
                return answer
        grammar, sets = (compiled.matcher, compiled.sets) if compiled else (None, [])
        guide = Guide(preparation, library.vocabulary, grammar, sets)
        for each in wanted.processors:
            try:
                processor = library.make_processor(each.name, each.params_json)
                guide.processors.append((each.name, processor))
            except Exception as error:  # an operator's code can fail in any way
                guide.fail(f"the logit processor {each.name} refused its parameters: {error}")
        answer.forced_tokens = guide.replay(preparation.output)
        if guide.over:
            answer.error = guide.error or "the output so far has already ended"
        else:
            prepared[preparation.id] = guide, compiled
        return answer
