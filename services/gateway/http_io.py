"""What all HTTP routes share: reading a body, errors, and event streams."""

import codecs
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec
from aiohttp import web

from radixmesh.services.gateway import limits
from radixmesh.services.gateway.errors import ApiError, Reason, unsupported
from radixmesh.services.gateway.gateway import Stream
from radixmesh.services.gateway.generation import Output

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
Routes = dict[str, dict[str, Handler]]
"""By path, then by method."""

Body = TypeVar("Body", bound=msgspec.Struct)

_EVENT_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_encode = msgspec.json.Encoder().encode
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


class Schema(Generic[Body]):
    """The fields of a JSON object: those of `struct`, and those that we do not support.

    `neutral` has, for each of the latter, the values that ask for nothing, which are let through.
    """

    def __init__(self, struct: type[Body], neutral: Mapping[str, tuple[object, ...]]) -> None:
        self._struct = struct
        self._neutral = neutral
        self._known = frozenset(struct.__struct_fields__)

    def parse(self, fields: dict[str, Any], prefix: str = "") -> Body:
        for name in sorted(fields.keys() - self._known):
            neutral = self._neutral.get(name, ())
            if fields[name] is not None and fields[name] not in neutral:
                advice = f"leave it out, or send {_encode(neutral[0]).decode()}" if neutral else ""
                raise unsupported(prefix + name, advice)
        try:
            return msgspec.convert(fields, self._struct)
        except msgspec.ValidationError as error:
            complaint, _, path = str(error).partition(" - at `$.")
            param = prefix + path.rstrip("`") if path else None
            message = f"{param or prefix.rstrip('.') or 'the request'}: {complaint}"
            raise ApiError(Reason.INVALID_VALUE, message, param) from None


async def read_object(request: web.BaseRequest) -> dict[str, Any]:
    too_large = (request.content_length or 0) > limits.HTTP_BODY_BYTES
    data = bytearray()
    try:
        while not too_large and (part := await request.content.readany()):
            data += part
            too_large = len(data) > limits.HTTP_BODY_BYTES
        if too_large:
            message = f"the body may have at most {limits.HTTP_BODY_BYTES} bytes"
            raise ApiError(Reason.REQUEST_TOO_LARGE, message)
        return _decode_object(data.removeprefix(codecs.BOM_UTF8))
    except (ValueError, msgspec.DecodeError, RecursionError, web.RequestPayloadError) as error:
        raise ApiError(Reason.INVALID_REQUEST, f"the body must be a JSON object: {error}") from None


def as_list(stop: str | list[str] | None) -> list[str]:
    """Clients send an empty string for no stop string."""
    return [stop] if stop and isinstance(stop, str) else list(stop or ())


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=_encode(value), status=status, content_type="application/json")


def event(value: object) -> bytes:
    return b"data: " + _encode(value) + b"\n\n"


async def send_events(
    request: web.BaseRequest, stream: Stream, render: Callable[[Output], bytes]
) -> web.StreamResponse:
    """The status waits for the first token, so that every refusal is a plain HTTP error."""
    output = await stream.next()
    response = web.StreamResponse(headers=_EVENT_HEADERS)
    with suppress(ConnectionError):
        await response.prepare(request)
        try:
            while not output.finish:
                if events := render(output):
                    await response.write(events)
                output = await stream.next()
        except ApiError as error:
            await response.write_eof(event(_error_body(error)))
        else:
            await response.write_eof(render(output) + b"data: [DONE]\n\n")
    return response


def dispatcher(routes: Routes) -> Handler:
    async def dispatch(request: web.BaseRequest) -> web.StreamResponse:
        methods = routes.get(request.path) or routes.get(request.path.rstrip("/"))
        try:
            if methods is None:
                raise ApiError(Reason.ROUTE_NOT_FOUND, f"there is no route {request.raw_path!a}")
            if (handler := methods.get(request.method)) is None:
                raise ApiError(Reason.METHOD_NOT_ALLOWED, f"use {' or '.join(methods)}")
            if request.headers.get("Expect", "").lower() == "100-continue":
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                request.writer.output_size = 0  # else aiohttp takes the response as begun
            return await handler(request)
        except ApiError as error:
            response = json_response(_error_body(error), error.reason.http_status)
            if error.retryable:
                response.headers["Retry-After"] = "1"
            if error.reason is Reason.METHOD_NOT_ALLOWED:
                response.headers["Allow"] = ", ".join(methods or ())
            return response

    return dispatch


def _error_body(error: ApiError) -> dict[str, object]:
    status = error.reason.http_status
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": error.message,
            "type": "rate_limit_error" if status == 429 else kind,
            "param": error.param,
            "code": error.code,
        }
    }
