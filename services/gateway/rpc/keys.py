"""The check of a call's key, for every service on the gRPC port."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc

from radixmesh.services.gateway.access import TABLE, Access
from radixmesh.services.gateway.errors import ApiError
from radixmesh.services.gateway.keys import Keys
from radixmesh.services.gateway.rpc import status
from radixmesh.services.gateway.tenants import recheck


class KeyCheck(grpc.aio.ServerInterceptor):
    """gRPC runs this in the task of the call's handler, which so learns its caller."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        method, handler = handler_call_details.method, await continuation(handler_call_details)
        listed = TABLE.get(method) or TABLE.get(method.rpartition("/")[0])
        # A service that was added past the check at start-up is closed to tenants.
        access = listed or (Access.ADMIN if handler else Access.TENANT)
        metadata = dict(handler_call_details.invocation_metadata)
        admit = partial(self._keys.admit, access, metadata.get("authorization", ""))
        recheck.set(admit)
        try:
            admit()
        except ApiError as error:
            # Of this kind, a handler fits any call, and none of its messages is read.
            return grpc.stream_stream_rpc_method_handler(partial(_refuse, error))
        return handler


async def _refuse(error: ApiError, _: object, context: Any) -> None:
    await status.abort(context, error)
