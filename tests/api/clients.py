"""One call in one shape, over each protocol, so that a test can run on all of them."""

import json
import urllib.error
import urllib.request
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

import grpc
from google.protobuf import any_pb2, empty_pb2, unknown_fields, wrappers_pb2

from radixmesh.v1 import inference_pb2 as pb
from radixmesh.v1.inference_pb2_grpc import InferenceStub

GRPC = "grpc", "batch", "complete"
NATIVE = "generate", "generate stream"
PROTOCOLS = *GRPC, *NATIVE, "completions", "completions stream"
"""These take text or token ids."""
CHAT_PROTOCOLS = *GRPC, "chat", "chat stream", "responses", "responses stream"
"""These take messages."""


class Refused(Exception):
    """`status` is an HTTP status, or the name of a gRPC status."""

    def __init__(self, status, code, message):
        super().__init__(message)
        self.status, self.code = status, code


@dataclass
class Result:
    """One choice. Completions and Responses count tokens only for a single one."""

    text: str = ""
    tokens: int = 0
    prompt_tokens: int = 0
    finish: str | None = None
    matched: str | int | None = None
    logprobs: list[float] = field(default_factory=list)
    cached_tokens: int = field(default=0, compare=False)
    prompt_logprobs: list[float] = field(default_factory=list)
    chosen: list[list[float]] = field(default_factory=list)
    """For each scored position of prompt and output."""
    states: list[list[float]] = field(default_factory=list)
    """For each position of prompt and output."""


def strict_json(data):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(data, parse_constant=refuse)


def open_url(server, path, body=None):
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    try:
        return urllib.request.urlopen(server.url + path, data, timeout=120)
    except urllib.error.HTTPError as response:
        with response:
            error = strict_json(response.read())["error"]
        raise Refused(response.code, error["code"], error["message"]) from None


def fetch(server, path, body=None):
    with open_url(server, path, body) as response:
        return strict_json(response.read())


def events(response):
    """A stream's events. One that ends without [DONE], a last event or an error fails the test."""
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line.startswith(b"data: "):
            if error := (event := strict_json(line.removeprefix(b"data: "))).get("error"):
                raise Refused(response.status, error["code"], error["message"])
            yield event
            if event.get("type") in ("response.completed", "response.incomplete"):
                return
    raise AssertionError("the stream was cut off")


def stats(server):
    return fetch(server, "/server_info")["internal_states"][0]


def channel_to(server):
    return grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)])


@contextmanager
def inference(server):
    with channel_to(server) as channel:
        yield InferenceStub(channel)


def grpc_request(prompt, request_id="a", *, model="", n=None, cache_salt="", **options):
    def take(*same, **names):
        names |= {name: name for name in same}
        return {new: options.pop(old) for new, old in names.items() if old in options}

    if "logit_bias" in options:
        options["logit_bias"] = {int(key): bias for key, bias in options["logit_bias"].items()}
    scoring = take(top_k="logprobs", token_ids="chosen")
    if options.pop("score", False):
        scoring["prompt_start"] = 0
    states = options.pop("states", False)
    request = pb.GenerateRequest(
        request_id=request_id,
        model=model,
        n=n,
        cache_salt=cache_salt,
        **_grpc_input(prompt),
        sampling=take(*pb.Sampling.DESCRIPTOR.fields_by_name),
        stopping=take("max_tokens", "min_tokens", "ignore_eos", include_stop="no_stop_trim")
        | take(strings="stop", patterns="stop_regex", token_ids="stop_token_ids"),
        logprobs=None if scoring.get("top_k") is None else scoring,
        output=pb.OutputOptions(
            keep_special_tokens=not options.pop("skip_special_tokens", True),
            hidden_states=states,
            prompt_hidden_states=states,
        ),
    )
    assert not options
    return request


def read_grpc(responses):
    (result,) = read_grpc_choices(responses)
    return result


