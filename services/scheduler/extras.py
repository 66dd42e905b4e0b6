"""What only some sequences have: rules for their draws, readouts and input embeddings."""

from __future__ import annotations

import hashlib
from array import array

from radixmesh.mesh.v1 import scheduler_pb2 as pb
from radixmesh.mesh.v1 import worker_pb2
from radixmesh.mesh.v1.common_pb2 import Capacity, ModelInfo, Readout
from radixmesh.prefixes import scope
from radixmesh.services.scheduler.radix_tree import TOKEN_BYTES

STEP_PAYLOAD_BYTES = 16 << 20
"""About the most that a step's fed tokens bring to the links, as embeddings and readouts."""

STEP_LOGPROBS = 16_384
"""About the most prompt logprobs of a step, with alternatives: the detokenizer handles each."""

_FLOAT_BYTES = 4


def needs_extras(order: pb.Sequence) -> bool:
    sampling = order.sampling
    return bool(
        not order.max_tokens
        or order.min_tokens
        or order.HasField("prompt_logprobs_start")
        or order.HasField("hidden_states_start")
        or order.prompt_embeddings
        or sampling.min_p
        or sampling.logit_bias
        or sampling.frequency_penalty
        or sampling.presence_penalty
        or sampling.repetition_penalty not in (0, 1)
    )


class Extras:
    """Readouts move its starts forward, so that after a preemption nothing is read twice."""

    def __init__(self, order: pb.Sequence, model: ModelInfo, capacity: Capacity) -> None:
        self._wanted = wanted = worker_pb2.Extras(
            prompt_length=len(order.prompt) // TOKEN_BYTES,
            # A grammar may allow nothing but the end, so its guide sees to min_tokens.
            min_tokens=0 if order.min_tokens and order.guide.grammar else order.min_tokens,
            stop_token_ids=order.stop_token_ids,
            second_segment_start=order.second_segment_start,
        )
        self._row_bytes = _FLOAT_BYTES * model.hidden_size
        self._embeddings = order.prompt_embeddings
        self.cache_key = scope(order)
        payload = 0
        if self._embeddings:
            self.cache_key += b"embeddings" + hashlib.sha256(self._embeddings).digest()
            payload += self._row_bytes
        if order.HasField("hidden_states_start"):
            wanted.hidden_states_start = order.hidden_states_start
            payload += self._row_bytes
        if order.HasField("prompt_logprobs_start"):
            wanted.prompt_logprobs_start = order.prompt_logprobs_start
            sampling = order.sampling
            logprobs = 1 + sampling.top_logprobs + len(sampling.chosen_ids)
            payload += logprobs * STEP_PAYLOAD_BYTES // STEP_LOGPROBS
        self.token_cost = max(-(-payload * capacity.max_feed_tokens // STEP_PAYLOAD_BYTES), 1)
        """What each of its fed tokens takes from a step's budget."""

    def reusable(self, positions: int) -> int:
        """How many of the first `positions` may come from the cache: readouts need the rest."""
        wanted = self._wanted
        if 0 < wanted.prompt_logprobs_start < wanted.prompt_length:
            positions = min(positions, wanted.prompt_logprobs_start - 1)
        if wanted.HasField("hidden_states_start"):
            positions = min(positions, wanted.hidden_states_start)
        return positions

    def describe(self, extras: worker_pb2.Extras, tokens: array[int]) -> None:
        extras.CopyFrom(self._wanted)
        if self._embeddings:
            tokens = array("i", (-1,)) * extras.prompt_length + tokens[extras.prompt_length :]
        extras.tokens = tokens.tobytes()

    def embeddings(self, start: int, end: int) -> bytes:
        return self._embeddings[start * self._row_bytes : end * self._row_bytes]

    def note(self, readout: Readout) -> None:
        if count := len(readout.prompt_logprobs):
            self._wanted.prompt_logprobs_start = readout.start + count
        elif size := len(readout.hidden_states):
            self._wanted.hidden_states_start = readout.start + size // self._row_bytes
