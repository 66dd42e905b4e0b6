"""SGLang's /load_lora_adapter and /unload_lora_adapter, and the list of adapters."""

from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
from aiohttp import web

from radixmesh.services.gateway.adapters.keeper import Keeper
from radixmesh.services.gateway.errors import ApiError, Reason
from radixmesh.services.gateway.http import io
from radixmesh.services.gateway.http.schema import Json, Schema
from radixmesh.services.gateway.http.status import as_json


class UnloadBody(msgspec.Struct):
    lora_name: str


class LoadBody(UnloadBody):
    lora_path: str
    pinned: bool | None = None


_LOAD, _UNLOAD = Schema(LoadBody), Schema(UnloadBody)
_PARAMS = {"name": "lora_name", "path": "lora_path"}


def routes(keeper: Keeper) -> io.Routes:
    async def load(fields: Json) -> None:
        body = _LOAD.parse(fields)
        await keeper.load(body.lora_name, body.lora_path, bool(body.pinned))

    async def unload(fields: Json) -> None:
        await keeper.unload(_UNLOAD.parse(fields).lora_name)

    async def answer(
        change: Callable[[Json], Awaitable[None]], request: web.BaseRequest
    ) -> web.Response:
        """A failure has SGLang's fields beside our `error`."""
        result: Json = {"success": True, "error_message": ""}
        status = 200
        try:
            await change(await io.read_object(request))
        except ApiError as error:
            if error.retryable:
                raise
            error.param = _PARAMS.get(error.param or "", error.param)
            status = 400 if error.reason is Reason.MODEL_NOT_FOUND else error.reason.http_status
            result = {"success": False, "error_message": error.message, **io.error_body(error)}
        result["loaded_adapters"] = {each.name: each.path for each in keeper.listed().adapters}
        return io.json_response(result, status)

    async def listed(request: web.BaseRequest) -> web.Response:
        return as_json(keeper.listed())

    return {
        "/load_lora_adapter": {"POST": partial(answer, load)},
        "/unload_lora_adapter": {"POST": partial(answer, unload)},
        "/v1alpha/adapters": {"GET": listed},
    }
