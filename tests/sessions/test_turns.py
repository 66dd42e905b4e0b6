"""The service Sessions, and turns over gRPC."""

import asyncio
import time

import grpc
import pytest

from radixmesh.client import AsyncClient, Embeddings, Request
from radixmesh.services.gateway import limits
from radixmesh.v1.inference_pb2 import GenerateRequest
from tests.api.clients import inference, stats
from tests.sessions.gateways import post, refused, texts, user
from tests.support.mesh import wait_until

LONG = {"max_tokens": 3000, "ignore_eos": True}


def test_a_turn_follows_all_earlier_input_and_output(client):
    id = client.create_session().id
    assert client.generate([10, 11], session=id, max_tokens=3).token_ids == [10, 11, 10]
    second = client.generate([12], session=id, expected_turn=1, turn_id="two", max_tokens=6)
    assert (second.token_ids, second.usage.prompt) == ([10, 11, 10, 11, 10, 12], 6)
    assert client.generate([], session=id, max_tokens=0).usage.prompt == 12
    session = client.get_session(id)
    assert (session.turn, session.turns[1].id, session.turns[1].kept_tokens) == (3, "two", 5)
    assert session.turns[1].output_tokens.ids == second.token_ids


def test_a_fork_goes_its_own_way(client):
    id = client.create_session(ttl_seconds=500).id
    for token in 10, 11:
        client.generate([token], session=id, max_tokens=1)
    early, whole = client.fork_session(id, turn=1), client.fork_session(id, new_id=f"{id} é/\n")
    assert (early.turn, whole.turn, whole.ttl_seconds) == (1, 2, 500)
    assert client.fork_session(id, turn=0).turn == 0
    assert client.generate([12], session=early.id, max_tokens=3).token_ids == [10, 10, 12]
    assert client.get_session(id).turns == whole.turns
    with refused("invalid_value", "has 2 turns"):
        client.fork_session(id, turn=3)
    with refused("session_exists"):
        client.fork_session(id, new_id=early.id)
    assert [client.delete_session(id), client.delete_session(id)] == [True, False]
    assert client.generate([13], session=whole.id, max_tokens=1).usage.prompt == 5


@pytest.mark.parametrize("options", [{}, {"stop": "helpful"}, {"skip_text": True}])
def test_a_chat_keeps_the_reply_as_text(client, options):
    id, plain = client.create_session().id, {"stop": options.get("stop")}
    reply = client.generate(user("one"), **plain).text
    given = client.generate(user("one"), session=id, **options).text
    assert given == ("" if "skip_text" in options else reply)
    assert texts(client.get_session(id)) == ["one", reply]


def test_a_continued_message_stays_one_message(client):
    id, begun = client.create_session().id, {"role": "assistant", "content": "It is"}
    rest = client.generate([*user("a"), begun], session=id, continue_final_message=True).text
    whole = client.tokenize([*user("a"), begun | {"content": "It is" + rest}, *user("b")])
    later = client.generate(user("b"), session=id, max_tokens=len(whole), ignore_eos=True)
    assert later.token_ids == whole


def test_batches_and_the_asyncio_client_take_turns(front):
    async def run():
        async with AsyncClient(front.grpc_address) as client:
            ids = [(await client.create_session()).id for _ in range(3)]
            turns = [Request([10 + rank], session=id) for rank, id in enumerate(ids)]
            await client.generate_batch(turns, max_tokens=1)
            results = await client.generate_batch(turns, max_tokens=1)
            assert [result.usage.prompt for result in results] == [3, 3, 3]
            assert (await client.fork_session(ids[0])).turn == 2
            assert await client.delete_session(ids[0])
            assert (await client.get_session(ids[1])).turn == 2

    asyncio.run(run())


