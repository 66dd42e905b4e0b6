"""/open_session, /close_session and `session_params`."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from radixmesh.client import Client
from tests.api.clients import events, open_url
from tests.sessions.gateways import KeptFront, post, refused, texts, user


def turn(front, id, ids, name=None, count=2, **params):
    sampling = {"max_new_tokens": count}
    body = {"input_ids": ids, "sampling_params": sampling, "session_params": {"id": id, **params}}
    return post(front, "/generate", rid=name, **body)


def prompt_of(front, id, ids, **params):
    answer = turn(front, id, ids, count=40, **params)
    return answer["output_ids"][: answer["meta_info"]["prompt_tokens"]]


def test_opening_and_closing(front):
    assert post(front, "/open_session", capacity_of_str_len=1000, session_id="mine") == "mine"
    with refused("session_exists") as caught:
        post(front, "/open_session", capacity_of_str_len=1000, session_id="mine")
    assert caught.value.status == 400
    for _ in range(2):
        assert post(front, "/close_session", session_id="mine") is None
    with refused("session_not_found"):
        turn(front, "mine", [10])


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"rid": None, "offset": None, "replace": None}, [20]),
        ({"rid": "a"}, [10, 11, 12, 10, 11, 20]),
        ({"rid": "b", "offset": 0, "replace": False}, [10, 11, 12, 10, 11, 13, 10, 11, 20]),
        ({"rid": "a", "offset": -1}, [10, 11, 12, 10, 20]),
        ({"rid": "b", "offset": 2}, [10, 11, 20]),
        ({"rid": "a", "offset": 1 << 62}, [10, 11, 12, 10, 11, 20]),
        ({"rid": "a", "offset": -99}, [20]),
        ({"rid": "b", "drop_previous_output": True}, [10, 11, 12, 10, 11, 13, 20]),
        ({"rid": "a", "drop_previous_output": True, "offset": -1}, [10, 11, 20]),
    ],
)
def test_a_turn_continues_the_one_that_it_names(front, params, expected):
    id = post(front, "/open_session", capacity_of_str_len=1000)
    turn(front, id, [10, 11, 12], "a")
    turn(front, id, [13], "b", rid="a")
    assert prompt_of(front, id, [20], **params) == expected


def test_a_cut_stays_cut_and_a_fork_takes_the_latest_line(front, client):
    id = post(front, "/open_session")
    turn(front, id, [10, 11, 12], "a")
    turn(front, id, [14], "aside", rid="a")
    turn(front, id, [13], "b", rid="a", offset=1)
    fork = client.fork_session(id)
    assert [each.id for each in fork.turns] == ["a", "b"]
    assert prompt_of(front, fork.id, [20], rid="b") == [10, 13, 10, 13, 20]


def test_branches_that_end_together_are_all_stored(front):
    id = post(front, "/open_session")
    turn(front, id, [10], "root")
    batch = [[100 + rank] for rank in range(24)]
    rids = [answer["meta_info"]["id"] for answer in turn(front, id, batch, rid="root")]
    with ThreadPoolExecutor(8) as pool:
        prompts = list(pool.map(lambda rid: prompt_of(front, id, [20], rid=rid), rids))
    assert prompts == [[10, 10, 10, token, 10, 10, 20] for [token] in batch]


def test_a_streaming_session_is_one_line(front, client):
    id = post(front, "/open_session", streaming=True, timeout=60)
    turn(front, id, [10, 11], "a")
    turn(front, id, [12], "b", rid="a")
    assert prompt_of(front, id, [20], offset=-1) == [10, 11, 10, 11, 12, 10, 20]
    assert prompt_of(front, id, [20], rid="a", offset=-2) == [10, 11, 20]
    for params in {"offset": 1}, {"offset": -3}, {"drop_previous_output": True}:
        with refused("invalid_value"):
            turn(front, id, [20], **params)
    with refused("turn_conflict") as caught:
        turn(front, id, [20], rid="a")
    assert (caught.value.status, client.get_session(id).turn) == (409, 2)
    body = {"text": "a", "stream": True, "session_params": {"id": id}}
    with open_url(front, "/generate", body) as response:
        assert list(events(response))[-1]["meta_info"]["prompt_tokens"] == 8
    assert client.get_session(id).turn == 3


@pytest.mark.parametrize(
    ("params", "code"),
    [
        ({"rid": "unknown"}, "invalid_value"),
        ({"offset": 1}, "invalid_value"),
        ({"offset": "far"}, "invalid_value"),
        ({"replace": True}, "unsupported_parameter"),
        ({"share_history": True}, "unsupported_parameter"),
    ],
)
def test_bad_parameters_are_named(front, params, code):
    with refused(code, "session_params"):
        turn(front, post(front, "/open_session"), [10], **params)


def test_openai_routes_take_session_params(front, client):
    params = {"id": post(front, "/open_session", streaming=True)}
    for count in 2, 7:
        answer = post(front, "/v1/completions", prompt="a b", max_tokens=3, session_params=params)
        assert answer["usage"]["prompt_tokens"] == count
    params = {"id": post(front, "/open_session", streaming=True)}
    answer = post(front, "/v1/chat/completions", messages=user("a"), session_params=params)
    reply = answer["choices"][0]["message"]["content"]
    assert texts(client.get_session(params["id"])) == ["a", reply]


def test_only_a_first_turn_begins_with_bos(smollm2, tmp_path):
    (model := tmp_path / "model").mkdir()
    shutil.copyfile(smollm2 / "config.json", model / "config.json")
    tokenizer = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    tokenizer.post_processor = TemplateProcessing("BOS $A", special_tokens=[("BOS", 1)])
    tokenizer.save(str(model / "tokenizer.json"))
    [a], [b] = (tokenizer.encode(text, add_special_tokens=False).ids for text in "ab")
    with KeptFront(model, tmp_path / "store") as front, Client(front.grpc_address) as client:
        id = client.create_session().id
        for text in "a", "a", "b":  # the first turn is sent twice, and its id is used again
            client.generate(text, session=id, turn_id="same", max_tokens=0)
        assert prompt_of(front, id, [1, 20]) == [1, a, b, 20]
