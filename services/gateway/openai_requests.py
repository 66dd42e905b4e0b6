"""The bodies of OpenAI's completion routes, with SGLang's extra fields, as drafts."""

from typing import Any, Literal

import msgspec

from radixmesh.services.gateway import http_io, limits
from radixmesh.services.gateway.errors import invalid, unsupported
from radixmesh.services.gateway.request import Chat, Draft, Prompt, pack_ids


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class CommonBody(msgspec.Struct, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    cache_salt: str | None = None
    rid: str | None = None
    user: str | None = None
    """The caller's own label, which asks for nothing."""

    def draft(self, prompt: Prompt, names: dict[str, str]) -> Draft:
        return Draft(
            names={"request_id": "rid", **names},
            chunks_per_second=limits.EVENT_STREAM_CHUNKS if self.stream else limits.SHARED_CHUNKS,
            prompt=prompt,
            request_id=self.rid,
            model=self.model,
            n=self.n,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            stop=http_io.as_list(self.stop),
            stop_token_ids=self.stop_token_ids or (),
            ignore_eos=bool(self.ignore_eos),
            include_stop=bool(self.no_stop_trim),
            keep_special_tokens=self.skip_special_tokens is False,
            cache_salt=self.cache_salt or "",
        )


class CompletionBody(CommonBody):
    prompt: str | list[int | str | list[int]]
    max_tokens: int | msgspec.UnsetType | None = msgspec.UNSET
    logprobs: int | None = None


class ChatBody(CommonBody):
    messages: list[dict[str, Any]]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None


class TextPart(msgspec.Struct):
    type: str
    text: str


_NEUTRAL: dict[str, tuple[object, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "priority": (0,),
    "return_hidden_states": (False,),
    "return_token_ids": (False,),
}
_COMPLETION = http_io.Schema(
    CompletionBody, _NEUTRAL | {"echo": (False,), "best_of": (1,), "suffix": ("",)}
)
_CHAT = http_io.Schema(
    ChatBody,
    _NEUTRAL
    | {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "modalities": (["text"],),
        "store": (False,),
        "metadata": ({},),
        "service_tier": ("auto", "default"),
    },
)
_MESSAGE = http_io.Schema(Message, {"tool_calls": ([],), "annotations": ([],)})
_TEXT_PART = http_io.Schema(TextPart, {})


def parse_completion(fields: dict[str, Any]) -> tuple[CommonBody, Draft]:
    body = _COMPLETION.parse(fields)
    draft = body.draft(_prompt(body.prompt), {"top_logprobs": "logprobs"})
    draft.top_logprobs = body.logprobs
    if body.max_tokens is msgspec.UNSET:
        draft.default_max_tokens = 16
    else:
        draft.max_tokens = body.max_tokens
    return body, draft


def parse_chat(fields: dict[str, Any]) -> tuple[CommonBody, Draft]:
    body = _CHAT.parse(fields)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    # One more than the limit is enough to have the request refused.
    listed = enumerate(body.messages[: limits.MESSAGES + 1])
    messages = [_message(message, f"messages[{index}].") for index, message in listed]
    names = {"prompt": "messages", "template_args": "chat_template_kwargs"}
    max_tokens = body.max_tokens
    if body.max_completion_tokens is not None:
        if max_tokens not in (None, body.max_completion_tokens):
            raise invalid("max_tokens", "and max_completion_tokens differ: send one of them")
        max_tokens, names["max_tokens"] = body.max_completion_tokens, "max_completion_tokens"
    chat = Chat(messages, body.chat_template_kwargs, bool(body.continue_final_message))
    draft = body.draft(chat, names)
    draft.max_tokens = max_tokens
    draft.top_logprobs = (body.top_logprobs or 0) if body.logprobs else None
    return body, draft


def _prompt(prompt: str | list[int | str | list[int]]) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    if not prompt or isinstance(first := prompt[0], int):
        return pack_ids(prompt, "prompt")
    if len(prompt) > 1:
        raise unsupported("prompt", "it must be one prompt; send one request for each")
    return first if isinstance(first, str) else pack_ids(first, "prompt")


def _message(fields: dict[str, Any], prefix: str) -> dict[str, str]:
    message = _MESSAGE.parse(fields, prefix)
    content = message.content
    if content is None and message.role != "assistant":
        raise invalid(f"{prefix}content", "is missing")
    if isinstance(content, list):
        parts = enumerate(content)
        content = "".join(_text(part, f"{prefix}content[{index}].") for index, part in parts)
    # Templates know the developer's role by its older name.
    role = "system" if message.role == "developer" else message.role
    name = {"name": message.name} if message.name else {}
    return {"role": role, "content": content or "", **name}


def _text(part: dict[str, Any], prefix: str) -> str:
    if (kind := part.get("type")) != "text":
        shown = repr(kind) if isinstance(kind, str) else "that"
        raise unsupported(f"{prefix}type", f"it must be 'text', not {shown}")
    return _TEXT_PART.parse(part, prefix).text
