"""Seeded streams of requests that are valid but for one to three faults, and what they get."""

import copy
import http.client
import json
from collections import Counter
from contextlib import closing
from urllib.parse import urlsplit

import grpc
from google.protobuf.descriptor import FieldDescriptor

from radixmesh.services.gateway.http import (
    completion_bodies,
    generate_body,
    pooling,
    responses,
    tokens,
)
from radixmesh.v1 import inference_pb2 as pb
from tests.api.clients import channel_to, strict_json

_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_MESSAGES = [
    {"role": "assistant", "tool_calls": [_CALL]},
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
]
_SCORED = {"return_logprob": True, "sampling_params": {"max_new_tokens": 2}}
BODIES = [
    ("/v1/completions", {"prompt": ["a", [5]], "max_tokens": 2, "logit_bias": {"5": 1}}),
    ("/v1/completions", {"prompt": "a b", "max_tokens": 2, "echo": True, "logprobs": 1}),
    ("/v1/chat/completions", {"messages": _MESSAGES, "max_tokens": 2}),
    ("/v1/responses", {"input": _MESSAGES[1:], "max_output_tokens": 2, "text": {}}),
    ("/generate", {"text": ["a b", "c"], **_SCORED}),
    ("/generate", {"input_ids": [5, 6], "logprob_start_len": 0, "stream": True, **_SCORED}),
    ("/generate", {"input_embeds": [[1, 2]], **_SCORED}),
    ("/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [5]}),
    ("/tokenize", {"messages": _MESSAGES}),
    ("/detokenize", {"tokens": [[5]]}),
]
POOLING_BODIES = [
    ("/v1/embeddings", {"input": ["a", [5]]}),
    ("/v1/classify", {"input": "a"}),
    ("/v1/rerank", {"query": "a", "documents": ["b"]}),
    ("/v1/score", {"query": "a", "items": ["b"]}),
    ("/encode", {"input_ids": [5]}),
]
_STRUCTS = {
    "/v1/completions": completion_bodies.CompletionBody,
    "/v1/chat/completions": completion_bodies.ChatBody,
    "/v1/responses": responses.ResponsesBody,
    "/generate": generate_body.GenerateBody,
    "/v1/score": pooling.ScoreBody,
    "/tokenize": tokens.TokenizeBody,
    "/detokenize": tokens.DetokenizeBody,
    "/v1/embeddings": pooling.EmbeddingsBody,
    "/v1/classify": pooling.ClassifyBody,
    "/v1/rerank": pooling.RerankBody,
    "/encode": pooling.EncodeBody,
    "sampling_params": generate_body.SamplingParams,
}
_LIMITS = "max_tokens", "max_output_tokens", "max_new_tokens"
_INTEGERS = 0, 1, 2, -1, -2, 21, 129, 49152, 2**31 - 1, -(2**31), 2**32 - 1, 2**64 - 1
_FLOATS = 0.0, 0.5, -1.0, 1e-40, 3e38, float("nan"), float("inf")
_TEXTS = "", " ", "\0", "世\r\n", "NaN", "1", "null", "[", "(a*)*b", "{{ 1 }}", "%s{0}", "é" * 300
_VALUES = [None, True, False, -(2**63) - 1, 10**400, 1e308, "\ud800", *_INTEGERS, *_FLOATS, *_TEXTS]
_VALUES += [
    [],
    [[]],
    [[[]]],
    [None],
    [0],
    [[0], 0],
    [2**63],
    [""],
    [{}],
    [True, False],
    [None, [1]],
]
_VALUES += [{}, {"": {}}, {"1": None}, {"9" * 5000: 1}, json.loads('{"a":' * 200 + "0" + "}" * 200)]

REQUESTS = [
    ("Generate", pb.GenerateRequest(text="a b", stopping={"max_tokens": 2})),
    ("Complete", pb.GenerateRequest(tokens={"ids": [5, 6]}, stopping={"max_tokens": 2})),
    (
        "Complete",
        pb.GenerateRequest(chat={"messages": [{"role": "a"}]}, stopping={"max_tokens": 2}),
    ),
    ("Tokenize", pb.TokenizeRequest(text="a")),
    ("Detokenize", pb.DetokenizeRequest(tokens={"ids": [5]})),
    ("GetModel", pb.GetModelRequest()),
]
POOLING_REQUESTS = [
    ("Embed", pb.EmbedRequest(inputs=[{"text": "a"}])),
    ("Classify", pb.ClassifyRequest(inputs=[{"pair": {"first": "a"}}])),
]
_CLIENT_FAULTS = "OK", "INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION"


def send_http(server, rng, count, bodies=BODIES):
    """Counts the statuses. Every answer must be valid JSON, and no server's fault."""
    statuses = Counter()
    with closing(http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60)) as connection:
        for _ in range(count):
            path, body = rng.choice(bodies)
            body = copy.deepcopy(body)
            for _ in range(rng.randint(1, 3)):
                _spoil_json(body, _STRUCTS[path].__struct_fields__, rng)
            data = json.dumps(body).encode()
            connection.request(
                "POST", path, _spoil_bytes(data, rng) if rng.random() < 0.05 else data
            )
            answer = (response := connection.getresponse()).read()
            assert response.status in (200, 400, 404), (path, data[:2000], answer)
            if response.getheader("Content-Type") == "application/json":
                strict_json(answer)
            else:
                assert answer.endswith(b"[DONE]\n\n") or b'"usage"' in answer, (data, answer)
            statuses[response.status] += 1
    return statuses


