"""SGLang's /start_profile and /stop_profile."""

from typing import Annotated

import msgspec
from aiohttp import web

from radixmesh.services.gateway import profiles
from radixmesh.services.gateway.fleet import Fleet
from radixmesh.services.gateway.http import io
from radixmesh.services.gateway.http.schema import Schema
from radixmesh.v1alpha.admin_pb2 import StartProfileRequest

_Steps = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]


class StartBody(msgspec.Struct):
    output_dir: str | None = None
    profile_prefix: str | None = None
    start_step: _Steps | None = None
    num_steps: _Steps | None = None
    activities: list[str] | None = None
    with_stack: bool | None = None
    record_shapes: bool | None = None


_START = Schema(StartBody, {"profile_by_stage": (False,), "merge_profiles": (False,)})


def routes(fleet: Fleet) -> io.Routes:
    async def start(request: web.BaseRequest) -> web.Response:
        body = _START.parse(await io.read_object(request) if request.body_exists else {})
        paths = await profiles.start(fleet, StartProfileRequest(**msgspec.structs.asdict(body)))
        return _lines("Start profiling.", *paths)

    async def stop(request: web.BaseRequest) -> web.Response:
        return _lines("Stop profiling.", *await profiles.stop(fleet))

    return {
        "/start_profile": {"GET": start, "POST": start},
        "/stop_profile": {"GET": stop, "POST": stop},
    }


def _lines(*lines: str) -> web.Response:
    return web.Response(text="".join(f"{line}\n" for line in lines))
