"""SGLang's routes for weights, pauses and memory, and the same calls as v1alpha has them."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from aiohttp import web

from radixmesh.services.gateway.errors import ApiError, Reason, invalid, unsupported
from radixmesh.services.gateway.http import io
from radixmesh.services.gateway.http.schema import Json, Schema
from radixmesh.services.gateway.updates.calls import Updates
from radixmesh.v1alpha.admin_pb2 import UpdateWeightsRequest, Weights


class UpdateBody(msgspec.Struct, kw_only=True):
    weight_version: str | int | None = None
    abort_all_requests: bool | None = None
    keep_pause: bool | None = None


class DiskBody(UpdateBody):
    model_path: str
    load_format: str | None = None


class TensorBody(UpdateBody):
    tensor_paths: list[str]


class VersionBody(msgspec.Struct):
    new_version: str | int
    abort_all_requests: bool = True


class PauseBody(msgspec.Struct):
    mode: str | None = None


class EmptyBody(msgspec.Struct):
    pass


class MemoryBody(msgspec.Struct):
    tags: list[str] | None = None


_NEUTRAL = {
    "flush_cache": (True,),
    "torch_empty_cache": (True, False),  # Every update does it. False does not forbid that.
    "recapture_cuda_graph": (False,),
    "is_async": (False,),
    "token_step": (0,),
}
_DISK, _TENSOR = Schema(DiskBody, _NEUTRAL), Schema(TensorBody, _NEUTRAL)
_VERSION, _PAUSE, _MEMORY = Schema(VersionBody), Schema(PauseBody), Schema(MemoryBody)
_CONTINUE = Schema(EmptyBody, {"torch_empty_cache": (False,)})

_Call = Callable[[dict[str, Any]], Awaitable[Json]]


def routes(updates: Updates) -> io.Routes:
    async def update(body: UpdateBody, needed: str) -> Json:
        fields = msgspec.structs.asdict(body)
        if not fields[needed]:
            raise invalid(needed, "must not be empty")
        if body.weight_version is not None:
            fields["weight_version"] = str(body.weight_version)
        state = await updates.update(UpdateWeightsRequest(**fields))
        answer = _done(state, f"The weights are now version {state.weight_version}.")
        return answer | {"num_paused_requests": state.held_sequences}

    async def from_disk(fields: dict[str, Any]) -> Json:
        return await update(_DISK.parse(fields), "model_path")

    async def from_tensor(fields: dict[str, Any]) -> Json:
        if "serialized_named_tensors" in fields:
            advice = "pickles are never read; save safetensors files, and send tensor_paths"
            raise unsupported("serialized_named_tensors", advice)
        return await update(_TENSOR.parse(fields), "tensor_paths")

    async def rename(fields: dict[str, Any]) -> Json:
        body = _VERSION.parse(fields)
        if not (name := str(body.new_version)):
            raise invalid("new_version", "must not be empty")
        request = UpdateWeightsRequest(
            weight_version=name, abort_all_requests=body.abort_all_requests
        )
        state = await updates.update(request)
        return _done(state, f"The weights are now version {name}.") | {"new_version": name}

    async def pause(fields: dict[str, Any]) -> Json:
        state = await updates.pause(_PAUSE.parse(fields).mode or "")
        return _done(state, "Generation is paused.") | {"status": "ok"}

    async def go_on(fields: dict[str, Any]) -> Json:
        _CONTINUE.parse(fields)
        return _done(await updates.go_on(), "Generation continues.") | {"status": "ok"}

    async def release(fields: dict[str, Any]) -> Json:
        return _done(await updates.release(_MEMORY.parse(fields).tags or ()), "Released.")

    async def resume(fields: dict[str, Any]) -> Json:
        return _done(await updates.resume(_MEMORY.parse(fields).tags or ()), "Resumed.")

    async def state(request: web.BaseRequest) -> web.Response:
        return io.json_response(_fields(updates.state()))

    return {
        "/update_weights_from_disk": {"POST": _handler(from_disk)},
        "/update_weights_from_tensor": {"POST": _handler(from_tensor)},
        "/update_weight_version": {"POST": _handler(rename)},
        "/pause_generation": {"POST": _handler(pause)},
        "/continue_generation": {"POST": _handler(go_on)},
        "/release_memory_occupation": {"POST": _handler(release)},
        "/resume_memory_occupation": {"POST": _handler(resume)},
        "/v1alpha/weights": {"GET": state},
    }


def _handler(call: _Call) -> Callable[[web.BaseRequest], Awaitable[web.Response]]:
    async def handle(request: web.BaseRequest) -> web.Response:
        fields = await io.read_object(request) if request.body_exists else {}
        try:
            return io.json_response(await call(fields))
        except ApiError as error:
            if error.reason is not Reason.UPDATE_FAILED:
                raise
            failure = {"success": False, "message": error.message, "num_paused_requests": 0}
            return io.json_response(failure | io.error_body(error), 400)

    return handle


def _done(state: Weights, message: str) -> Json:
    return {"success": True, "message": message, **_fields(state)}


def _fields(state: Weights) -> Json:
    values = {field.name: getattr(state, field.name) for field in Weights.DESCRIPTOR.fields}
    return values | {"tensor_paths": list(state.tensor_paths), "released": list(state.released)}
