"""A gateway's gentle stop."""

import asyncio
import logging

import grpc
from aiohttp import web

from radixmesh import startup
from radixmesh.services.gateway.gateway import Gateway

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_LAST_CALLS_SECONDS = 2.0
"""For gRPC's last answers. Streams with no request, such as health's, never end by themselves."""


async def finish_work(
    gateway: Gateway, http: web.Server, rpc: grpc.aio.Server, seconds: float
) -> None:
    """Returns once the gateway has been asked to leave, and its requests or `seconds` have ended.

    HTTP goes on answering, for probes and metrics. gRPC's port closes at once: only that makes a
    client behind a balancer leave its connection, and find another gateway.
    """
    await startup.leaving.wait()
    log.info("stopping within %g s, with %d sequences open", seconds, gateway.open_sequences)
    closing = asyncio.create_task(rpc.stop(grace=seconds + _LAST_CALLS_SECONDS))
    try:
        async with asyncio.timeout(seconds):
            while gateway.open_sequences:
                await asyncio.sleep(_POLL_SECONDS)
            http.pre_shutdown()
            last_calls = asyncio.wait([closing], timeout=_LAST_CALLS_SECONDS)
            await asyncio.gather(http.shutdown(), last_calls)
    except TimeoutError:
        if gateway.open_sequences:
            log.warning("--shutdown-timeout cuts off %d sequences", gateway.open_sequences)
