"""A sequence as the scheduler keeps it, and the client that hears about it."""

from __future__ import annotations

import math
from array import array

import numpy as np

from radixmesh.mesh.v1 import scheduler_pb2 as pb
from radixmesh.mesh.v1.common_pb2 import Capacity, ModelInfo
from radixmesh.services.scheduler.radix_tree import TOKEN_BYTES

MAX_TOP_LOGPROBS = 20


class ProtocolError(Exception):
    """A client or the worker sent something that its link does not allow."""


class Client:
    """One link's live sequences, and what it has not been told yet."""

    __slots__ = ("ids", "progress", "sequences", "tokens")

    def __init__(self) -> None:
        self.sequences: dict[int, Sequence] = {}
        # Lists take a token faster than a message does.
        self.ids: list[int] = []
        self.tokens: list[int] = []
        self.progress = pb.Progress()

    def take_progress(self) -> pb.Progress | None:
        progress = self.progress
        if not self.ids and not progress.ended:
            return None
        progress.sequence_ids.extend(self.ids)
        progress.token_ids.extend(self.tokens)
        self.ids, self.tokens, self.progress = [], [], pb.Progress()
        return progress


class Sequence:
    """Its tokens are its whole state; a slot and pages only save recomputing them."""

    __slots__ = (
        "advance_span",
        "cache_key",
        "cached_tokens",
        "client",
        "ended",
        "id",
        "limit",
        "planned",
        "preemptions",
        "prompt_length",
        "room",
        "sampling",
        "slot",
        "started",
        "stop_ids",
        "tokens",
        "wants_logprobs",
    )

    def __init__(self, client: Client, order: pb.Sequence) -> None:
        self.client = client
        self.id = order.id
        # The prompt and the confirmed output.
        self.tokens = array("i", order.prompt)
        self.prompt_length = len(self.tokens)
        self.tokens.frombytes(order.output)
        self.limit = self.prompt_length + order.max_tokens
        self.stop_ids = frozenset(order.stop_token_ids)
        self.cache_key = order.cache_key
        self.sampling = order.sampling
        self.wants_logprobs = self.sampling.HasField("top_logprobs")
        self.cached_tokens = 0
        self.preemptions = 0
        self.started = False
        self.ended = False
        # The rest has a meaning only while the sequence holds a slot.
        self.slot = 0
        self.advance_span = b""
        # Positions that have KV once the steps in flight have run, at most.
        self.planned = 0
        # Positions that its pages can hold.
        self.room = 0


def find_fault(order: pb.Sequence, model: ModelInfo, capacity: Capacity) -> str | None:
    """Why `order` can never run. The worker trusts what passes here."""
    prompt, output, sampling = order.prompt, order.output, order.sampling
    if not prompt or len(prompt) % TOKEN_BYTES or len(output) % TOKEN_BYTES:
        return "the prompt needs at least one token, and prompt and output must be int32 arrays"
    if order.max_tokens <= len(output) // TOKEN_BYTES:
        return f"max_tokens is {order.max_tokens}, which leaves no token to generate"
    length = len(prompt) // TOKEN_BYTES + order.max_tokens
    if length > model.context_length:
        return f"prompt plus max_tokens is {length}; the context holds {model.context_length}"
    if length > (pool := capacity.num_pages * capacity.page_size):
        return f"prompt plus max_tokens is {length}; the KV pool holds {pool}"
    # Read as unsigned, a negative id is too large as well.
    ids = np.frombuffer(prompt + output, dtype="<u4")
    if ids[ids.argmax()] >= model.vocab_size:
        return f"token ids must be from 0 to {model.vocab_size - 1}"
    if not 0 <= sampling.temperature < math.inf:
        return "temperature must be finite and at least 0"
    if not 0 <= sampling.top_p <= 1:
        return "top_p must be from 0 to 1"
    if sampling.top_logprobs > MAX_TOP_LOGPROBS:
        return f"top_logprobs must be at most {MAX_TOP_LOGPROBS}"
    if math.isnan(order.seconds_left):
        return "seconds_left must be a number"
    return None
