"""OpenAI's completion routes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiohttp import web

from radixmesh.services.gateway import http_io
from radixmesh.services.gateway.gateway import Gateway
from radixmesh.services.gateway.generation import Generation, Logprob, Output
from radixmesh.services.gateway.openai_requests import (
    CommonBody,
    StreamOptions,
    parse_chat,
    parse_completion,
)
from radixmesh.services.gateway.request import Draft

Json = dict[str, object]


@dataclass(frozen=True)
class Dialect:
    """How completions and chat completions differ."""

    parse: Callable[[dict[str, Any]], tuple[CommonBody, Draft]]
    id_prefix: str
    whole_object: str
    chunk_object: str
    whole: Callable[[Output], Json]
    chunk: Callable[[Output], Json]
    logprobs: Callable[[Sequence[Logprob]], Json]


class Answer:
    def __init__(
        self, dialect: Dialect, body: CommonBody, generation: Generation, model: str
    ) -> None:
        self._dialect = dialect
        self._generation = generation
        self._options = body.stream_options or StreamOptions()
        self._head = {
            "id": body.rid or dialect.id_prefix + generation.request_id,
            "object": dialect.chunk_object if body.stream else dialect.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, output: Output) -> Json:
        choice = self._choice(self._dialect.whole(output), output)
        return {**self._head, "choices": [choice], "usage": self._usage(output)}

    def events(self, output: Output) -> bytes:
        if output.offset and not (output.text or output.logprobs or output.finish):
            return b""
        chunk = {**self._head, "choices": [self._choice(self._dialect.chunk(output), output)]}
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._usage(output)
        elif self._options.include_usage:
            chunk["usage"] = None
        events = http_io.event(chunk)
        if output.finish and self._options.include_usage:
            events += http_io.event({**self._head, "choices": [], "usage": self._usage(output)})
        return events

    def _choice(self, content: Json, output: Output) -> Json:
        logprobs = self._dialect.logprobs(output.logprobs) if output.logprobs else None
        choice = {"index": 0, **content, "logprobs": logprobs, "finish_reason": None}
        if finish := output.finish:
            choice.update(finish_reason=finish.reason, matched_stop=finish.matched)
        return choice

    def _usage(self, output: Output) -> Json:
        generation = self._generation
        return {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": output.end,
            "total_tokens": generation.prompt_tokens + output.end,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        }


def _text(output: Output) -> Json:
    return {"text": output.text}


def _message(output: Output) -> Json:
    return {"message": {"role": "assistant", "content": output.text, "refusal": None}}


def _delta(output: Output) -> Json:
    role = {} if output.offset else {"role": "assistant"}
    return {"delta": {**role, "content": output.text}}


def _completion_logprobs(tokens: Sequence[Logprob]) -> Json:
    return {
        "tokens": [token.token for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [_alternatives(token) for token in tokens],
        "text_offset": [token.text_offset for token in tokens],
    }


def _alternatives(token: Logprob) -> dict[str, float]:
    """The sampled token is always among them. Of two that read alike, the likelier stays."""
    found: dict[str, float] = {}
    for other in *token.top, token:
        found.setdefault(other.token, other.logprob)
    return found


def _chat_logprobs(tokens: Sequence[Logprob]) -> Json:
    def entry(token: Logprob) -> Json:
        return {"token": token.token, "logprob": token.logprob, "bytes": list(token.piece)}

    content = [entry(token) | {"top_logprobs": [*map(entry, token.top)]} for token in tokens]
    return {"content": content, "refusal": None}


_COMPLETIONS = Dialect(
    parse=parse_completion,
    id_prefix="cmpl-",
    whole_object="text_completion",
    chunk_object="text_completion",
    whole=_text,
    chunk=_text,
    logprobs=_completion_logprobs,
)
_CHAT = Dialect(
    parse=parse_chat,
    id_prefix="chatcmpl-",
    whole_object="chat.completion",
    chunk_object="chat.completion.chunk",
    whole=_message,
    chunk=_delta,
    logprobs=_chat_logprobs,
)


def routes(gateway: Gateway) -> http_io.Routes:
    return {
        "/v1/completions": {"POST": partial(_complete, gateway, _COMPLETIONS)},
        "/v1/chat/completions": {"POST": partial(_complete, gateway, _CHAT)},
    }


async def _complete(
    gateway: Gateway, dialect: Dialect, request: web.BaseRequest
) -> web.StreamResponse:
    body, draft = dialect.parse(await http_io.read_object(request))
    with gateway.stream(draft) as stream:
        answer = Answer(dialect, body, stream.generation, gateway.model.name)
        if body.stream:
            return await http_io.send_events(request, stream, answer.events)
        return http_io.json_response(answer.whole(await stream.whole()))
