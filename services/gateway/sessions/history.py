"""Between stored turns and the prompts that they make. No I/O."""

from collections.abc import Iterable, Sequence

from radixmesh.arrays import unpack
from radixmesh.services.gateway.draft import Chat, Message, ToolCall
from radixmesh.services.gateway.errors import ApiError, Reason
from radixmesh.stored.v1.records_pb2 import Node, Session
from radixmesh.v1 import inference_pb2 as pb
from radixmesh.v1.sessions_pb2 import Turn


def latest(session: Session) -> int | None:
    return len(session.nodes) - 1 if session.nodes else None


def parent_of(node: Node) -> int | None:
    return node.parent if node.HasField("parent") else None


def lineage(session: Session, last: int | None) -> list[Node]:
    """A node and its ancestors, oldest first."""
    nodes = []
    while last is not None:
        nodes.append(node := session.nodes[last])
        if (parent := parent_of(node)) is not None and parent >= last:
            raise ApiError(Reason.SESSION_UNREADABLE, "the session is damaged")
        last = parent
    return nodes[::-1]


def token_ids(turns: Iterable[Turn]) -> bytes:
    ids = bytearray()
    for turn in turns:
        del ids[4 * turn.kept_tokens :]
        ids += _array(turn.input_tokens) + _array(turn.output_tokens)
    return bytes(ids)


def chat_messages(turns: Iterable[Turn]) -> list[pb.ChatMessage]:
    messages: list[pb.ChatMessage] = []
    for turn in turns:
        messages += turn.input_messages
        output = list(turn.output_messages)
        if turn.continue_final_message:
            messages[-1] = joined = pb.ChatMessage.FromString(messages[-1].SerializeToString())
            joined.parts.extend(output[0].parts)
            joined.tool_calls.extend(output.pop(0).tool_calls)
        messages += output
    return messages


def chat_turn(id: str, chat: Chat) -> Turn:
    messages = map(_to_stored, chat.messages)
    return Turn(id=id, input_messages=messages, continue_final_message=chat.continue_final_message)


def token_turn(id: str, ids: bytes) -> Turn:
    return Turn(id=id, input_tokens=pb.Tokens(ids=unpack(ids).tolist()))


def add_reply(turn: Turn, text: str) -> None:
    turn.output_messages.add(role="assistant", parts=[pb.Part(text=text)])


def same_input(one: Turn, other: Turn) -> bool:
    names = "input_tokens", "input_messages", "continue_final_message"
    return one.id == other.id and all(getattr(one, name) == getattr(other, name) for name in names)


def from_stored(messages: Sequence[pb.ChatMessage]) -> list[Message]:
    if any(part.HasField("media") for each in messages for part in each.parts):
        message = "the stored conversation has media, and this server lacks the capability 'media'"
        raise ApiError(Reason.SESSION_UNREADABLE, message)
    return [
        Message(
            role=each.role,
            content="".join(part.text for part in each.parts),
            name=each.name,
            reasoning="".join(part.reasoning for part in each.parts),
            tool_calls=[ToolCall(c.id, c.name, c.arguments_json) for c in each.tool_calls],
            tool_call_id=each.tool_call_id,
        )
        for each in messages
    ]


def _to_stored(message: Message) -> pb.ChatMessage:
    stored = pb.ChatMessage(role=message.role, name=message.name, tool_call_id=message.tool_call_id)
    if message.reasoning:
        stored.parts.add(reasoning=message.reasoning)
    stored.parts.add(text=message.content)
    for call in message.tool_calls:
        stored.tool_calls.add(id=call.id, name=call.name, arguments_json=call.arguments_json)
    return stored


def _array(tokens: pb.Tokens) -> bytes:
    tokens.DiscardUnknownFields()  # then the packed ids come last
    data = tokens.SerializeToString()
    return data[len(data) - 4 * len(tokens.ids) :]