def read_grpc_choices(responses):
    results = defaultdict(Result)
    for number, response in enumerate(responses):
        if response.HasField("error"):
            status = next(s for s in grpc.StatusCode if s.value[0] == response.error.code)
            raise Refused(status.name, response.error.reason, response.error.message)
        assert response.HasField("started") == (number == 0)
        first = results[0]
        if scored := response.prompt_logprobs.entries:
            assert response.prompt_logprobs.offset == 1 + len(first.prompt_logprobs)
            assert not first.tokens
            first.prompt_logprobs += [token.logprob for token in scored]
            first.chosen += _chosen(scored)
        first.states += _rows(response.prompt_hidden_states)
        for chunk in response.chunks:
            result = results[chunk.index]
            assert (chunk.token_offset, result.finish) == (result.tokens, None)
            result.tokens += len(chunk.token_ids)
            result.text += "".join(delta.text for delta in chunk.deltas)
            result.logprobs += [token.logprob for token in chunk.logprobs]
            result.chosen += _chosen(chunk.logprobs)
            result.states += _rows(chunk.hidden_states)
            if chunk.HasField("finish"):
                result.finish = pb.FinishReason.Name(chunk.finish.reason).split("_")[-1].lower()
                kind = chunk.finish.WhichOneof("matched")
                result.matched = kind and getattr(chunk.finish, kind)
    assert response.usage.output == sum(result.tokens for result in results.values())
    for result in results.values():
        result.prompt_tokens, result.cached_tokens = response.usage.prompt, response.usage.cached
    return _in_order(results)


def read_openai(chunks):
    results = defaultdict(Result)
    for chunk in chunks:
        for choice in chunk["choices"]:
            result, scored = results[choice["index"]], choice["logprobs"] or {}
            assert result.finish is None
            if "text" in choice:
                result.text += choice["text"]
                result.logprobs += scored.get("token_logprobs", [])
            else:
                result.text += (choice.get("delta") or choice["message"])["content"]
                result.logprobs += [token["logprob"] for token in scored.get("content", [])]
            result.finish, result.matched = choice["finish_reason"], choice.get("matched_stop")
    usage = chunk["usage"]
    for result in results.values():
        result.tokens = usage["completion_tokens"] if len(results) == 1 else 0
        result.prompt_tokens = usage["prompt_tokens"]
        result.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        if result.logprobs[:1] == [None]:
            scored, count = result.logprobs, result.prompt_tokens
            result.prompt_logprobs, result.logprobs = scored[1:count], scored[count:]
    return _in_order(results)


def read_responses(events):
    *earlier, last = events
    response = last.get("response", last)
    (part,), usage = response["output"][0]["content"], response["usage"]
    if earlier:
        deltas = [each for each in earlier if each["type"] == "response.output_text.delta"]
        assert "".join(each["delta"] for each in deltas) == part["text"]
        assert [token for each in deltas for token in each["logprobs"]] == part["logprobs"]
    finish = {"completed": "stop", "incomplete": "length"}[response["status"]]
    logprobs = [token["logprob"] for token in part["logprobs"]]
    counts = usage["output_tokens"], usage["input_tokens"]
    return [Result(part["text"], *counts, finish, None, logprobs)]


def read_native(answers):
    latest = {}
    for each in answers:
        for place, answer in enumerate(each if isinstance(each, list) else [each]):
            index = answer.get("index", place)
            assert answer["text"].startswith(latest.get(index, answer)["text"])
            latest[index] = answer
    return [_native_result(answer) for answer in _in_order(latest)]


def call(server, protocol, prompt, **options):
    (result,) = choices(server, protocol, prompt, **options)
    return result


def choices(server, protocol, prompt, **options):
    """Options have the names of /v1/completions. Besides, there are `score` (the prompt),
    `chosen` (ids to score) and `states`. A prompt may also be messages, or rows of embeddings."""
    if protocol in GRPC:
        return _call_grpc(server, protocol, grpc_request(prompt, **options))
    route, *stream = protocol.split()
    path, read, body = _ROUTES[route]
    with open_url(server, path, body(prompt, **options) | {"stream": bool(stream)}) as response:
        return read(events(response) if stream else [strict_json(response.read())])


@contextmanager
def refusals():
    try:
        yield
    except grpc.RpcError as error:
        details = dict(error.trailing_metadata())["grpc-status-details-bin"]
        raise Refused(error.code().name, error_info(details), error.details()) from None


