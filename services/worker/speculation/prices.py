"""What drafts add to a step's time, as it is measured, and which of them are therefore worth it."""

from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

_RUNGS = sorted({(base << power) - 1 for base in (2, 3) for power in range(16)})
"""Counts of drafts, up to each of which a step is taken to cost the same."""

LEAST_CHANCE = 0.03
_LEAST_GAIN = 1.05
_WAIT_SECONDS = 0.0005
"""A GPU idles for about this long around a step with drafts, which cannot be launched ahead."""

_PLAIN_EVERY = 64
"""Steps after which one goes without drafts, since prices are multiples of such a step."""

_MEMORY = 4000
"""Steps after which a price that was not paid again is forgotten, so that it gets a new try."""


class _Reading(NamedTuple):
    value: float = 0.0
    last: float = 0.0
    step: int = 0

    def then(self, seen: float, step: int) -> "_Reading":
        """A busy host only ever adds time, so the lesser of two in a row is what counts."""
        least = min(self.last or seen, seen)
        return _Reading(least if least > 1.5 * self.value else (self.value + least) / 2, seen, step)


class Prices:
    def __init__(self, on_gpu: bool) -> None:
        self._wait_seconds = _WAIT_SECONDS * on_gpu
        self._steps = self._plain_batch = 0
        self._plain = _Reading()
        """Seconds of a step without drafts."""
        self._levels: defaultdict[int, _Reading] = defaultdict(_Reading)
        """By the batch's magnitude: the drafter's seconds for each draft in depth."""
        self._paid: defaultdict[int, dict[int, _Reading]] = defaultdict(dict)
        """By the batch's magnitude, and by rung."""

    def note_prompt(self) -> None:
        """Contexts have changed, and with them a plain step's time."""
        self._plain_batch = 0

    def note_drafting(self, batch: int, depth: int, seconds: float) -> None:
        size = batch.bit_length()
        self._levels[size] = self._levels[size].then(seconds / depth, self._steps)

    def note_step(self, batch: int, drafts: int, seconds: float) -> None:
        self._steps += 1
        comparable = 0.8 * batch <= self._plain_batch <= 1.25 * batch
        if not drafts:
            self._plain = (self._plain if comparable else _Reading()).then(seconds, self._steps)
            self._plain_batch = batch
        elif comparable:
            paid, rung = self._paid[batch.bit_length()], bisect_left(_RUNGS, drafts)
            known = paid.get(rung) or _Reading(guess := _price(paid, rung), guess)
            paid[rung] = known.then(max(seconds / self._plain.value, 1), self._steps)

    def choose(self, chances: list[list[float]], batch: int, room: int) -> list[int]:
        """How many drafts each should get, for the most tokens in a second."""
        lengths, plain = [0] * len(chances), self._plain
        if not (chances and plain.value) or self._steps - plain.step >= _PLAIN_EVERY:
            return lengths
        paid = self._paid[batch.bit_length()]
        for old in [rung for rung, reading in paid.items() if self._steps - reading.step > _MEMORY]:
            del paid[old]
        if self._steps - (level := self._levels[batch.bit_length()]).step > _MEMORY:
            level = self._levels[batch.bit_length()] = _Reading()
        offers = sorted([(-chance, who) for who, own in enumerate(chances) for chance in own])[
            :room
        ]
        best, most, tokens, depth, rung = lengths[:], _LEAST_GAIN * batch, float(batch), 0, 0
        for count, (loss, who) in enumerate(offers, 1):
            lengths[who] += 1
            tokens, depth = tokens - loss, max(depth, lengths[who])
            if count in (_RUNGS[rung], len(offers)):
                beside = (self._wait_seconds + depth * level.value) / plain.value
                if (speed := tokens / (_price(paid, rung) + beside)) > most:
                    best, most = lengths[:], speed
                rung += 1
        return best


def _price(paid: dict[int, _Reading], rung: int) -> float:
    """In plain steps. An unknown one is guessed low from the nearest, so that it gets tried."""
    if rung in paid:
        return paid[rung].value
    if not paid:
        return 1.05
    near = min(paid, key=lambda other: abs(other - rung))
    ratio = _RUNGS[rung] / _RUNGS[near]
    return float(1 + (paid[near].value - 1) * min(ratio, ratio**0.7))