def send_grpc(server, rng, count, requests=REQUESTS):
    statuses = Counter()
    with channel_to(server) as channel:
        for _ in range(count):
            method, request = rng.choice(requests)
            request = copy.deepcopy(request)
            for _ in range(rng.randint(1, 3)):
                _spoil_message(request, rng)
            data = request.SerializeToString()
            if rng.random() < 0.1:
                data = _spoil_bytes(data, rng)
                if isinstance(request, pb.GenerateRequest):
                    data += pb.GenerateRequest(stopping={"max_tokens": 2}).SerializeToString()
            call = channel.unary_stream(f"/radixmesh.v1.Inference/{method}")(data, timeout=60)
            try:
                list(call)
            except grpc.RpcError:
                assert call.code().name in _CLIENT_FAULTS, (method, data, call.details())
            statuses[call.code().name] += 1
    return statuses


def _spoil_json(value, names, rng):
    """Leaves a limit on the output in place, so that a request that passes is soon over."""
    keys = list(value) if isinstance(value, dict) else range(len(value))
    names = names if isinstance(value, dict) else ()
    inner = [key for key in keys if isinstance(value[key], dict | list)]
    if inner and rng.random() < 0.5:
        struct = _STRUCTS.get(key := rng.choice(inner))
        _spoil_json(value[key], struct.__struct_fields__ if struct else (), rng)
    elif keys or names:
        key, new = rng.choice([*keys, *names]), copy.deepcopy(rng.choice(_VALUES))
        if key not in _LIMITS or new not in (None, "null"):
            value[key] = new


def _spoil_message(message, rng):
    field = rng.choice(message.DESCRIPTOR.fields)
    target = getattr(message, field.name)
    try:
        if field.name == "logit_bias":
            target[rng.choice(_INTEGERS)] = rng.choice(_FLOATS)
        elif field.message_type:
            _spoil_message(target.add() if field.is_repeated else target, rng)
        else:
            by_type = {
                FieldDescriptor.TYPE_STRING: _TEXTS,
                FieldDescriptor.TYPE_FLOAT: _FLOATS,
                FieldDescriptor.TYPE_BOOL: (True, False),
                FieldDescriptor.TYPE_BYTES: (b"", b"\xff"),
            }
            value = rng.choice(by_type.get(field.type, _INTEGERS))
            target.append(value) if field.is_repeated else setattr(message, field.name, value)
    except ValueError:  # the field's type cannot hold it
        _spoil_message(message, rng)


def _spoil_bytes(data, rng):
    at = rng.randint(0, len(data))
    return data[:at] + rng.randbytes(rng.randint(0, 2)) + data[at + rng.choice([0, 1, 999]) :]
