"""Chat messages, in the formats of chat completions and of Responses."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from radixmesh.services.gateway import limits
from radixmesh.services.gateway.draft import Message, ToolCall, check_count, check_parts
from radixmesh.services.gateway.errors import invalid, unsupported
from radixmesh.services.gateway.http.schema import Schema

Content = str | list[dict[str, Any]] | None


class Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class FunctionCall(msgspec.Struct):
    function: Function
    id: str | None = None
    type: Literal["function"] | None = None


class ChatMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[FunctionCall] | None = None
    tool_call_id: str | None = None


class InputItem(msgspec.Struct):
    """Besides role and content, it may have what an earlier response's output had."""

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[dict[str, Any]]
    type: str | None = None
    id: str | None = None
    status: str | None = None
    phase: str | None = None


class TextPart(msgspec.Struct):
    type: str
    text: str
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None


_MESSAGE = Schema(ChatMessage)
_ITEM = Schema(InputItem)
_TEXT_PART = Schema(TextPart, {"cache_control": ({"type": "ephemeral"},)})  # all text is cached


def chat_messages(listed: list[dict[str, Any]]) -> list[Message]:
    _check_sizes(listed, "messages")
    return [_chat_message(fields, f"messages[{index}].") for index, fields in enumerate(listed)]


def input_messages(listed: list[dict[str, Any]]) -> list[Message]:
    _check_sizes(listed, "input")
    messages = []
    for index, fields in enumerate(listed):
        prefix = f"input[{index}]."
        _check_type(fields.get("type") or "message", ["message"], prefix)
        item = _ITEM.parse(fields, prefix)
        kinds = "input_text", "output_text", "text"
        messages.append(Message(item.role, _text(item.content, kinds, prefix)))
    return messages


def _check_sizes(listed: list[dict[str, Any]], param: str) -> None:
    check_count(len(listed), param, limits.MESSAGES)
    lists = (fields.get(key) for fields in listed for key in ("content", "tool_calls"))
    check_parts(sum(len(each) for each in lists if isinstance(each, list)), param)


def _chat_message(fields: dict[str, Any], prefix: str) -> Message:
    if isinstance(role := fields.get("role"), str):
        fields["role"] = role.lower()
    message = _MESSAGE.parse(fields, prefix)
    if message.content is None and message.role != "assistant":
        raise invalid(f"{prefix}content", "is missing")
    return Message(
        role=message.role,
        content=_text(message.content, ["text"], prefix),
        name=message.name or "",
        reasoning=message.reasoning_content or "",
        tool_calls=[_tool_call(call, prefix) for call in message.tool_calls or ()],
        tool_call_id=message.tool_call_id or "",
    )


def _tool_call(call: FunctionCall, prefix: str) -> ToolCall:
    if isinstance(arguments := call.function.arguments, dict):
        try:
            arguments = msgspec.json.encode(arguments).decode()
        except RecursionError:
            raise invalid(f"{prefix}tool_calls", "nests too deeply") from None
    return ToolCall(call.id or "", call.function.name, arguments or "")


def _text(content: Content, kinds: Sequence[str], prefix: str) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for index, part in enumerate(content):
        _check_type(part.get("type"), kinds, place := f"{prefix}content[{index}].")
        texts.append(_TEXT_PART.parse(part, place).text)
    return "".join(texts)


def _check_type(kind: object, kinds: Sequence[str], prefix: str) -> None:
    if kind not in kinds:
        shown = repr(kind[:100]) if isinstance(kind, str) else "that"
        raise unsupported(f"{prefix}type", f"it must be {kinds[0]!r}, not {shown}")
