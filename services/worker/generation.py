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
        self._ruled = np.zeros(num_slots, np.bool_)

    def admit(self, admission: Admission) -> None:
        slot = admission.slot
        self._scorer.admit(admission)
        self._scored[slot] = admission.sampling.HasField("top_logprobs")
        self._reader.admit(admission)
        self._until[slot] = until = [rule.admit(admission) for rule in self._rules]
        self._ruled[slot] = any(until)

    def run(self, step: Step) -> list[Delivery]:
        reads = self._reader.find(step)
        tap = Tap(step) if step.embeddings or (reads and reads.needs_all_rows) else None
        states = self.backend.forward(step, tap.wrap if tap else None)
        sampled = self._sample(step, states)
        tokens = download(sampled.tokens)

        def deliver_tokens(result: Result) -> None:
            result.counts = step.samples.astype("<i4").tobytes()
            result.tokens = tokens.numpy()[states.rows[step.samples]].tobytes()

        deliveries: list[Delivery] = [deliver_tokens]
        if (scored := self._scored[step.slots] & step.samples).any():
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

    def _sample(self, step: Step, states: States) -> Sampled:
        if not self._ruled[step.slots].any():
            return self.backend.sample(step, states)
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
