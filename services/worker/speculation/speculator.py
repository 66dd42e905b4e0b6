"""Puts drafts into plans, and reads from results where each sequence then stands.

A span with drafts ends at a position that only its result tells. So a plan waits for the steps in
flight if one of them has drafts, or if it should get some. All others run ahead as usual.
"""

import time
from array import array
from functools import partial
from struct import Struct

from radixmesh.arrays import ADVANCE
from radixmesh.mesh.v1.worker_pb2 import Plan, Result
from radixmesh.services.worker.feature import Feature
from radixmesh.services.worker.slots import NO_JUMPS, Jumps, Step
from radixmesh.services.worker.speculation import Drafter, Story
from radixmesh.services.worker.speculation.prices import LEAST_CHANCE, Prices
from radixmesh.services.worker.transfers import Delivery

_SPAN = Struct("<4i")

_GRADES_PER_STEP = 8
"""On average, while no draft is worth it."""


class Speculator(Feature):
    def __init__(self, drafter: Drafter, most_draws: int, on_gpu: bool) -> None:
        self.drafter, self.prices = drafter, Prices(on_gpu)
        self._most_draws = most_draws
        self.reset()

    def reset(self) -> None:
        self.drafter.reset()
        self._stories: dict[int, Story] = {}
        self._unplaced: set[int] = set()
        """Slots whose last span had drafts: neither `Slots` nor the device knows where it ended."""
        self._in_flight = self._rest = 0
        self._verifying = False

    def needs_results(self, plan: Plan) -> bool:
        if not (plan.spans and self._in_flight):
            return False
        return self._verifying or bool(self._wanted(plan, NO_JUMPS))

    def start_copies(self, copies: Plan) -> None:
        self.drafter.follow(copies)

    def revise(self, plan: Plan, jumps: Jumps) -> Jumps:
        """Turn the spans of a step with drafts, and those that had some, into known tokens."""
        assert not self._verifying, "a plan was launched without waiting for drafts' results"
        for admission in plan.admissions:
            slot = admission.slot
            self._stories[slot] = Story(slot, admission.tokens, self.drafter.rates)
            self._unplaced.discard(slot)
        self.drafter.follow(plan)
        drafts = {} if self._in_flight else self._draft(plan, jumps)
        if not (drafts or self._unplaced):
            return jumps
        spans, tokens = [], array("i")
        for slot, start, count, logits in _SPAN.iter_unpack(plan.spans):
            if start == ADVANCE and (drafts or slot in self._unplaced):
                story, own = self._stories[slot], drafts.get(slot, [])
                start, count, logits = len(story) - 1, 1 + len(own), 1 + len(own)
                tokens.fromlist(story.tokens(start) + own)
                self._unplaced.discard(slot)
            spans.append(_SPAN.pack(slot, start, count, logits))
        self._unplaced.update(drafts)
        # Advancing spans come first.
        plan.spans, plan.tokens = b"".join(spans), tokens.tobytes() + plan.tokens
        return jumps

    def follow(self, step: Step) -> Delivery:
        self._in_flight += 1
        self._verifying = step.pieces is not None
        return partial(self._deliver, step, [self._stories[slot] for slot in step.slots.tolist()])

    def _wanted(self, plan: Plan, jumps: Jumps) -> dict[Story, int]:
        """While steps are in flight this goes by old tokens, and only tells whether to wait."""
        batch = len(plan.spans) // _SPAN.size
        if plan.tokens or self._rest > 0 or 4 * batch > self._most_draws:
            return {}
        stories, chances = [], []
        for slot, _, _, logits in _SPAN.iter_unpack(plan.spans):
            if logits > 1 and slot not in jumps:
                story = self._stories[slot]
                story.grade = self.drafter.grade(story, logits - 1)
                if story.grade and (own := story.chances(logits - 1, LEAST_CHANCE)):
                    stories.append(story)
                    chances.append(own)
        lengths = self.prices.choose(chances, batch, self._most_draws - batch)
        if not any(lengths):
            self._rest = batch // _GRADES_PER_STEP
        return {story: length for story, length in zip(stories, lengths, strict=True) if length}

    def _draft(self, plan: Plan, jumps: Jumps) -> dict[int, list[int]]:
        if wanted := self._wanted(plan, jumps):
            wanted = {story: wanted[story] for story in self.drafter.prepare([*wanted])}
        if not wanted:
            return {}
        began = time.perf_counter()
        drafts = self.drafter.draft([*wanted], [*wanted.values()])
        batch, seconds = len(plan.spans) // _SPAN.size, time.perf_counter() - began
        self.prices.note_drafting(batch, max(wanted.values()), seconds)
        for story, own in zip(wanted, drafts, strict=True):
            story.guess = story.guess or own
        return {story.slot: own for story, own in zip(wanted, drafts, strict=True) if own}

    def _deliver(self, step: Step, stories: list[Story], result: Result) -> None:
        self._in_flight, self._rest, self._verifying = self._in_flight - 1, self._rest - 1, False
        drafts, counts = 0, array("i", result.counts)
        if step.drafts is not None:
            result.drafts, each = step.drafts.tobytes(), step.drafts.tolist()
            pieces, drafts = iter(counts), sum(each)
            counts = array("i", [sum(next(pieces) for _ in range(own + 1)) for own in each])
            result.counts = counts.tobytes()
        tokens, at = result.tokens, 0
        for story, count in zip(stories, counts, strict=True):
            story.extend(tokens[at : (at := at + 4 * count)])
        if len(step.tokens) == len(stories) + drafts:
            self.prices.note_step(len(stories), drafts, result.busy_seconds)
        elif step.admissions:
            self.prices.note_prompt()
