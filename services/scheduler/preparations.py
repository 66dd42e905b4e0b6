"""Sequences with guides, which the worker must make ready before they may wait for a slot."""

from itertools import count

from radixmesh.mesh.v1 import scheduler_pb2 as pb
from radixmesh.mesh.v1.worker_pb2 import Plans, Prepared
from radixmesh.services.scheduler.sequence import ProtocolError, Sequence


class Preparations:
    def __init__(self) -> None:
        self.frames: list[Plans] = []
        """What the worker has not been told yet."""
        self.pending: dict[int, tuple[Sequence, int]] = {}
        """By guide id, with its interruptions. One that has ended stays until it is answered."""
        self.ids = count(1)
        """Adapters take theirs from here, too."""

    def begin(self, sequence: Sequence, order: pb.Sequence) -> None:
        frame, guide = Plans(), order.guide
        reads_prompt = guide.HasField("no_repeat") or guide.processors
        preparation = frame.preparations.add(
            id=next(self.ids),
            guide=guide,
            prompt=order.prompt if reads_prompt and not order.prompt_embeddings else b"",
            output=order.output,
            min_tokens=order.min_tokens,
            stop_token_ids=order.stop_token_ids,
        )
        self.pending[preparation.id] = sequence, order.interruptions
        self.frames.append(frame)

    def finish(self, prepared: Prepared) -> tuple[Sequence, int]:
        if prepared.id not in self.pending:
            raise ProtocolError(f"the worker prepared guide {prepared.id}, which was not asked for")
        sequence, interruptions = self.pending.pop(prepared.id)
        sequence.guide_id, sequence.forced_before = prepared.id, prepared.forced_tokens
        if sequence.ended:
            self.forget([prepared.id])
        return sequence, interruptions

    def forget(self, guide_ids: list[int]) -> None:
        self.frames.append(Plans(forgotten=guide_ids))