@pytest.mark.parametrize(
    ("prompt", "options", "code"),
    [
        ([10], {"expected_turn": 0}, "turn_conflict"),
        ([10], {"expected_turn": 2}, "turn_conflict"),
        ([10], {"session": "none such"}, "session_not_found"),
        ([10], {"session": ""}, "invalid_value"),
        ([10], {"session": "a" * 257}, "invalid_value"),
        ([10], {"turn_id": "a" * 257}, "invalid_value"),
        ([10], {"n": 2}, "invalid_value"),
        ([10], {"seed": 429}, "overloaded"),
        ([-1], {}, "invalid_value"),
        ([10] * 4095, {}, "context_length_exceeded"),
        (" a" * 5000, {}, "context_length_exceeded"),
        (user("a"), {}, "invalid_value"),
        (Embeddings([[0.0, 0.0]]), {}, "invalid_value"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_refused_turn_changes_nothing(client, prompt, options, code):
    id = client.create_session().id
    client.generate([10], session=id, max_tokens=1)
    before = client.get_session(id)
    with refused(code):
        client.generate(prompt, **{"session": id, "max_tokens": 1} | options)
    assert client.get_session(id) == before


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf"), 30 * 86400 + 1])
def test_a_time_to_live_is_bounded(client, seconds):
    with refused("invalid_value", "at most 2592000 seconds"):
        client.create_session(ttl_seconds=seconds)


def test_a_cancelled_turn_changes_nothing(front, client):
    id = client.create_session().id
    with client.stream([10], session=id, **LONG) as stream:
        next(stream)
    with client.stream([10], session=id, request_id="doomed", **LONG) as stream:
        next(stream)
        post(front, "/abort_request", rid="doomed")
        assert list(stream)[-1].finish_reason == "cancelled"
    wait_until(lambda: not stats(front)["running"])
    assert client.get_session(id).turn == 0


@pytest.mark.parametrize("made_again", [False, True])
def test_a_turn_does_not_bring_a_deleted_session_back(client, made_again):
    id = client.create_session().id
    next(stream := client.stream([10], session=id, max_tokens=1000))
    client.delete_session(id)
    if made_again:
        client.create_session(id)
    with refused("turn_conflict" if made_again else "session_not_found"):
        list(stream)
    assert stream.result.finish_reason is None


def test_a_session_expires_when_it_is_idle(client):
    idle, busy = (client.create_session(ttl_seconds=1.5).id for _ in range(2))
    for _ in range(6):
        client.generate([10], session=busy, max_tokens=1)
        time.sleep(0.3)
    assert client.get_session(busy).turn == 6
    with refused("session_not_found") as caught:
        client.get_session(idle)
    assert caught.value.status is grpc.StatusCode.NOT_FOUND
    assert client.create_session(idle).turn == 0


def test_a_turn_that_is_sent_again_is_stored_once(client):
    id = client.create_session().id
    turn = {"session": id, "turn_id": "one", "expected_turn": 0}
    for count in 2, 2, 3:  # the last draws other tokens, which replace the first
        assert client.generate("a b", max_tokens=count, **turn).usage.prompt == 2
        assert [len(each.output_tokens.ids) for each in client.get_session(id).turns] == [count]
    client.generate(" c", session=id, turn_id="one", max_tokens=1)  # other input: a new turn
    before = client.get_session(id)
    assert before.turn == 2
    client.generate("a b", max_tokens=3, **turn)
    with refused("turn_conflict"):
        client.generate("a b", max_tokens=4, **turn)
    assert client.get_session(id) == before


def test_an_abandoned_attempt_does_not_replace_a_later_one(client):
    turn = {"session": client.create_session().id, "turn_id": "one"}
    next(abandoned := client.stream([10], max_tokens=1000, **turn))
    client.generate([10], max_tokens=1, **turn)
    with refused("turn_conflict"):
        list(abandoned)
    assert client.get_session(turn["session"]).turns[0].output_tokens.ids == [10]


def test_a_reply_is_whole_after_a_recovery(front, client):
    id = client.create_session().id
    next(stream := client.stream(user("héllo 🙂"), session=id, max_tokens=700, ignore_eos=True))
    front.kill("detokenizer")
    front.start("detokenizer")
    list(stream)
    assert texts(client.get_session(id)) == ["héllo 🙂", stream.result.text]


def test_a_conversation_with_too_many_messages_is_full(front, client):
    id, many = client.create_session().id, user("a") * (limits.MESSAGES - 1)
    client.generate(user("a"), session=id, max_tokens=1)
    with refused("session_full", "4096 messages, not 4097"):
        client.generate(many, session=id)
    first = post(front, "/v1/responses", input="a", max_output_tokens=1)["id"]
    with refused("session_full", "4096 messages, not 4097"):
        post(front, "/v1/responses", input=many, previous_response_id=first)


def test_a_session_has_a_size_limit(front, client):
    id, hidden = client.create_session().id, "a" * limits.RECORD_BYTES
    message = {"role": "user", "parts": [{"reasoning": hidden}]}
    with inference(front) as stub, pytest.raises(grpc.RpcError, match="may have 8388608 bytes"):
        stub.Complete(GenerateRequest(chat={"messages": [message]}, session={"id": id}))
