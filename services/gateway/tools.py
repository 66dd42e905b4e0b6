"""The tools that a chat offers, whatever its protocol."""

import re
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from radixmesh.markup.formats import NAME
from radixmesh.mesh.v1 import tokenizer_pb2
from radixmesh.services.gateway import limits
from radixmesh.services.gateway.errors import invalid

Mode = Literal["auto", "none", "required"]

_NAME = re.compile(NAME, re.ASCII)


class Function(msgspec.Struct):
    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool
    allowed: bool = True
    """If not, the model is still shown it, so that the prompt stays the same."""


class Tools(msgspec.Struct):
    functions: list[Function]
    mode: Mode
    name: str | None
    """Of the one that must be called."""
    parallel: bool
    allowed: Sequence[str] = ()
    """If there are any, only these may be called."""


def check_tool_count(count: int, param: str) -> None:
    if count > limits.TOOLS:
        raise invalid(param, f"may have at most {limits.TOOLS} entries, not {count}")


def write_tools(
    conversation: tokenizer_pb2.Conversation, tools: Tools, tools_param: str, choice_param: str
) -> None:
    names: set[str] = set()
    for index, function in enumerate(tools.functions):
        param = f"{tools_param}[{index}]"
        if not _NAME.fullmatch(function.name):
            raise invalid(param, "needs a name of 1 to 128 ASCII letters, digits and _ - . : /")
        if function.name in names:
            raise invalid(param, f"has the name {function.name!r}, as an earlier tool does")
        names.add(function.name)
        kind = function.parameters.get("type", "object")
        if "object" not in (kind if isinstance(kind, list) else [kind]):
            raise invalid(param, "needs parameters of the type 'object'")
    allowed = set(tools.allowed) if tools.name is None else {tools.name}
    if unknown := allowed - names:
        raise invalid(choice_param, f"names {min(unknown)[:200]!r}, which is not in tools")
    for function in tools.functions:
        function.allowed = not allowed or function.name in allowed
    if tools.mode == "required" and not names:
        raise invalid(choice_param, "requires a call, but there are no tools")
    if names and tools.mode != "none":
        offer = conversation.tools
        offer.functions_json = msgspec.json.encode(tools.functions)
        offer.required = tools.mode == "required"
        offer.single_call = bool(tools.name) or not tools.parallel
