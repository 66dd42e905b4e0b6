"""Tools and the choice among them, in the formats of chat completions and of Responses."""

from typing import Any

import msgspec

from radixmesh.services.gateway.errors import invalid, unsupported
from radixmesh.services.gateway.http.schema import Schema
from radixmesh.services.gateway.tools import Function, Mode, Tools, check_tool_count

ToolChoice = str | dict[str, Any] | None


class Declared(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Named(msgspec.Struct):
    name: str


_DECLARED = Schema(Declared, {"defer_loading": (False,), "cache_control": ({"type": "ephemeral"},)})
_NAMED = Schema(Named)
_MODES: dict[object, Mode] = {None: "auto", "auto": "auto", "none": "none", "required": "required"}


def tools_of(
    listed: list[dict[str, Any]] | None, choice: ToolChoice, parallel: bool | None
) -> Tools | None:
    if not listed and choice in (None, "auto", "none"):
        return None
    check_tool_count(len(listed := listed or []), "tools")
    functions = []
    for index, fields in enumerate(listed):
        each = _DECLARED.parse(*_function(fields, f"tools[{index}]."))
        functions.append(
            Function(each.name, each.description or "", each.parameters or {}, bool(each.strict))
        )
    if isinstance(choice, dict):
        name = _NAMED.parse(*_function(choice, "tool_choice.")).name
        return Tools(functions, "required", name, parallel is not False)
    if choice not in _MODES:
        raise invalid("tool_choice", "must be 'auto', 'none', 'required' or a function")
    return Tools(functions, _MODES[choice], None, parallel is not False)


def _function(fields: dict[str, Any], prefix: str) -> tuple[dict[str, Any], str]:
    """Chat completions nest a function's fields, and Responses does not. Either is clear."""
    if fields.get("type", "function") != "function":
        raise unsupported(f"{prefix}type", "it must be 'function', which your program runs")
    rest = {key: value for key, value in fields.items() if key != "type"}
    if isinstance(nested := rest.get("function"), dict):
        del rest["function"]
        return rest | nested, f"{prefix}function."
    return rest, prefix
