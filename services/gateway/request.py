"""The one place where a request gets its defaults and is checked, whatever its protocol."""

import hashlib
import random
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from radixmesh.mesh.v1.common_pb2 import Hello, Sampling
from radixmesh.mesh.v1.detokenizer_pb2 import TextSequence
from radixmesh.mesh.v1.tokenizer_pb2 import Conversation, EncodeRequest
from radixmesh.services.gateway import limits
from radixmesh.services.gateway.errors import ApiError, Reason, invalid, unsupported
from radixmesh.settings import Settings

_GREEDY_BELOW = 1e-5
"""Dividing logits by a smaller temperature could overflow, and would pick the same token."""


class Chat(msgspec.Struct):
    messages: list[dict[str, str]]
    template_args: dict[str, Any] | None = None
    continue_final_message: bool = False


Prompt = str | Chat | bytes
"""Bytes are an array of token ids."""


class Draft(msgspec.Struct, kw_only=True):
    """A request as a protocol received it. None is unset."""

    names: Mapping[str, str]
    """What the protocol calls those of the fields below that it spells differently."""
    chunks_per_second: int
    prompt: Prompt
    request_id: str | None = None
    model: str | None = None
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    max_tokens: int | None = None
    default_max_tokens: int | None = None
    """For a wire format that prescribes one. Unlike max_tokens, it shrinks to fit the context."""
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop: bool = False
    top_logprobs: int | None = None
    """Set, even to 0, to get logprobs."""
    skip_text: bool = False
    keep_special_tokens: bool = False
    cache_salt: str = ""
    seconds_left: float | None = None

    def name(self, field: str) -> str:
        return self.names.get(field, field)

    def invalid(self, field: str, complaint: str) -> ApiError:
        return invalid(self.name(field), complaint)


class ServedModel:
    """What checking a request needs of a replica's greeting, as plain values."""

    def __init__(self, hello: Hello, settings: Settings) -> None:
        self.hello = hello
        model = hello.model
        self.name = settings.served_model_name or model.path
        self.weights_id = model.weights_id
        self.vocab_size = model.vocab_size
        self.end_token_ids = list(model.end_token_ids)
        self.pool_tokens = hello.capacity.num_pages * hello.capacity.page_size
        self.max_length = min(model.context_length, self.pool_tokens)
        """Of one sequence's prompt and output."""
        defaults = model.default_sampling
        if settings.sampling_defaults == "openai":
            defaults = Sampling(temperature=1, top_p=1)
        self.temperature = defaults.temperature
        self.top_p = defaults.top_p
        self.top_k = defaults.top_k
        self._unsalted_key = self._digest("")

    def cache_key(self, salt: str) -> bytes:
        return self._digest(salt) if salt else self._unsalted_key

    def _digest(self, salt: str) -> bytes:
        return hashlib.sha256(msgspec.json.encode([self.weights_id, salt])).digest()[:16]

    def too_long(self, size: str, param: str) -> ApiError:
        bound = "KV pool" if self.max_length < self.hello.model.context_length else "context"
        message = f"{size}, but the {bound} holds {self.max_length} tokens of prompt and output"
        return ApiError(Reason.CONTEXT_LENGTH_EXCEEDED, message, param)


def pack_ids(ids: Sequence[object], param: str) -> bytes:
    try:
        return struct.pack(f"<{len(ids)}i", *ids)
    except struct.error:
        raise invalid(param, "must hold only token ids of the vocabulary") from None


def validate(draft: Draft, model: ServedModel) -> TextSequence:
    """The order for the replica, all but its prompt: `set_prompt` completes it."""
    if draft.model and draft.model != model.name:
        message = f"this server has the model {model.name!r}, not {draft.model!r}"
        raise ApiError(Reason.MODEL_NOT_FOUND, message, "model")
    if draft.n is not None and draft.n != 1:
        raise unsupported("n", f"it must be 1, not {draft.n}; send one request for each choice")
    for field, text in ("request_id", draft.request_id), ("cache_salt", draft.cache_salt):
        if text and len(text) > limits.NAME_CHARACTERS:
            raise draft.invalid(field, f"must have at most {limits.NAME_CHARACTERS} characters")
    if draft.max_tokens is not None and draft.max_tokens < 1:
        raise draft.invalid("max_tokens", f"must be at least 1, not {draft.max_tokens}")

    order = TextSequence()
    sequence, options = order.sequence, order.options
    sequence.cache_key = model.cache_key(draft.cache_salt)
    _set_sampling(sequence.sampling, draft, model)
    _set_stops(order, draft, model)
    options.chunks_per_second = draft.chunks_per_second
    if draft.skip_text:
        options.skip_text = True
    if draft.keep_special_tokens:
        options.keep_special_tokens = True
    return order


def set_prompt(order: TextSequence, ids: bytes, draft: Draft, model: ServedModel) -> None:
    count = len(ids) // 4
    if not count:
        raise draft.invalid("prompt", "is empty: it needs at least one token")
    order.sequence.max_tokens = output_limit(count, draft, model)
    # Read as unsigned, a negative id is a very large one.
    unsigned = np.frombuffer(ids, "<u4")
    if unsigned[worst := unsigned.argmax()] >= model.vocab_size:
        raise _unknown_token("prompt", int(unsigned.view("<i4")[worst]), draft, model)
    order.sequence.prompt = ids


