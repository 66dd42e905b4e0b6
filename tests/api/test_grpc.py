import queue
from collections import defaultdict

import grpc
import pytest

from radixmesh.v1 import inference_pb2 as pb
from tests.api.clients import Refused, grpc_request, inference, read_grpc, stats
from tests.support.mesh import wait_until

WEEK = "Monday, Tuesday, Wednesday,"
FIELD_99 = b"\x98\x06\x01"


def by_request(messages):
    responses = defaultdict(list)
    for message in messages:
        for response in message.responses:
            responses[response.request_id].append(response)
    return responses


def run_batch(server, *submits):
    with inference(server) as stub:
        return by_request(stub.GenerateBatch(iter([pb.GenerateBatchRequest(submits=submits)])))


def test_a_batch_carries_many_requests_and_a_bad_one_fails_alone(echo):
    good = [grpc_request([28] * 500, str(size), max_tokens=size) for size in range(1, 301)]
    bad = [grpc_request([-5], "bad ids"), grpc_request("", "no text"), grpc_request([28], "")]
    responses = run_batch(echo, *good[:100], *bad, *good[100:])
    assert all(read_grpc(responses[str(size)]).text == "," * size for size in range(1, 301))
    for request, cause in zip(bad, ["-5", "empty", "request_id"], strict=True):
        with pytest.raises(Refused, match=cause):
            read_grpc(responses[request.request_id])


def test_a_running_id_cannot_be_used_again_but_an_ended_one_can(echo):
    frames = queue.SimpleQueue()
    request = grpc_request(WEEK, max_tokens=1)
    with inference(echo) as stub:
        messages = stub.GenerateBatch(iter(frames.get, None))
        frames.put(pb.GenerateBatchRequest(submits=[request, request]))
        assert next(messages).responses[0].error.reason == "duplicate_request_id"
        assert read_grpc(next(messages).responses).text == "Monday"
        frames.put(pb.GenerateBatchRequest(submits=[request]))
        frames.put(None)
        assert read_grpc(by_request(messages)["a"]).text == "Monday"


def test_cancels_end_requests_at_any_stage(echo):
    frames = queue.SimpleQueue()
    with inference(echo) as stub:
        messages = stub.GenerateBatch(iter(frames.get, None))
        frames.put(pb.GenerateBatchRequest(submits=[grpc_request(WEEK, "running")]))
        first = next(messages)
        submits = [grpc_request(WEEK, "tokenizing"), grpc_request([28], "sent")]
        cancels = ["running", "tokenizing", "sent", "unknown", "sent"]
        frames.put(pb.GenerateBatchRequest(submits=submits, cancels=cancels))
        frames.put(None)
        responses = by_request([first, *messages])
    finishes = {name: read_grpc(each).finish for name, each in responses.items()}
    assert finishes == dict.fromkeys(cancels[:3], "cancelled")
    wait_until(lambda: stats(echo)["running"] == 0, 2)


def test_dropping_a_batch_cancels_all_of_it(echo):
    before = stats(echo)["cancellations"]
    submits = [grpc_request([28], str(index)) for index in range(12)]
    with inference(echo) as stub:
        messages = stub.GenerateBatch(iter([pb.GenerateBatchRequest(submits=submits)]))
        wait_until(lambda: stats(echo)["running"] == 12)
        messages.cancel()
        wait_until(lambda: stats(echo)["running"] == 0)
    assert stats(echo)["cancellations"] == before + 12


def test_a_deadline_cancels(echo):
    with inference(echo) as stub:
        with pytest.raises(grpc.RpcError) as raised:
            list(stub.Generate(grpc_request(WEEK), timeout=0.3))
        assert raised.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        wait_until(lambda: stats(echo)["running"] == 0, 2)


@pytest.mark.parametrize("part", [None, "sampling", "tokens"])
def test_unknown_fields_are_refused_at_any_depth(echo, part):
    request = grpc_request([28], max_tokens=1)
    message = getattr(request, part) if part else request
    message.MergeFromString(FIELD_99)
    with pytest.raises(Refused, match=f"{type(message).__name__} has field number 99"):
        read_grpc(run_batch(echo, request)["a"])
    with inference(echo) as stub, pytest.raises(grpc.RpcError, match="field number 99"):
        next(stub.Generate(request))


def test_an_unknown_field_of_the_batch_itself_ends_the_stream(echo):
    with inference(echo) as stub, pytest.raises(grpc.RpcError, match="field number 99") as raised:
        next(stub.GenerateBatch(iter([pb.GenerateBatchRequest.FromString(FIELD_99)])))
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_chat_with_ids_only_and_a_made_up_id_and_seed(echo):
    message = pb.ChatMessage(role="user", parts=[pb.Part(text="Name a "), pb.Part(text="colour.")])
    request = pb.GenerateRequest(
        chat=pb.Chat(messages=[message]),
        stopping=pb.Stopping(max_tokens=2),
        output=pb.OutputOptions(skip_text=True),
        logprobs=pb.LogprobOptions(top_k=2),
    )
    with inference(echo) as stub:
        responses, again = list(stub.Generate(request)), list(stub.Generate(request))
    chunks = [chunk for response in responses for chunk in response.chunks]
    assert [token for chunk in chunks for token in chunk.token_ids] == [1, 9690]
    assert not any(chunk.deltas for chunk in chunks)
    last = chunks[-1].logprobs[-1]
    assert (last.bytes, [top.logprob for top in last.top]) == (b"system", [-0.125, -9999])
    assert responses[0].started.prompt_tokens == 34
    assert responses[0].request_id != again[0].request_id
    assert responses[0].started.seed != again[0].started.seed
    assert 0 < responses[-1].timings.first_token_seconds <= responses[-1].timings.total_seconds


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "input is missing"),
        ({"chat": {}}, "messages"),
        ({"chat": {"messages": [{}]}}, "role"),
        ({"chat": {"messages": [{"role": "user"}], "template_args_json": "[]"}}, "JSON object"),
    ],
)
def test_a_bad_input_is_named(echo, fields, cause):
    with inference(echo) as stub, pytest.raises(grpc.RpcError, match=cause) as raised:
        next(stub.Generate(pb.GenerateRequest(**fields)))
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_late_reader_gets_everything_in_messages_that_it_accepts(echo):
    submits = [grpc_request([28], str(index), max_tokens=600, logprobs=20) for index in range(32)]
    with inference(echo) as stub:
        messages = stub.GenerateBatch(iter([pb.GenerateBatchRequest(submits=submits)]))
        first = next(messages)
        wait_until(lambda: stats(echo)["running"] == 0)
        messages = [first, *messages]
    assert sum(message.ByteSize() for message in messages) > 4 << 20
    assert [len(read_grpc(each).logprobs) for each in by_request(messages).values()] == [600] * 32
