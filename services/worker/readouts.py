"""What is read from hidden states besides tokens: prompt logprobs, and the states themselves."""

from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from radixmesh.arrays import Ints, unpack
from radixmesh.mesh.v1.worker_pb2 import Admission, Result
from radixmesh.services.worker.backends import Backend, States
from radixmesh.services.worker.logprobs import Scorer
from radixmesh.services.worker.slots import Step, ragged_range
from radixmesh.services.worker.transfers import Delivery, download, upload

SLICE_LOGITS = 1 << 25
"""A prompt is scored in slices of at most this many logits, however long it is."""

_NO_END = 2**31 - 1


class _Ranges(NamedTuple):
    """Positions to read, for each span of a step that has some."""

    spans: Ints
    slots: Ints
    firsts: Ints
    counts: Ints

    @staticmethod
    def of(step: Step, wanted: Ints) -> "_Ranges":
        """`wanted` is [slots, (first position, end)]."""
        firsts = np.maximum(step.starts, wanted[step.slots, 0])
        counts = np.minimum(step.starts + step.counts, wanted[step.slots, 1]) - firsts
        spans = np.flatnonzero(counts > 0).astype(np.int32)
        return _Ranges(spans, step.slots[spans], firsts[spans], counts[spans])

    def behind(self, step: Step) -> Ints:
        """How far each range starts before its span's last position."""
        behind: Ints = (step.starts + step.counts - 1)[self.spans] - self.firsts
        return behind

    def rows(self, step: Step, states: States) -> Ints:
        return ragged_range(states.rows[self.spans] - self.behind(step), self.counts)


@dataclass
class Reads:
    scored: _Ranges
    """The positions that predict the tokens to score."""
    shown: _Ranges
    needs_all_rows: bool


class Reader:
    def __init__(self, backend: Backend, scorer: Scorer, num_slots: int, vocabulary: int) -> None:
        self._backend, self._scorer = backend, scorer
        self._slice_rows = max(SLICE_LOGITS // vocabulary, 1)
        self._scored, self._shown = np.zeros((2, num_slots, 2), np.int32)
        self._until = np.zeros(num_slots, np.int32)
        self._tokens: dict[int, Ints] = {}

    def admit(self, admission: Admission) -> None:
        slot, extras = admission.slot, admission.extras
        scored = shown = 0, 0
        if extras.HasField("prompt_logprobs_start"):
            scored = min(extras.prompt_logprobs_start - 1, _NO_END), extras.prompt_length - 1
            self._tokens[slot] = unpack(extras.tokens)
        if extras.HasField("hidden_states_start"):
            shown = min(extras.hidden_states_start, _NO_END), _NO_END
        self._scored[slot], self._shown[slot] = scored, shown
        self._until[slot] = max(scored[1], shown[1])

    def find(self, step: Step) -> Reads | None:
        if not (self._until[step.slots] > step.starts).any():
            return None
        scored, shown = _Ranges.of(step, self._scored), _Ranges.of(step, self._shown)
        return Reads(scored, shown, bool(scored.behind(step).any() or shown.behind(step).any()))

    def read(self, step: Step, reads: Reads, states: States) -> list[Delivery]:
        kinds = (reads.scored, self._score), (reads.shown, self._show)
        return [
            read(step, some, some.rows(step, states), states)
            for some, read in kinds
            if len(some.spans)
        ]

    def _score(self, step: Step, ranges: _Ranges, rows: Ints, states: States) -> Delivery:
        parts = np.array([ranges.slots, ranges.firsts + 1, ranges.counts]).T.tolist()
        tokens = np.concatenate([self._tokens[slot][at:][:count] for slot, at, count in parts])
        indices, targets = upload(np.array([rows, tokens]), states.hidden.device)
        slots, spans = ranges.slots.repeat(ranges.counts), ranges.spans.repeat(ranges.counts)
        slices = []
        for begin in range(0, len(rows), self._slice_rows):
            cut = slice(begin, begin + self._slice_rows)
            adapters = None if step.adapters is None else step.adapters[spans[cut]]
            logits = self._backend.logits(states.hidden[indices[cut]], adapters)
            slices.append(self._scorer.score(logits, targets[cut], slots[cut]))
            del logits

        def deliver(result: Result) -> None:
            entries = chain.from_iterable(slices)
            for slot, start, count in parts:
                logprobs = result.readouts.add(id=slot, start=start).prompt_logprobs
                for entry in islice(entries, count):
                    logprobs.add(**entry)

        return deliver

    def _show(self, step: Step, ranges: _Ranges, rows: Ints, states: States) -> Delivery:
        hidden = download(states.hidden[upload(rows, states.hidden.device)].float())

        def deliver(result: Result) -> None:
            parts = hidden.split(ranges.counts.tolist())
            for slot, start, part in zip(ranges.slots, ranges.firsts, parts, strict=True):
                result.readouts.add(id=slot, start=start, hidden_states=part.numpy().tobytes())

        return deliver