def output_limit(prompt_tokens: int, draft: Draft, model: ServedModel) -> int:
    room = model.max_length - prompt_tokens
    if room < 1:
        raise model.too_long(f"the prompt has {prompt_tokens} tokens", draft.name("prompt"))
    if draft.max_tokens is None:
        return min(room, draft.default_max_tokens or room)
    if draft.max_tokens > room:
        name = draft.name("max_tokens")
        size = f"the prompt has {prompt_tokens} tokens and {name} is {draft.max_tokens}"
        raise model.too_long(size, name)
    return draft.max_tokens


def encode_request(prompt: str | Chat, draft: Draft, model: ServedModel) -> EncodeRequest:
    """The call to the tokenizer for a prompt that is not ids."""
    if isinstance(prompt, str):
        request = EncodeRequest(text=prompt, max_tokens=model.max_length)
        size = len(prompt.encode())
    else:
        conversation = _conversation(prompt, draft)
        request = EncodeRequest(conversation=conversation, max_tokens=model.max_length)
        size = len(conversation.messages_json)
    if size > limits.PROMPT_BYTES_PER_TOKEN * model.max_length:
        raise model.too_long(f"the prompt has {size} bytes", draft.name("prompt"))
    return request


def _conversation(chat: Chat, draft: Draft) -> Conversation:
    if not 1 <= len(chat.messages) <= limits.MESSAGES:
        raise invalid("messages", f"must have 1 to {limits.MESSAGES} entries")
    if not all(0 < len(message["role"]) <= limits.NAME_CHARACTERS for message in chat.messages):
        raise invalid("messages", f"must each have a role of 1 to {limits.NAME_CHARACTERS} letters")
    level: list[Any] = [chat.template_args or {}]
    for _ in range(limits.TEMPLATE_ARGS_DEPTH):
        groups = (value.values() if isinstance(value, dict) else value for value in level)
        level = [value for group in groups for value in group if isinstance(value, dict | list)]
    if level:
        raise draft.invalid("template_args", f"may nest {limits.TEMPLATE_ARGS_DEPTH} levels deep")
    template_args = msgspec.json.encode(chat.template_args or {})
    if len(template_args) > limits.TEMPLATE_ARGS_BYTES:
        raise draft.invalid("template_args", f"may have {limits.TEMPLATE_ARGS_BYTES} bytes")
    return Conversation(
        messages_json=msgspec.json.encode(chat.messages),
        template_args_json=template_args,
        continue_final_message=chat.continue_final_message,
    )


def _set_sampling(sampling: Sampling, draft: Draft, model: ServedModel) -> None:
    temperature = model.temperature if draft.temperature is None else draft.temperature
    top_p = model.top_p if draft.top_p is None else draft.top_p
    top_k = model.top_k if draft.top_k is None else draft.top_k
    seed = random.getrandbits(53) if draft.seed is None else draft.seed
    # Each check says what is allowed, so that NaN fails it.
    if not 0 <= temperature <= limits.TEMPERATURE:
        complaint = f"must be from 0 to {limits.TEMPERATURE:g}, not {temperature}"
        raise draft.invalid("temperature", complaint)
    if not 0 <= top_p <= 1:
        raise draft.invalid("top_p", f"must be from 0 to 1, not {top_p}")
    if top_k < -1:
        raise draft.invalid("top_k", f"must be at least -1, not {top_k}")
    if not -(1 << 63) <= seed < 1 << 64:
        raise draft.invalid("seed", "must fit in 64 bits")
    if temperature >= _GREEDY_BELOW and top_p >= 1e-30:
        sampling.temperature = temperature
        sampling.top_p = top_p
        sampling.top_k = top_k if 0 < top_k < model.vocab_size else 0
    else:
        sampling.top_p = 1
    sampling.seed = seed % (1 << 64)
    if draft.top_logprobs is not None:
        if not 0 <= draft.top_logprobs <= limits.TOP_LOGPROBS:
            complaint = f"must be from 0 to {limits.TOP_LOGPROBS}, not {draft.top_logprobs}"
            raise draft.invalid("top_logprobs", complaint)
        sampling.top_logprobs = draft.top_logprobs


def _set_stops(order: TextSequence, draft: Draft, model: ServedModel) -> None:
    if draft.stop:
        if len(draft.stop) > limits.STOP_STRINGS:
            raise draft.invalid("stop", f"may have at most {limits.STOP_STRINGS} strings")
        if not all(0 < len(stop) <= limits.STOP_STRING_CHARACTERS for stop in draft.stop):
            complaint = f"must hold strings of 1 to {limits.STOP_STRING_CHARACTERS} characters"
            raise draft.invalid("stop", complaint)
        order.options.stop_strings.extend(draft.stop)
    if draft.stop_token_ids:
        if len(draft.stop_token_ids) > limits.STOP_TOKEN_IDS:
            raise draft.invalid("stop_token_ids", f"may have at most {limits.STOP_TOKEN_IDS} ids")
        for token_id in draft.stop_token_ids:
            if not 0 <= token_id < model.vocab_size:
                raise _unknown_token("stop_token_ids", token_id, draft, model)
        order.sequence.stop_token_ids.extend(draft.stop_token_ids)
    if not draft.ignore_eos:
        order.sequence.stop_token_ids.extend(model.end_token_ids)
    if draft.include_stop:
        order.options.include_stop = True


def _unknown_token(field: str, token_id: int, draft: Draft, model: ServedModel) -> ApiError:
    complaint = f"has the token id {token_id}, but ids go from 0 to {model.vocab_size - 1}"
    return draft.invalid(field, complaint)
