"""The routes that tell about the server, or manage it."""

import dataclasses
import time

from aiohttp import web

import radixmesh
from radixmesh.mesh.v1.scheduler_pb2 import COMMAND_KIND_FLUSH_CACHE, COMMAND_KIND_STATS
from radixmesh.services.gateway import http_io
from radixmesh.services.gateway.errors import ApiError, Reason, unsupported
from radixmesh.services.gateway.gateway import Gateway
from radixmesh.settings import Settings


class StatusApi:
    def __init__(self, gateway: Gateway, settings: Settings) -> None:
        self._gateway = gateway
        self._settings = settings
        self._created = int(time.time())

    def routes(self) -> http_io.Routes:
        return {
            "/health": {"GET": self.health, "HEAD": self.health},
            "/v1/models": {"GET": self.models},
            "/server_info": {"GET": self.server_info},
            "/flush_cache": {"GET": self.flush_cache, "POST": self.flush_cache},
        }

    async def health(self, request: web.BaseRequest) -> web.Response:
        return web.Response(status=200 if self._gateway.ready else 503)

    async def models(self, request: web.BaseRequest) -> web.Response:
        model = self._gateway.model
        card = {
            "id": model.name,
            "object": "model",
            "created": self._created,
            "owned_by": "radixmesh",
            "max_model_len": model.max_length,
        }
        return http_io.json_response({"object": "list", "data": [card]})

    async def server_info(self, request: web.BaseRequest) -> web.Response:
        stats = (await self._gateway.replica.command(COMMAND_KIND_STATS)).stats
        model = self._gateway.model
        facts, capacity = model.hello.model, model.hello.capacity
        # Other services may have been given other flags: their greeting is what we know of them.
        own_flags = {
            field.name: getattr(self._settings, field.name)
            for field in dataclasses.fields(self._settings)
            if "gateway" in field.metadata["flag"].services
        }
        state = {field.name: getattr(stats, field.name) for field in stats.DESCRIPTOR.fields}
        info = {
            **own_flags,
            "version": radixmesh.__version__,
            "model_path": facts.path,
            "served_model_name": model.name,
            "architecture": facts.architecture,
            "dtype": facts.dtype,
            "device": facts.device,
            "vocab_size": facts.vocab_size,
            "context_length": facts.context_length,
            "page_size": capacity.page_size,
            "max_running_requests": capacity.num_slots,
            "chunked_prefill_size": capacity.max_feed_tokens,
            "max_total_num_tokens": model.pool_tokens,
            "max_req_input_len": model.max_length - 1,
            "internal_states": [state],
        }
        return http_io.json_response(info)

    async def flush_cache(self, request: web.BaseRequest) -> web.Response:
        if request.query.get("timeout", "0") not in ("0", "0.0"):
            raise unsupported("timeout", "leave it out, and try again while the answer is 400")
        reply = await self._gateway.replica.command(COMMAND_KIND_FLUSH_CACHE)
        if reply.error:
            raise ApiError(Reason.BUSY, reply.error)
        return web.Response(text="Cache flushed.\n")
