"""A step of a model that generates: the forward pass, readouts, rules and the draw."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from radixmesh.mesh.v1.worker_pb2 import Admission, Result
from radixmesh.services.worker.backends import Backend, Sampled, Scores, States
from radixmesh.services.worker.logprobs import Scorer
from radixmesh.services.worker.readouts import Reader
from radixmesh.services.worker.rules import RULES, Draws, Rule
from radixmesh.services.worker.slots import Step
from radixmesh.services.worker.tap import Tap
from radixmesh.services.worker.transfers import Delivery, download, upload


class Generator:
    """A step in which no sequence asks for more than tokens launches only the backend's work."""

    def __init__(
        self, backend: Backend, num_slots: int, vocabulary: int, device: torch.device
    ) -> None:
        self.backend = backend
        self._scorer = Scorer(num_slots)
        self._scored = np.zeros(num_slots, np.bool_)
        self._reader = Reader(backend, self._scorer, num_slots, vocabulary)
        self._rules = [rule(num_slots, vocabulary, device) for rule in RULES]
        # Each rule applies to a slot's draws below this position.
        self._until = np.zeros((num_slots, len(RULES)), np.int32)
        self._has_extras = np.zeros(num_slots, np.bool_)

    def admit(self, admission: Admission) -> None:
        slot, has_extras = admission.slot, admission.HasField("extras")
        self._scored[slot] = scored = admission.sampling.HasField("top_logprobs")
        if scored or has_extras:
            self._scorer.admit(admission)
        # Admitting a sequence with none clears what the slot's last one had.
        if has_extras or self._has_extras[slot]:
            self._has_extras[slot] = has_extras
            self._reader.admit(admission)
            self._until[slot] = [rule.admit(admission) for rule in self._rules]

    def run(self, step: Step) -> list[Delivery]:
        has_extras = np.count_nonzero(self._has_extras.take(step.slots))
        reads = self._reader.find(step) if has_extras else None
        tap = Tap(step) if step.embeddings or (reads and reads.needs_all_rows) else None
        states = self.backend.forward(step, tap.wrap if tap else None)
        sampled = (self._sample_by_rules if has_extras else self.backend.sample)(step, states)
        tokens = download(sampled.tokens)

        def deliver_tokens(result: Result) -> None:
            result.counts = step.samples.astype("<i4").tobytes()
            result.tokens = tokens.numpy()[states.rows[step.samples]].tobytes()

        deliveries: list[Delivery] = [deliver_tokens]
        if np.count_nonzero(scored := self._scored.take(step.slots) & step.samples):
            rows = upload(states.rows[scored], sampled.logits.device)
            entries = self._scorer.score(
                sampled.logits[rows], sampled.tokens[rows], step.slots[scored]
            )

            def deliver_logprobs(result: Result) -> None:
                for entry in entries:
                    result.logprobs.add(**entry)

            deliveries.append(deliver_logprobs)
        if reads:
            deliveries += self._reader.read(step, reads, tap.states if tap else states)
        return deliveries

    def _sample_by_rules(self, step: Step, states: States) -> Sampled:
        positions = step.starts + step.counts
        applies = (positions < self._until[step.slots].T) & step.samples
        due = [
            (rule, Draws(states.rows[spans], step.slots[spans], positions[spans]))
            for rule, spans in zip(self._rules, applies, strict=True)
            if spans.any()
        ]
        sampled = self.backend.sample(step, states, partial(_edit, due) if due else None)
        for rule, _ in due:
            rule.note(sampled.tokens)
        return sampled


def _edit(due: list[tuple[Rule, Draws]], logits: Tensor) -> Scores:
    # In half precision, a small penalty would round to nothing.
    scores = Scores(logits.to(torch.float32, copy=True))
    for rule, draws in due:
        rule.apply(scores, draws)
    return scores
