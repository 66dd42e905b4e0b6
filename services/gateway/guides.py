"""A draft's constraint, thinking budget, n-gram ban and processors, as its sequence's guide."""

from collections.abc import Awaitable, Callable

from radixmesh.arrays import pack
from radixmesh.mesh.v1 import scheduler_pb2
from radixmesh.mesh.v1.common_pb2 import Guide, Thinking
from radixmesh.mesh.v1.tokenizer_pb2 import EncodeRequest, EncodeResponse
from radixmesh.services.gateway import limits
from radixmesh.services.gateway.draft import Chat, Constraint, Draft
from radixmesh.services.gateway.errors import ApiError, invalid, unsupported
from radixmesh.services.gateway.model import ServedModel
from radixmesh.services.gateway.prompts import json_object
from radixmesh.services.gateway.tokenizer import GRAMMAR, TokenizerPool


def check_guide(guide: Guide, draft: Draft, model: ServedModel) -> None:
    """Also sets what needs no tokenizer."""
    if constraint := draft.constraint:
        _check_constraint(constraint, model)
    if (budget := draft.thinking_budget) is not None and not 0 <= budget < 1 << 31:
        raise draft.invalid("thinking_budget", f"must be from 0 to 2^31 - 1, not {budget}")
    if rule := draft.no_repeat_ngram:
        if not (0 < rule.size <= limits.NGRAM_TOKENS and 0 < rule.window <= limits.NGRAM_WINDOW):
            wanted = f"1 to {limits.NGRAM_TOKENS}, and a window of 1 to {limits.NGRAM_WINDOW}"
            raise draft.invalid("no_repeat_ngram", f"needs a size of {wanted}")
        if len(rule.allowed_ids) > limits.CHOSEN_IDS:
            raise draft.invalid("no_repeat_ngram", f"may allow {limits.CHOSEN_IDS} token ids")
        guide.no_repeat.size, guide.no_repeat.window = rule.size, rule.window
        guide.no_repeat.allowed_ids.extend(t for t in rule.allowed_ids if 0 <= t < model.vocab_size)
    if len(draft.processors) > limits.PROCESSORS:
        raise draft.invalid("processors", f"may have {limits.PROCESSORS} entries")
    for each in draft.processors:
        if each.name not in model.info.processors:
            known = ", ".join(model.info.processors) or "none"
            complaint = f"must name a processor that is installed ({known}), and never holds code"
            raise draft.invalid("processors", complaint)
        if len(each.params_json) > limits.PROCESSOR_BYTES:
            raise draft.invalid("processors", f"takes {limits.PROCESSOR_BYTES} bytes of parameters")
        json_object(each.params_json, draft.name("processors"))
        guide.processors.add(name=each.name, params_json=each.params_json)


async def encode_with_grammar(
    encode: Callable[[], Awaitable[EncodeResponse]] | None, tokenizer: TokenizerPool, draft: Draft
) -> EncodeResponse:
    """A prompt of ids has no `encode`, and so needs a call for its grammar alone."""
    constraint = draft.constraint
    try:
        encoded = await encode() if encode else EncodeResponse()
        if constraint and not encoded.grammar:
            setattr((question := EncodeRequest()).constraint, constraint.kind, constraint.text)
            encoded.grammar = (await tokenizer.encode(question, GRAMMAR)).grammar
    except ApiError as error:
        if error.param != GRAMMAR:
            raise
        param = constraint.param if constraint else draft.name("tools")
        raise ApiError(error.reason, f"{param}: {error.message}", param) from None
    if constraint and constraint.kind != "structural_tag":
        del encoded.stop_strings[:]  # what ends a turn elsewhere would cut the answer short
    return encoded


def set_grammar(
    sequence: scheduler_pb2.Sequence, grammar: str, draft: Draft, model: ServedModel
) -> None:
    sequence.guide.grammar = grammar
    if draft.ignore_eos:  # but a grammar that is complete has nothing to go on with
        sequence.guide.ignore_eos = True
        sequence.stop_token_ids.extend(model.end_token_ids)


def set_budget(sequence: scheduler_pb2.Sequence, thinking: Thinking, draft: Draft) -> None:
    """Once the sequence has its prompt."""
    if not thinking.end_ids:
        advice = "the model does not reason, or the server needs --reasoning-parser"
        raise unsupported(draft.name("thinking_budget"), advice)
    guide, prompt = sequence.guide, sequence.prompt
    guide.thinking.CopyFrom(thinking)
    guide.thinking_budget = draft.thinking_budget or 0
    if not isinstance(draft.prompt, Chat):
        start, end = pack(thinking.start_ids), pack(thinking.end_ids)
        guide.thinking.open = prompt.rfind(start) > prompt.rfind(end)


def _check_constraint(constraint: Constraint, model: ServedModel) -> None:
    if cause := model.info.no_grammars:
        raise unsupported(constraint.param, f"this model's output cannot be constrained: {cause}")
    if len(constraint.text.encode()) > limits.CONSTRAINT_BYTES:
        raise invalid(constraint.param, f"may have {limits.CONSTRAINT_BYTES} bytes")
    if constraint.kind == "choices" and constraint.text == "[]":
        raise invalid(constraint.param, "needs at least one text")
