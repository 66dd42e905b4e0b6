"""Between the messages of radixmesh.v1 and the gateway's own types."""

import time
from collections.abc import Iterator
from typing import Any

import msgspec
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from radixmesh.services.gateway.errors import ApiError, Reason, invalid
from radixmesh.services.gateway.generation import Generation, Logprob, Output
from radixmesh.services.gateway.request import Chat, Draft, Prompt
from radixmesh.v1 import inference_pb2 as pb

_NAMES = {
    "prompt": "input",
    "temperature": "sampling.temperature",
    "top_p": "sampling.top_p",
    "top_k": "sampling.top_k",
    "max_tokens": "stopping.max_tokens",
    "stop": "stopping.strings",
    "stop_token_ids": "stopping.token_ids",
    "top_logprobs": "logprobs.top_k",
    "template_args": "chat.template_args_json",
}
_FINISH_REASONS = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "cancelled": pb.FINISH_REASON_CANCELLED,
}


def to_draft(
    request: pb.GenerateRequest, chunks_per_second: int, seconds_left: float | None
) -> Draft:
    _refuse_unknown_fields(request)
    sampling, stopping, output = request.sampling, request.stopping, request.output
    return Draft(
        names=_NAMES,
        chunks_per_second=chunks_per_second,
        prompt=_prompt(request),
        request_id=request.request_id,
        model=request.model,
        n=request.n if request.HasField("n") else None,
        temperature=sampling.temperature if sampling.HasField("temperature") else None,
        top_p=sampling.top_p if sampling.HasField("top_p") else None,
        top_k=sampling.top_k if sampling.HasField("top_k") else None,
        seed=sampling.seed if sampling.HasField("seed") else None,
        max_tokens=stopping.max_tokens if stopping.HasField("max_tokens") else None,
        stop=stopping.strings,
        stop_token_ids=stopping.token_ids,
        ignore_eos=stopping.ignore_eos,
        include_stop=stopping.include_stop,
        top_logprobs=request.logprobs.top_k if request.HasField("logprobs") else None,
        skip_text=output.skip_text,
        keep_special_tokens=output.keep_special_tokens,
        cache_salt=request.cache_salt,
        seconds_left=seconds_left,
    )


def write_output(response: pb.GenerateResponse, generation: Generation, output: Output) -> None:
    response.request_id = generation.request_id
    chunk = response.chunks.add(token_offset=output.offset, token_ids=output.token_ids)
    if output.text:
        chunk.deltas.add(text=output.text)
    if output.logprobs:
        chunk.logprobs.extend(map(_logprob, output.logprobs))
    if not output.offset:
        response.started.seed = generation.order.sequence.sampling.seed
        response.started.prompt_tokens = generation.prompt_tokens
    if finish := output.finish:
        chunk.finish.reason = _FINISH_REASONS[finish.reason]
        if isinstance(finish.matched, str):
            chunk.finish.string = finish.matched
        elif finish.matched is not None:
            chunk.finish.token_id = finish.matched
        usage, timings = response.usage, response.timings
        usage.prompt = generation.prompt_tokens
        usage.cached = generation.cached_tokens
        usage.output = output.end
        timings.first_token_seconds = generation.first_token_seconds
        timings.total_seconds = time.monotonic() - generation.accepted_at


def to_error(error: ApiError) -> pb.Error:
    code = error.reason.grpc_status.value[0]
    return pb.Error(code=code, reason=error.code, message=error.message)


def status_details(error: ApiError) -> bytes:
    """A google.rpc.Status with an ErrorInfo and, if it is worth trying again, a RetryInfo."""
    details = {"ErrorInfo": _field(1, error.code.encode()) + _field(2, b"radixmesh")}
    if error.retryable:
        details["RetryInfo"] = _field(1, b"\x08\x01")  # a Duration of one second
    status = bytes([0x08, to_error(error).code]) + _field(2, error.message.encode())
    for name, value in details.items():
        url = f"type.googleapis.com/google.rpc.{name}".encode()
        status += _field(3, _field(1, url) + _field(2, value))
    return status


def refuse_own_unknown_fields(message: Message) -> None:
    if unknown := UnknownFieldSet(message):
        field = f"{message.DESCRIPTOR.name} has field number {unknown[0].field_number}"
        raise ApiError(Reason.UNSUPPORTED_PARAMETER, f"{field}, which this server does not know")


def _field(number: int, data: bytes) -> bytes:
    """A length-delimited protobuf field of less than 16 KiB."""
    size = len(data)
    length = [size] if size < 0x80 else [size & 0x7F | 0x80, size >> 7]
    return bytes([number << 3 | 2, *length]) + data


def _refuse_unknown_fields(request: pb.GenerateRequest) -> None:
    """Sizes tell quickly whether there is one. Only then is it worth searching."""
    data = request.SerializeToString()
    request.DiscardUnknownFields()
    if request.ByteSize() != len(data):
        for message in _walk(pb.GenerateRequest.FromString(data)):
            refuse_own_unknown_fields(message)


def _walk(message: Message) -> Iterator[Message]:
    yield message
    for descriptor, value in message.ListFields():
        if descriptor.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _walk(inner)


def _prompt(request: pb.GenerateRequest) -> Prompt:
    match request.WhichOneof("input"):
        case "tokens":
            # Packed fixed-width ids are our own array format, behind a short header.
            tokens = request.tokens
            data = tokens.SerializeToString()
            return data[len(data) - 4 * len(tokens.ids) :]
        case "text":
            return request.text
        case "chat":
            return _chat(request.chat)
    raise invalid("input", "is missing: set text, tokens or chat")


def _chat(chat: pb.Chat) -> Chat:
    try:
        template_args = msgspec.json.decode(chat.template_args_json or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise invalid(_NAMES["template_args"], f"must be a JSON object: {error}") from None
    messages = [
        {"role": message.role, "content": "".join(part.text for part in message.parts)}
        for message in chat.messages
    ]
    return Chat(messages, template_args, chat.continue_final_message)


def _logprob(token: Logprob) -> pb.TokenLogprob:
    top = map(_logprob, token.top)
    return pb.TokenLogprob(id=token.id, bytes=token.piece, logprob=token.logprob, top=top)
