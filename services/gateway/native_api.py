"""SGLang's /generate."""

import time
from typing import Any

import msgspec
from aiohttp import web

from radixmesh.services.gateway import http_io, limits
from radixmesh.services.gateway.errors import invalid, unsupported
from radixmesh.services.gateway.gateway import Gateway
from radixmesh.services.gateway.generation import Finish, Generation, Logprob, Output
from radixmesh.services.gateway.request import Draft, Prompt, pack_ids


class SamplingParams(msgspec.Struct):
    max_new_tokens: int | msgspec.UnsetType | None = msgspec.UNSET
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    sampling_seed: int | None = None
    n: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None


class GenerateBody(msgspec.Struct):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: dict[str, Any] | None = None
    stream: bool | None = None
    rid: str | None = None
    return_logprob: bool | None = None
    top_logprobs_num: int | None = None
    return_text_in_logprobs: bool | None = None
    cache_salt: str | None = None


_SAMPLING = http_io.Schema(
    SamplingParams,
    {
        "min_new_tokens": (0,),
        "min_p": (0,),
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "repetition_penalty": (1,),
        "logit_bias": ({},),
        "stop_regex": ([],),
        "spaces_between_special_tokens": (True,),
        "stream_interval": (1,),
    },
)
_BODY = http_io.Schema(
    GenerateBody,
    {
        "logprob_start_len": (-1,),
        "token_ids_logprob": ([],),
        "return_hidden_states": (False,),
        "image_data": ([],),
        "priority": (0,),
    },
)
_NAMES = {
    "request_id": "rid",
    "max_tokens": "max_new_tokens",
    "seed": "sampling_seed",
    "top_logprobs": "top_logprobs_num",
}


def routes(gateway: Gateway) -> http_io.Routes:
    async def generate(request: web.BaseRequest) -> web.StreamResponse:
        body = _BODY.parse(await http_io.read_object(request))
        with gateway.stream(_draft(body)) as stream:
            answer = Answer(stream.generation, body)
            if body.stream:
                return await http_io.send_events(
                    request, stream, lambda output: http_io.event(answer.add(output))
                )
            return http_io.json_response(answer.add(await stream.whole()))

    return {"/generate": {"POST": generate, "PUT": generate}}


def _draft(body: GenerateBody) -> Draft:
    params = _SAMPLING.parse(body.sampling_params or {}, "sampling_params.")
    if body.top_logprobs_num and not body.return_logprob:
        raise invalid("top_logprobs_num", "needs return_logprob")
    limit = params.max_new_tokens
    return Draft(
        names=_NAMES | {"prompt": "text" if body.input_ids is None else "input_ids"},
        chunks_per_second=limits.EVENT_STREAM_CHUNKS if body.stream else limits.SHARED_CHUNKS,
        prompt=_prompt(body),
        request_id=body.rid,
        n=params.n,
        temperature=params.temperature,
        top_p=params.top_p,
        top_k=params.top_k,
        seed=params.sampling_seed,
        max_tokens=None if limit is msgspec.UNSET else limit,
        default_max_tokens=128 if limit is msgspec.UNSET else None,
        stop=http_io.as_list(params.stop),
        stop_token_ids=params.stop_token_ids or (),
        ignore_eos=bool(params.ignore_eos),
        include_stop=bool(params.no_stop_trim),
        top_logprobs=(body.top_logprobs_num or 0) if body.return_logprob else None,
        keep_special_tokens=params.skip_special_tokens is False,
        cache_salt=body.cache_salt or "",
    )


def _prompt(body: GenerateBody) -> Prompt:
    if (body.text is None) == (body.input_ids is None):
        raise invalid("text", "or input_ids is needed, and only one of them")
    if isinstance(body.text, str):
        return body.text
    if body.input_ids is None:
        raise unsupported("text", "it must be one string; send one request for each prompt")
    if body.input_ids and isinstance(body.input_ids[0], list):
        raise unsupported("input_ids", "it must be one list; send one request for each prompt")
    return pack_ids(body.input_ids, "input_ids")


class Answer:
    """Every response holds all output so far, as in SGLang."""

    def __init__(self, generation: Generation, body: GenerateBody) -> None:
        self._generation = generation
        self._body = body
        self._text = ""
        self._token_ids: list[int] = []
        self._logprobs: list[object] = []
        self._top_logprobs: list[object] = []

    def add(self, output: Output) -> dict[str, object]:
        generation = self._generation
        self._text += output.text
        self._token_ids += output.token_ids
        meta: dict[str, object] = {
            "id": generation.request_id,
            "finish_reason": output.finish and _finish_reason(output.finish, output.end),
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": output.end,
            "cached_tokens": generation.cached_tokens,
            "num_retractions": generation.preemptions,
        }
        if self._body.return_logprob:
            self._logprobs += map(self._entry, output.logprobs)
            meta["output_token_logprobs"] = self._logprobs
        if self._body.top_logprobs_num:
            self._top_logprobs += ([*map(self._entry, token.top)] for token in output.logprobs)
            meta["output_top_logprobs"] = self._top_logprobs
        if output.finish:
            meta["e2e_latency"] = time.monotonic() - generation.accepted_at
        return {"text": self._text, "output_ids": self._token_ids, "meta_info": meta}

    def _entry(self, token: Logprob) -> tuple[float, int, str | None]:
        return token.logprob, token.id, token.token if self._body.return_text_in_logprobs else None


def _finish_reason(finish: Finish, length: int) -> dict[str, object]:
    if finish.reason == "length":
        return {"type": "length", "length": length}
    return {"type": "stop", "matched": finish.matched}
