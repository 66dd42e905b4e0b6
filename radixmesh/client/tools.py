"""Tools and their calls, from OpenAI's shapes to the API's messages."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from radixmesh.v1 import inference_pb2 as pb

_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}


@dataclass(slots=True)
class ToolCall:
    """In a chunk, the next part of one: only the first has its id and name."""

    index: int
    id: str
    name: str
    arguments: str
    """JSON text, which is whole if the finish reason is "tool_calls"."""


def to_tool(tool: Any) -> pb.Tool:
    fields = _function(tool)
    if unknown := fields.keys() - {"name", "description", "parameters", "strict"}:
        raise ValueError(f"a tool's {min(unknown)} is not supported")
    return pb.Tool(parameters_json=_json(fields.pop("parameters", None)), **fields)


def to_choice(choice: Any) -> pb.ToolChoice:
    if isinstance(choice, Mapping) and "name" in (fields := _function(choice)):
        return pb.ToolChoice(name=fields["name"])
    if not isinstance(choice, str) or choice not in _MODES:
        raise ValueError('it is "auto", "none", "required" or {"name": ...}')
    return pb.ToolChoice(mode=_MODES[choice])


def to_call(call: Any) -> pb.ToolCall:
    if isinstance(call, ToolCall):
        return pb.ToolCall(id=call.id, name=call.name, arguments_json=call.arguments)
    fields = _function(call)
    arguments = _json(fields.get("arguments"))
    return pb.ToolCall(
        id=fields.get("id", ""), name=fields.get("name", ""), arguments_json=arguments
    )


def _function(value: Any) -> dict[str, Any]:
    """Its fields may be nested under "function", or not."""
    if not isinstance(value, Mapping) or value.get("type", "function") != "function":
        raise ValueError("each needs to be a mapping that describes a function")
    outer = {key: each for key, each in value.items() if key not in ("type", "function")}
    return outer | dict(value.get("function", {}))


def _json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value or {})
