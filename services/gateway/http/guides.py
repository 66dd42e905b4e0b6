"""Constraints and logit processors, as OpenAI's and SGLang's bodies spell them."""

from typing import Any, Literal

import msgspec

from radixmesh.services.gateway.draft import Constraint, Draft, NoRepeat, Processor
from radixmesh.services.gateway.errors import invalid
from radixmesh.services.gateway.http.schema import Schema

NAMES = {
    "thinking_budget": "custom_params.thinking_budget",
    "no_repeat_ngram": "custom_params.ngram_size",
    "processors": "custom_logit_processor",
}
KINDS = [
    *((name, name) for name in ("json_schema", "regex", "choices", "structural_tag")),
    ("ebnf", "gbnf"),
]
"""A body's field, and the kind of constraint that it holds."""
_BUILT_IN = "thinking_budget", "no_repeat_ngram"
"""Their parameters switch these on, so they need not be named."""


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: dict[str, Any] | None = None
    # Responses has these here, and the others within json_schema.
    schema: dict[str, Any] | bool | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class _BuiltIn(msgspec.Struct):
    thinking_budget: int | None = None
    ngram_size: int | None = None
    window_size: int | None = None
    whitelist_token_ids: list[int] | None = None


_FORMAT, _PARAMS = Schema(_Format), Schema(_BuiltIn)


def constrain(draft: Draft, kind: str, value: object, param: str) -> None:
    """`value` is a text, or what is to be sent as JSON."""
    if value is None or value == "":
        return
    if draft.constraint:
        raise invalid(param, f"and {draft.constraint.param} both constrain the output: send one")
    draft.constraint = Constraint(kind, value if isinstance(value, str) else _json(value), param)


def set_format(draft: Draft, fields: dict[str, Any] | None, param: str) -> None:
    if not fields:
        return
    if fields.get("type") == "structural_tag":
        constrain(draft, "structural_tag", fields, param)
    elif (form := _FORMAT.parse(fields, f"{param}.")).type == "json_schema":
        if form.json_schema is not None:
            form = _FORMAT.parse({"type": form.type} | form.json_schema, f"{param}.json_schema.")
        if form.schema is None:
            raise invalid(param, "of type json_schema needs a schema")
        constrain(draft, "json_schema", form.schema, param)
    elif form.type == "json_object":
        constrain(draft, "json_schema", form.schema or {"type": "object"}, param)
    elif form.json_schema or form.schema:
        raise invalid(param, "has a schema, so its type must be json_schema")


def set_processors(draft: Draft, names: str | list[str] | None, params: dict[str, Any]) -> None:
    named = [names] if isinstance(names, str) else names or []
    own = {key: value for key, value in params.items() if key not in _BuiltIn.__struct_fields__}
    draft.processors = [
        Processor(name, _json(own)) for name in named if name not in ("", *_BUILT_IN)
    ]
    taken = own if draft.processors else ()
    given = _PARAMS.parse({k: v for k, v in params.items() if k not in taken}, "custom_params.")
    # As in SGLang, these values mean that there is no budget, and no ban.
    if given.thinking_budget is not None and given.thinking_budget >= 0:
        draft.thinking_budget = given.thinking_budget
    if (given.ngram_size or 0) > 0 and given.window_size is None:
        raise invalid("custom_params.ngram_size", "needs window_size")
    if min(size := given.ngram_size or 0, window := given.window_size or 0) > 0:
        draft.no_repeat_ngram = NoRepeat(size, window, given.whitelist_token_ids or ())


def forced(count: int) -> dict[str, int]:
    """Usage has this field only if a token was forced."""
    return {"forced_tokens": count} if count else {}


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
