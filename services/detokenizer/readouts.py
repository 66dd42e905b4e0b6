"""What a sequence gets besides tokens and text: logprobs, hidden states and pooled results."""

from collections.abc import Sequence

from radixmesh.arrays import unpack
from radixmesh.mesh.v1 import scheduler_pb2
from radixmesh.mesh.v1.common_pb2 import Readout, TokenLogprobs
from radixmesh.mesh.v1.detokenizer_pb2 import ScoredToken, TextChunk

_LOWEST_LOGPROB = -9999.0


class Scorer:
    """Gives logprobs the pieces of their tokens."""

    def __init__(self, pieces: Sequence[bytes], chosen_ids: Sequence[int]) -> None:
        self._pieces = pieces
        self._chosen_ids = chosen_ids

    def score(self, token_id: int, logprobs: TokenLogprobs, text_offset: int = 0) -> ScoredToken:
        pieces = self._pieces
        scored = ScoredToken(
            id=token_id,
            piece=pieces[token_id],
            logprob=_finite(logprobs.logprob),
            text_offset=text_offset,
        )
        for other, logprob in zip(logprobs.top_ids, logprobs.top_logprobs, strict=True):
            scored.top.add(id=other, piece=pieces[other], logprob=_finite(logprob))
        for other, logprob in zip(self._chosen_ids, logprobs.chosen_logprobs, strict=True):
            scored.chosen.add(id=other, piece=pieces[other], logprob=_finite(logprob))
        return scored


class Readouts:
    """Those of one sequence that no chunk has carried yet."""

    def __init__(
        self, sequence: scheduler_pb2.Sequence, pieces: Sequence[bytes], hidden_size: int
    ) -> None:
        self._prompt = unpack(sequence.prompt)
        self._scorer = Scorer(pieces, sequence.sampling.chosen_ids[:])
        self._chunk = TextChunk()
        if 0 < (start := sequence.prompt_logprobs_start) <= len(self._prompt):
            self._chunk.unscored_piece = pieces[self._prompt[start - 1]]
        self._states = bytearray()
        self._state_bytes = 4 * hidden_size
        known = len(self._prompt) + len(sequence.output) // 4
        self._states_before_next = known - 1 - sequence.hidden_states_start
        """Those that precede the one from which the next token is drawn."""

    def add(self, readout: Readout) -> None:
        ids = self._prompt[readout.start : readout.start + len(readout.prompt_logprobs)].tolist()
        self._chunk.prompt_logprobs.extend(map(self._scorer.score, ids, readout.prompt_logprobs))
        self._states += readout.hidden_states
        self._chunk.pooled += readout.pooled

    def write(self, chunk: TextChunk) -> None:
        """Complete a chunk that has its tokens and its end."""
        chunk.MergeFrom(self._chunk)
        self._chunk = TextChunk()
        if chunk.token_ids:
            size = (self._states_before_next + len(chunk.token_ids)) * self._state_bytes
            chunk.hidden_states = bytes(self._states[:size])
            del self._states[:size]
            self._states_before_next = 0
        elif chunk.HasField("ended"):
            chunk.hidden_states = bytes(self._states)


def _finite(logprob: float) -> float:
    """JSON has no infinity or NaN."""
    return min(logprob, 0.0) if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
