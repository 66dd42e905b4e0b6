"""The parts of the Python SDK that do no I/O."""

import inspect
import random

import numpy
import pytest
from google.protobuf import json_format

from radixmesh.client import AsyncClient, Client, Embeddings, InvalidRequestError, Options, Request
from radixmesh.client.batch import Batch, Update
from radixmesh.client.requests import FIELDS, generation
from radixmesh.v1 import inference_pb2 as pb
from tests.clients.cases import C


def test_both_clients_take_the_same_arguments():
    def methods(kind):
        return {
            name.replace("aclose", "close"): inspect.signature(method).parameters
            for name, method in vars(kind).items()
            if name == "__init__" or not name.startswith("_")
        }

    assert methods(Client) == methods(AsyncClient)


def test_none_is_unset_and_zero_is_not():
    assert FIELDS.keys() == Options.__annotations__.keys()
    assert generation("a", dict.fromkeys(FIELDS)) == pb.GenerateRequest(text="a")
    zeros = dict.fromkeys(["temperature", "seed", "max_tokens", "n", "top_logprobs"], 0)
    assert json_format.MessageToDict(generation("a", zeros)) == {
        "text": "a",
        "n": 0,
        "sampling": {"temperature": 0, "seed": "0"},
        "stopping": {"maxTokens": 0},
        "logprobs": {},
    }
    assert not generation("a", {"logprobs": False}).HasField("logprobs")


def test_values_with_one_clear_meaning_are_taken():
    options = {
        "stop": "ab",
        "stop_regex": ("c+",),
        "logit_bias": {"5": 1, numpy.int64(6): numpy.float32(2)},
        "max_tokens": numpy.int64(3),
        "template_args": {"mood": "喜"},
    }
    messages = [{**C[0], "name": None, "tool_calls": None}]
    request = generation(Request(messages, **options), {"max_tokens": 9, "top_k": -1})
    assert request.stopping == pb.Stopping(strings=["ab"], patterns=["c+"], max_tokens=3)
    assert request.sampling == pb.Sampling(logit_bias={5: 1, 6: 2}, top_k=-1)
    assert request.chat.messages[0].parts[0].text == "Name a colour."
    assert request.chat.template_args_json == '{"mood": "\\u559c"}'


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        (None, {}, "prompt .* NoneType"),
        (b"bytes", {}, "prompt .* bytes"),
        (C[0], {}, "prompt .* dict"),
        ("\ud800", {}, "prompt"),
        (["a", "b"], {}, "generate_batch"),
        (numpy.zeros((1, 3), int), {}, "generate_batch"),
        ([1.5], {}, "prompt"),
        ([1 << 31], {}, "prompt"),
        ([{"content": "a"}], {}, "role"),
        ([{**C[0], "audio": {}}], {}, "audio"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "'text'"),
        (Embeddings([[1.0], [1.0, 2.0]]), {}, "rows"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"temperature": "hot"}, "temperature"),
        ("a", {"logprobs": 5}, "top_logprobs"),
        ("a", {"stop": [1]}, "stop"),
        ("a", {"template_args": {}}, "needs a chat"),
        (C, {"template_args": {"a": object()}}, "template_args"),
    ],
)
def test_what_cannot_be_sent_is_named(prompt, options, words):
    with pytest.raises(InvalidRequestError, match=words):
        generation(prompt, options)


def test_mistakes_in_a_call_are_named():
    with pytest.raises(TypeError, match=r"no option max_new_tokens.* max_tokens"):
        generation("a", {"max_new_tokens": 1})
    with pytest.raises(InvalidRequestError, match="list"):
        Batch("one text", {}, 1)
    twice, sent = Batch(["a", "b"], {"request_id": "same"}, 2).advance()
    assert (twice.position, twice.error.code) == (1, "duplicate_request_id")
    assert [request.text for request in sent.submits] == ["a"]


@pytest.mark.parametrize("seed", range(100))
def test_a_batch_gets_through_a_queue_of_any_size(seed):
    rng = random.Random(seed)
    count, room, max_open = rng.randint(0, 200), rng.randint(1, 30), rng.randint(1, 60)
    batch = Batch(map(str, range(count)), {}, max_open)
    sent, held, answers, ends, refusals = [], [], [], [], 0
    while True:
        sent += [request for message in batch.advance() for request in message.submits]
        assert len(sent) + len(held) + len(answers) <= max_open
        if not batch.running:
            break
        match rng.choice(["admit", "admit", "finish", "deliver", "deliver"]):
            case "admit" if sent and len(held) < room:
                held.append(sent.pop(0))
            case "admit" if sent:
                refusals += 1
                error = pb.Error(code=8, reason="overloaded")
                answers.append(pb.GenerateResponse(request_id=sent.pop(0).request_id, error=error))
            case "finish" if held:
                request = held.pop(rng.randrange(len(held)))
                chunks = [{"deltas": [{"text": request.text}]}]
                response = pb.GenerateResponse(
                    request_id=request.request_id, chunks=chunks, usage={}
                )
                answers.append(response)
            case "deliver" if answers:
                ends += batch.receive(pb.GenerateBatchResponse(responses=[answers.pop(0)]))
    assert all(isinstance(end, Update) and end.done and not end.error for end in ends)
    assert sorted((end.position, end.result.text) for end in ends) == [
        (position, str(position)) for position in range(count)
    ]
    assert refusals <= max_open + count