def error_details(status):
    """Of a google.rpc.Status, read with messages that have the same field numbers."""
    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(status))
    return [any_pb2.Any.FromString(field.data) for field in fields if field.field_number == 3]


def error_info(status):
    details = error_details(status)
    assert details[0].type_url == "type.googleapis.com/google.rpc.ErrorInfo"
    return wrappers_pb2.StringValue.FromString(details[0].value).value


def _call_grpc(server, protocol, request):
    with inference(server) as stub, refusals():
        if protocol == "batch":
            messages = stub.GenerateBatch(iter([pb.GenerateBatchRequest(submits=[request])]))
            return read_grpc_choices(each for message in messages for each in message.responses)
        responses = stub.Generate(request) if protocol == "grpc" else [stub.Complete(request)]
        return read_grpc_choices(responses)


def _grpc_input(prompt):
    if isinstance(prompt, str):
        return {"text": prompt}
    if prompt and isinstance(prompt[0], dict):
        messages = [{"role": each["role"], "parts": [{"text": each["content"]}]} for each in prompt]
        return {"chat": {"messages": messages}}
    if prompt and isinstance(prompt[0], list):
        values = [value for row in prompt for value in row]
        return {"embeddings": {"columns": len(prompt[0]), "values": values}}
    return {"tokens": {"ids": prompt}}


def _in_order(by_index):
    return [by_index[index] for index in range(len(by_index))]


def _chosen(tokens):
    return [[other.logprob for other in token.chosen] for token in tokens if token.chosen]


def _rows(matrix):
    values, width = matrix.values, matrix.columns or 1
    return [values[start : start + width] for start in range(0, len(values), width)]


def _native_result(answer):
    meta = answer["meta_info"]
    assert len(answer["output_ids"]) == meta["completion_tokens"]
    chosen = meta.get("input_token_ids_logprobs", []) + meta.get("output_token_ids_logprobs", [])
    prompt_states, *states = meta.get("hidden_states", [[]])
    return Result(
        answer["text"],
        meta["completion_tokens"],
        meta["prompt_tokens"],
        meta["finish_reason"]["type"],
        meta["finish_reason"].get("matched"),
        [entry[0] for entry in meta.get("output_token_logprobs", [])],
        meta["cached_tokens"],
        [entry[0] for entry in meta.get("input_token_logprobs", [])[1:]],
        [[entry[0] for entry in position] for position in chosen if position],
        prompt_states + states,
    )


def _native_body(prompt, logprobs=None, cache_salt=None, score=False, chosen=None, **options):
    names = {
        "max_tokens": "max_new_tokens",
        "min_tokens": "min_new_tokens",
        "seed": "sampling_seed",
    }
    kinds = {"text": "text", "tokens": "input_ids", "embeddings": "input_embeds"}
    return {
        kinds[next(iter(_grpc_input(prompt[:1])))]: prompt,
        "return_hidden_states": options.pop("states", False),
        "sampling_params": {names.get(name, name): value for name, value in options.items()},
        "return_logprob": logprobs is not None,
        "logprob_start_len": 0 if score else None,
        "top_logprobs_num": logprobs,
        "token_ids_logprob": chosen,
        "cache_salt": cache_salt,
    }


def _completion_body(prompt, score=False, **options):
    return {"prompt": prompt, "echo": score, "stream_options": {"include_usage": True}, **options}


def _chat_body(messages, logprobs=None, **options):
    scoring = {"logprobs": logprobs is not None, "top_logprobs": logprobs}
    return {"messages": messages, "stream_options": {"include_usage": True}, **scoring, **options}


def _responses_body(messages, logprobs=None, max_tokens=None, **options):
    include = [] if logprobs is None else ["message.output_text.logprobs"]
    scoring = {"include": include, "top_logprobs": logprobs}
    return {"input": messages, "max_output_tokens": max_tokens, **scoring, **options}


_ROUTES = {
    "generate": ("/generate", read_native, _native_body),
    "completions": ("/v1/completions", read_openai, _completion_body),
    "chat": ("/v1/chat/completions", read_openai, _chat_body),
    "responses": ("/v1/responses", read_responses, _responses_body),
}
