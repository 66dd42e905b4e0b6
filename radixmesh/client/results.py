"""A request's output, put together from its responses."""

from dataclasses import dataclass, field, replace

from radixmesh.client.errors import cut_off
from radixmesh.client.requests import Message
from radixmesh.client.tools import ToolCall
from radixmesh.v1 import inference_pb2 as pb

_REASONS = {
    number: name.removeprefix("FINISH_REASON_").lower() for name, number in pb.FinishReason.items()
}


@dataclass(slots=True)
class Chunk:
    """The next tokens of one choice. Where one chunk ends and the next begins means nothing."""

    index: int
    """Which of the n choices this is."""
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[pb.TokenLogprob] = field(default_factory=list)
    hidden_states: list[list[float]] = field(default_factory=list)
    finish_reason: str | None = None
    """At the choice's end: "stop", "length", "tool_calls", "cancelled", or one that is newer."""
    matched: str | int | None = None
    """The stop string or token."""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass(slots=True)
class Choice(Chunk):
    """All chunks of one choice, joined."""

    reasoning_tokens: int = 0
    """Known once it has finished."""

    @property
    def message(self) -> Message:
        """The assistant's turn, to add to the chat."""
        message = Message(role="assistant", content=self.text)
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message


@dataclass(slots=True)
class Result:
    """All that has come for one request. The properties are those of the first choice."""

    request_id: str = ""
    choices: list[Choice] = field(default_factory=lambda: [Choice(0)])
    prompt_logprobs: list[pb.TokenLogprob] = field(default_factory=list)
    """Of the prompt's last tokens, from `prompt_logprobs_start` on. The very first has none."""
    prompt_hidden_states: list[list[float]] = field(default_factory=list)
    seed: int = 0
    fingerprint: str = ""
    weight_version: str = ""
    resume_token: bytes = field(default=b"", repr=False)
    usage: pb.Usage = field(default_factory=pb.Usage)
    timings: pb.Timings = field(default_factory=pb.Timings)
    started: bool = False
    done: bool = False

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.choices[0].tool_calls

    @property
    def message(self) -> Message:
        return self.choices[0].message

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def logprobs(self) -> list[pb.TokenLogprob]:
        return self.choices[0].logprobs

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason


def add_response(result: Result, response: pb.GenerateResponse) -> list[Chunk]:
    """Bring `result` up to date, and return what is new."""
    if response.HasField("started"):
        started = response.started
        result.started, result.request_id = True, response.request_id
        result.seed, result.fingerprint = started.seed, started.fingerprint
        result.weight_version = started.weight_version
        result.resume_token = started.resume_token
        result.usage.prompt = started.prompt_tokens
    if response.HasField("prompt_logprobs"):
        result.prompt_logprobs += response.prompt_logprobs.entries
    if response.HasField("prompt_hidden_states"):
        result.prompt_hidden_states += _rows(response.prompt_hidden_states)
    chunks = [_add_chunk(result.choices, chunk) for chunk in response.chunks]
    if response.HasField("usage"):
        # Copies, since a part of a message keeps all of it alive.
        result.usage.CopyFrom(response.usage)
        result.timings.CopyFrom(response.timings)
        result.done = True
    return chunks


def resume(request: pb.GenerateRequest, result: Result) -> None:
    """Make `request` ask for what `result` still lacks."""
    if not result.started:
        return
    request.request_id = result.request_id
    request.resume.CopyFrom(
        pb.Resume(
            token=result.resume_token,
            prompt_logprobs_received=len(result.prompt_logprobs),
            prompt_hidden_states_received=len(result.prompt_hidden_states),
        )
    )
    for each in result.choices:
        request.resume.choices.add(
            index=each.index,
            token_ids=each.token_ids,
            finished=each.finish_reason is not None,
            reasoning_tokens=each.reasoning_tokens,
        )


def check_done(result: Result) -> None:
    if not result.done:
        raise cut_off("the stream ended before the request did")


def _add_chunk(choices: list[Choice], message: pb.Chunk) -> Chunk:
    while message.index >= len(choices):
        choices.append(Choice(len(choices)))
    choice = choices[message.index]
    if message.token_offset != len(choice.token_ids):
        raise cut_off(f"token {message.token_offset} came in place of {len(choice.token_ids)}")
    chunk = Chunk(message.index, "", list(message.token_ids), list(message.logprobs))
    for delta in message.deltas:
        if text := delta.text:
            chunk.text += text
        elif delta.HasField("tool_call"):
            _add_call(choice, chunk, delta.tool_call)
        else:
            chunk.reasoning += delta.reasoning
    if message.HasField("hidden_states"):
        chunk.hidden_states = _rows(message.hidden_states)
    if message.HasField("finish"):
        kind = message.finish.WhichOneof("matched")
        chunk.finish_reason = choice.finish_reason = _REASONS.get(message.finish.reason, "unknown")
        chunk.matched = choice.matched = getattr(message.finish, kind) if kind else None
        choice.reasoning_tokens = message.finish.reasoning_tokens
    choice.text += chunk.text
    choice.reasoning += chunk.reasoning
    choice.token_ids += chunk.token_ids
    choice.logprobs += chunk.logprobs
    choice.hidden_states += chunk.hidden_states
    return chunk


def _add_call(choice: Choice, chunk: Chunk, delta: pb.ToolCallDelta) -> None:
    chunk.tool_calls.append(call := ToolCall(delta.index, delta.id, delta.name, delta.arguments))
    if call.index < len(choice.tool_calls):
        choice.tool_calls[call.index].arguments += call.arguments
    else:
        choice.tool_calls.append(replace(call))


def _rows(matrix: pb.Matrix) -> list[list[float]]:
    values, width = matrix.values, matrix.columns or 1
    return [values[at : at + width] for at in range(0, len(values), width)]
