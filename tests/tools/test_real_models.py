"""Agents against SmolLM2."""

from typing import Literal

import openai
import pydantic
import pytest

from tests.tools.protocols import ask, openai_client

City = Literal["Oslo", "Paris", "Cairo"]
QUESTION = {"role": "user", "content": "How warm is it in Paris?"}
GREEDY = {"model": "default", "temperature": 0}


class Thermometer(pydantic.BaseModel):
    city: City


class Clock(pydantic.BaseModel):
    city: City
    seconds: bool


TOOLS = [openai.pydantic_function_tool(each) for each in (Thermometer, Clock)]


def test_a_loop_of_tool_turns_with_the_packages_helpers(smollm2_mesh):
    messages, named = [QUESTION], {"type": "function", "function": {"name": "Clock"}}
    request = GREEDY | {"messages": messages, "tools": TOOLS, "max_tokens": 80}
    with openai_client(smollm2_mesh) as client:
        for choice, kinds in [("required", Thermometer | Clock), (named, Clock)]:
            with client.chat.completions.stream(**request, tool_choice=choice) as stream:
                parts = [e for e in stream if e.type == "tool_calls.function.arguments.delta"]
                answer = stream.get_final_completion().choices[0]
            assert (answer.finish_reason, answer.message.content) == ("tool_calls", None)
            assert len(parts) > 1
            messages.append(answer.message)
            for call in answer.message.tool_calls:
                assert isinstance(call.function.parsed_arguments, kinds)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": "17"})
        last = client.chat.completions.parse(**request, response_format=Thermometer)
    message = last.choices[0].message
    assert message.parsed or message.tool_calls[0].function.parsed_arguments
    assert last.usage.prompt_tokens_details.cached_tokens > 0.7 * last.usage.prompt_tokens


def test_the_same_in_responses(smollm2_mesh):
    request = GREEDY | {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False}
    with openai_client(smollm2_mesh) as client:
        with client.responses.stream(**request, input=[QUESTION]) as stream:
            first = stream.get_final_response()
        (call,) = first.output
        assert isinstance(call.parsed_arguments, Thermometer)
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "17"}
        stored = client.responses.parse(**request, input=[result], previous_response_id=first.id)
        resent = client.responses.parse(**request, input=[QUESTION, call, result])
    assert stored.usage.input_tokens == resent.usage.input_tokens > first.usage.input_tokens
    assert stored.output[0].parsed_arguments == resent.output[0].parsed_arguments


def test_only_a_strict_schema_must_be_one_that_can_be_enforced(smollm2_mesh):
    schema = {"properties": {"a": {"$ref": "#/$defs/missing"}}, "required": ["a"]}
    options = {"tool_choice": "required", "max_tokens": 1}
    said = ask(
        smollm2_mesh, "chat", [QUESTION], tools=[{"name": "f", "parameters": schema}], **options
    )
    assert said.finish == "length"
    with pytest.raises(openai.BadRequestError, match=r"tools: .*missing"):
        ask(
            smollm2_mesh,
            "chat",
            [QUESTION],
            tools=[{"name": "f", "parameters": schema, "strict": True}],
        )


def test_only_allowed_tools_are_called_and_all_are_shown(smollm2_mesh):
    clock = {"type": "function", "function": {"name": "Clock"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [clock]}}
    request = GREEDY | {"messages": [QUESTION], "tools": TOOLS, "parallel_tool_calls": False}
    with openai_client(smollm2_mesh) as client:
        limited = client.chat.completions.create(**request, tool_choice=choice)
        free = client.chat.completions.create(**request, tool_choice="required")
    names = [each.choices[0].message.tool_calls[0].function.name for each in (limited, free)]
    assert names == ["Clock", "Thermometer"]
    assert limited.usage.prompt_tokens == free.usage.prompt_tokens
