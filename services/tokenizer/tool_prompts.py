"""Brings tools, calls and results into a form that the chat template renders."""

import hashlib
import json
from collections.abc import Iterator
from itertools import count
from typing import Any

from radixmesh.markup.formats import CALL_FORMATS, CallFormat, fill
from radixmesh.services.tokenizer.dialect import Dialect
from radixmesh.services.tokenizer.templates import Messages

Json = dict[str, Any]

_INSTRUCTIONS = """\
You can call these tools. Each has a JSON Schema of its arguments.

{tools}

If no tool is needed, answer in words. To call a tool, answer in exactly this form, and you will \
be given its result:

{example}"""
"""The example comes last, so that the model sees a turn end after a call."""
_EXAMPLE = {"name": "tool_name", "arguments": {"argument_name": "value"}}


def with_tools(
    messages: Messages, functions: list[Json], dialect: Dialect
) -> tuple[Messages, list[Json] | None]:
    """The messages and the variable `tools`. This changes the messages that it is given."""
    form = CALL_FORMATS[dialect.call_format]
    if any("tool_calls" in message or message["role"] == "tool" for message in messages):
        messages = _history(messages, form, dialect)
    declared = [{key: each[key] for key in each if key != "strict"} for each in functions]
    if declared and dialect.writes_tools:
        return messages, [{"type": "function", "function": each} for each in declared]
    if declared:
        listed = "\n".join(map(_json, declared))
        text = _INSTRUCTIONS.format(tools=listed, example=write_calls(form, [_EXAMPLE]))
        first = messages[0]
        if first["role"] == "system":
            first["content"] += f"\n\n{text}"
        elif dialect.writes_system or first["role"] != "user":
            messages = [{"role": "system", "content": text}, *messages]
        else:
            first["content"] = f"{text}\n\n{first['content']}"
    return messages, None


def write_calls(form: CallFormat, functions: list[Json], first_number: int = 0) -> str:
    calls = []
    for number, function in enumerate(functions, first_number):
        arguments = function["arguments"]
        written = _keywords(arguments) if form.pythonic else _json(arguments)
        calls.append(fill(form.head, NAME=function["name"], NUMBER=number) + written + form.tail)
    return (
        ("" if form.bare else form.opener)
        + form.first
        + (form.between or "").join(calls)
        + form.last
    )


def _history(messages: Messages, form: CallFormat, dialect: Dialect) -> Messages:
    natively = dialect.writes_calls
    one_by_one = form.between is None or (natively and not dialect.writes_parallel_calls)
    messages = [*_in_order(messages, one_by_one)]
    turns: list[Messages] = []
    calls: dict[str, Json] = {}
    numbers, follows_result = count(), False
    for message in messages:
        if own := message.get("tool_calls"):
            for call in own:
                calls[call["id"]], number = call, next(numbers)
                digest = hashlib.sha256(f"{number} {call['id']}".encode()).hexdigest()[:9]
                name = call["function"]["name"]
                call["id"] = fill(form.id, ID=call["id"], HASH=digest, NAME=name, NUMBER=number)
            if not natively:
                functions = [call["function"] for call in message.pop("tool_calls")]
                written = write_calls(form, functions, number + 1 - len(own))
                message["content"] = f"{message['content'].rstrip()}\n{written}".lstrip()
            elif dialect.call_format == "gpt-oss" and not message["content"]:
                message["thinking"] = message.get("reasoning_content", "")
        is_result = message["role"] == "tool"
        if is_result and (call := calls.get(message.get("tool_call_id", ""))):
            message["tool_call_id"] = call["id"]
        if is_result := is_result and not dialect.writes_results:
            name = call["function"]["name"] if call else message.get("name", "the tool")
            call_id, text = message.get("tool_call_id", ""), message["content"]
            message = {
                "role": "user",
                "content": fill(form.result, NAME=name, ID=call_id, TEXT=text),
            }
        if follows_result and message["role"] == "user":  # some templates insist on turns
            turns[-1].append(message)
        else:
            turns.append([message])
        follows_result = is_result
    return [turn[0] | {"content": "\n".join(each["content"] for each in turn)} for turn in turns]


def _in_order(messages: Messages, one_by_one: bool) -> Iterator[Json]:
    """Results in the order of their calls, which is all that some templates show of whose they are.

    With `one_by_one`, parallel calls become calls that each wait for their result.
    """
    at = 0
    while at < len(messages):
        message, results = messages[at], []
        calls, at = message.get("tool_calls", ()), at + 1
        while calls and at < len(messages) and messages[at]["role"] == "tool":
            results.append(messages[at])
            at += 1
        ranks = {call["id"]: rank for rank, call in enumerate(calls)}
        results.sort(key=lambda result: ranks.get(result.get("tool_call_id"), len(calls)))
        turns = [message]
        if one_by_one and calls:
            later = {"role": "assistant", "content": ""}
            turns = [message | {"tool_calls": calls[:1]}]
            turns += [later | {"tool_calls": [call]} for call in calls[1:]]
        for rank, turn in enumerate(turns):
            yield turn
            yield from results[rank : rank + 1]
        yield from results[len(turns) :]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _keywords(arguments: Json) -> str:
    return ", ".join(f"{key}={_python(value)}" for key, value in arguments.items())


def _python(value: object) -> str:
    """With double quotes, as the grammar has them."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_json(key)}: {_python(each)}' for key, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_python, value))}]"
    return _json(value) if isinstance(value, str) else repr(value)
