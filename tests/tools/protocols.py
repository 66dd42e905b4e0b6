"""One chat with tools, over each protocol, as its usual client sends and gathers it."""

import ssl
from typing import NamedTuple

import openai

from radixmesh import Client

PROTOCOLS = "chat", "chat stream", "responses", "responses stream", "grpc", "grpc stream"
_FINISHES = {"incomplete": "length", "completed": "stop"}


class Said(NamedTuple):
    text: str
    reasoning: str
    calls: list
    """Of (id, name, arguments)."""
    finish: str
    reasoning_tokens: int


def openai_client(server):
    """With no authorities, which would take longer to load than a test does."""
    http = openai.DefaultHttpxClient(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0, http_client=http)


def ask(server, protocol, messages, *, template_args=None, max_tokens=None, **options):
    """`options` are those that all protocols spell alike."""
    kind, _, streamed = protocol.partition(" ")
    if kind == "grpc":
        with Client(server.grpc_address) as client:
            options |= {"template_args": template_args, "max_tokens": max_tokens}
            return _grpc(client, messages, streamed, options)
    limit = "max_tokens" if kind == "chat" else "max_output_tokens"
    body = {"chat_template_kwargs": template_args, limit: max_tokens, **options}
    with openai_client(server) as client:
        return (_chat if kind == "chat" else _responses)(client, messages, streamed, body)


def from_result(result):
    calls = [(call.id, call.name, call.arguments) for call in result.tool_calls]
    return Said(result.text, result.reasoning, calls, result.finish_reason, result.usage.reasoning)


def _grpc(client, messages, streamed, options):
    if not streamed:
        return from_result(client.generate(messages, **options))
    stream = client.stream(messages, **options)
    parts = [call for chunk in stream for call in chunk.tool_calls]
    whole = from_result(stream.result)
    assert [(call.id, call.name) for call in parts if call.id] == [call[:2] for call in whole.calls]
    assert "".join(call.arguments for call in parts) == "".join(call[2] for call in whole.calls)
    return whole


def _chat(client, messages, streamed, body):
    request = {"model": "default", "messages": messages, "extra_body": body}
    if streamed:
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as s:
            s.until_done()
            answer = s.current_completion_snapshot
    else:
        answer = client.chat.completions.create(**request)
    message, finish = answer.choices[0].message, answer.choices[0].finish_reason
    calls = [(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", None) or ""
    tokens = answer.usage.completion_tokens_details.reasoning_tokens
    assert tokens == answer.usage.reasoning_tokens
    return Said(message.content or "", reasoning, calls, finish, tokens)


def _responses(client, messages, streamed, body):
    answer = client.responses.create(
        model="default", input=messages, stream=bool(streamed), extra_body=body
    )
    return from_response(gather(list(answer)) if streamed else answer)


def from_response(response):
    items = response.output
    calls = [(i.call_id, i.name, i.arguments) for i in items if i.type == "function_call"]
    reasoning = "".join(item.content[0].text for item in items if item.type == "reasoning")
    finish = _FINISHES[response.status]
    tokens = response.usage.output_tokens_details.reasoning_tokens
    finish = "tool_calls" if calls and finish == "stop" else finish
    return Said(response.output_text, reasoning, calls, finish, tokens)


def gather(events):
    """The last event's response, once the events before it have been seen to add up to it."""
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert own == events[events.index(own[0]) :][: len(own)]
        assert (own[0].type, own[0].item.id) == ("response.output_item.added", item.id)
        assert (own[-1].type, own[-1].item) == ("response.output_item.done", item)
        assert {event.item_id for event in own[1:-1]} == {item.id}
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text
    return response
