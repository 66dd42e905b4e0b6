"""Calls near the limits: they are whole, and leave the gateway's loop free."""

import asyncio
import threading

import grpc
import pytest

from radixmesh.services.gateway import bulk, limits
from radixmesh.services.gateway.rpc.responses import field
from tests.api.clients import CHAT_PROTOCOLS, GRPC, NATIVE, call, channel_to, grpc_request
from tests.gateway.echo_scheduler import logprob_at, state_at


def test_the_loop_runs_while_a_large_answer_is_written():
    async def write():
        asyncio.get_running_loop().call_soon((ran := threading.Event()).set)
        return await bulk.write(bulk.INLINE_NUMBERS + 1, lambda: ran.wait(10))

    assert asyncio.run(write())


def test_a_large_answer_is_whole(echo, protocol):
    states = {"states": True} if protocol in (*GRPC, *NATIVE) else {}
    result = call(echo, protocol, [300] * 700, max_tokens=3, score=True, logprobs=20, **states)
    assert result.prompt_logprobs == [logprob_at(at) for at in range(1, 700)]
    assert result.states == [state_at(at) for at in range(702 if states else 0)]


@pytest.mark.parametrize("chat", CHAT_PROTOCOLS)
def test_a_large_answer_to_a_chat_is_whole(echo, chat):
    messages = [{"role": "user", "content": "a"}]
    result = call(echo, chat, messages, max_tokens=130, logprobs=20, ignore_eos=True)
    assert result.logprobs == [logprob_at(at) for at in range(130)]


CROWDED = field(7, field(3, b"\x01" * limits.VALUES))
PLAIN = grpc_request([300], max_tokens=1).SerializeToString()


@pytest.mark.parametrize(
    ("method", "data", "cause"),
    [
        ("Generate", CROWDED, "1100000 values"),
        ("Complete", CROWDED, "1100000 values"),
        ("GenerateBatch", field(1, CROWDED), "1100000 values"),
        ("Embed", b"\x12\x00" * (limits.VALUES + 1), "1100000 values"),
        ("Complete", b"\xff" * 2 * limits.VALUES, "no GenerateRequest"),
        ("Complete", PLAIN + field(4, field(1, bytes(4 * limits.VALUES))), "1100001 tokens"),
        ("Complete", field(3, b"," * 2 * limits.VALUES), "2200000 bytes"),
    ],
    ids=range(7),
)
def test_a_grpc_message_of_too_many_values_is_refused_unparsed(echo, method, data, cause):
    with channel_to(echo) as channel, pytest.raises(grpc.RpcError, match=cause):
        list(channel.stream_stream(f"/radixmesh.v1.Inference/{method}")(iter([data]), timeout=60))
