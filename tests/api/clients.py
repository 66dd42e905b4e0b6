"""One call in one shape, over each protocol, so that a test can run on all of them."""

import json
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass, field

import grpc
from google.protobuf import any_pb2, empty_pb2, unknown_fields, wrappers_pb2

from radixmesh.v1 import inference_pb2 as pb
from radixmesh.v1.inference_pb2_grpc import InferenceStub

PROTOCOLS = "grpc", "batch", "generate", "generate stream", "completions", "completions stream"


class Refused(Exception):
    """`status` is an HTTP status, or the name of a gRPC status."""

    def __init__(self, status, code, message):
        super().__init__(message)
        self.status, self.code = status, code


@dataclass
class Result:
    text: str = ""
    tokens: int = 0
    prompt_tokens: int = 0
    finish: str | None = None
    matched: str | int | None = None
    logprobs: list[float] = field(default_factory=list)
    cached_tokens: int = field(default=0, compare=False)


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
    """A stream's events. One that ends without [DONE] or an error fails the test."""
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line.strip():
            if error := (event := strict_json(line.removeprefix(b"data: "))).get("error"):
                raise Refused(response.status, error["code"], error["message"])
            yield event
    raise AssertionError("the stream was cut off")


def stats(server):
    return fetch(server, "/server_info")["internal_states"][0]


@contextmanager
def inference(server):
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield InferenceStub(channel)


def grpc_request(prompt, request_id="a", *, logprobs=None, model="", n=None, **options):
    def take(**names):
        return {new: options.pop(old) for new, old in names.items() if old in options}

    request = pb.GenerateRequest(
        request_id=request_id,
        model=model,
        n=n,
        **{"text": prompt} if isinstance(prompt, str) else {"tokens": pb.Tokens(ids=prompt)},
        sampling=take(temperature="temperature", top_p="top_p", top_k="top_k", seed="seed"),
        stopping=take(strings="stop", token_ids="stop_token_ids", include_stop="no_stop_trim")
        | take(max_tokens="max_tokens", ignore_eos="ignore_eos"),
        logprobs=None if logprobs is None else pb.LogprobOptions(top_k=logprobs),
        output=pb.OutputOptions(keep_special_tokens=not options.pop("skip_special_tokens", True)),
        **take(cache_salt="cache_salt"),
    )
    assert not options
    return request


def read_grpc(responses):
    result = Result()
    for response in responses:
        if response.HasField("error"):
            status = next(s for s in grpc.StatusCode if s.value[0] == response.error.code)
            raise Refused(status.name, response.error.reason, response.error.message)
        assert response.HasField("started") == (result.tokens == 0)
        for chunk in response.chunks:
            assert (chunk.token_offset, result.finish) == (result.tokens, None)
            result.tokens += len(chunk.token_ids)
            result.text += "".join(delta.text for delta in chunk.deltas)
            result.logprobs += [token.logprob for token in chunk.logprobs]
            if chunk.HasField("finish"):
                result.finish = pb.FinishReason.Name(chunk.finish.reason).split("_")[-1].lower()
                kind = chunk.finish.WhichOneof("matched")
                result.matched = kind and getattr(chunk.finish, kind)
    assert response.usage.output == result.tokens
    result.prompt_tokens, result.cached_tokens = response.usage.prompt, response.usage.cached
    return result


def read_openai(chunks):
    result = Result()
    for chunk in chunks:
        for choice in chunk["choices"]:
            assert result.finish is None
            result.text += choice["text"]
            result.logprobs += choice["logprobs"]["token_logprobs"] if choice["logprobs"] else []
            result.finish, result.matched = choice["finish_reason"], choice.get("matched_stop")
    usage = chunk["usage"]
    result.tokens, result.prompt_tokens = usage["completion_tokens"], usage["prompt_tokens"]
    result.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
    return result


def read_native(answers):
    text = ""
    for answer in answers:
        assert answer["text"].startswith(text)
        text = answer["text"]
    meta = answer["meta_info"]
    assert len(answer["output_ids"]) == meta["completion_tokens"]
    return Result(
        text,
        meta["completion_tokens"],
        meta["prompt_tokens"],
        meta["finish_reason"]["type"],
        meta["finish_reason"].get("matched"),
        [entry[0] for entry in meta.get("output_token_logprobs", [])],
        meta["cached_tokens"],
    )


def call(server, protocol, prompt, **options):
    """Options have the names of /v1/completions."""
    if protocol in ("grpc", "batch"):
        return _call_grpc(server, protocol, grpc_request(prompt, **options))
    route, *stream = protocol.split()
    if route == "generate":
        path, read, body = "/generate", read_native, _native_body(prompt, **options)
    else:
        path, read = "/v1/completions", read_openai
        body = {"prompt": prompt, "stream_options": {"include_usage": True}, **options}
    with open_url(server, path, body | {"stream": bool(stream)}) as response:
        return read(events(response) if stream else [strict_json(response.read())])


def _call_grpc(server, protocol, request):
    with inference(server) as stub:
        if protocol == "batch":
            messages = stub.GenerateBatch(iter([pb.GenerateBatchRequest(submits=[request])]))
            return read_grpc(response for message in messages for response in message.responses)
        try:
            return read_grpc(stub.Generate(request))
        except grpc.RpcError as error:
            details = dict(error.trailing_metadata())["grpc-status-details-bin"]
            raise Refused(error.code().name, error_info(details), error.details()) from None


def error_info(status):
    """The reason in a google.rpc.Status, read with messages that have the same field numbers."""
    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(status))
    details = [any_pb2.Any.FromString(field.data) for field in fields if field.field_number == 3]
    assert details[0].type_url == "type.googleapis.com/google.rpc.ErrorInfo"
    return wrappers_pb2.StringValue.FromString(details[0].value).value


def _native_body(prompt, logprobs=None, cache_salt=None, **options):
    names = {"max_tokens": "max_new_tokens", "seed": "sampling_seed"}
    return {
        "text" if isinstance(prompt, str) else "input_ids": prompt,
        "sampling_params": {names.get(name, name): value for name, value in options.items()},
        "return_logprob": logprobs is not None,
        "top_logprobs_num": logprobs,
        "cache_salt": cache_salt,
    }
