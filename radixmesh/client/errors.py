"""What the SDK raises, and how it reads a gRPC status."""

from typing import Any

import grpc
from google.protobuf.duration_pb2 import Duration
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from radixmesh.v1 import inference_pb2 as pb

_STATUSES = {status.value[0]: status for status in grpc.StatusCode}
_BROKEN_STREAM = "RST_STREAM", "Stream removed", "error from Core"


class RadixmeshError(Exception):
    """A request was refused, or did not run to its end."""

    status = grpc.StatusCode.UNKNOWN
    code = "unknown"
    """Stable, such as "context_length_exceeded". If no server gave one, the status's name."""
    param: str | None = None
    """The field at fault."""
    retry_after: float | None = None
    """Seconds after which the same request may succeed."""


class InvalidRequestError(RadixmeshError, ValueError):
    """The request is at fault, so it is no use sending it again."""


class SetbackError(grpc.RpcError):
    """One request's error, after which its whole batch waits or tries another gateway."""


def failure(
    status: grpc.StatusCode, message: str, code: str = "", param: str = ""
) -> RadixmeshError:
    is_invalid = status is grpc.StatusCode.INVALID_ARGUMENT
    error = InvalidRequestError(message) if is_invalid else RadixmeshError(message)
    error.status, error.code, error.param = status, code or status.name.lower(), param or None
    return error


def invalid(param: str, complaint: str, code: str = "invalid_value") -> RadixmeshError:
    return failure(grpc.StatusCode.INVALID_ARGUMENT, f"{param} {complaint}", code, param)


def cut_off(what: str) -> RadixmeshError:
    return failure(grpc.StatusCode.DATA_LOSS, what)


def from_batch(error: pb.Error) -> RadixmeshError:
    status = _STATUSES.get(error.code, grpc.StatusCode.UNKNOWN)
    refusal = failure(status, error.message, error.reason, error.param)
    refusal.retry_after = error.retry_seconds if error.HasField("retry_seconds") else None
    return refusal


def is_outage(error: RadixmeshError) -> bool:
    """Whether the gateway is gone, or going. gRPC has several ways to say so."""
    if error.code in ("internal", "unknown"):
        return any(sign in str(error) for sign in _BROKEN_STREAM)
    return error.code in ("unavailable", "cancelled")


def from_call(call: Any, address: str) -> RadixmeshError:
    """`call` is the RpcError of either of gRPC's APIs."""
    if isinstance(call, SetbackError):
        refusal: RadixmeshError = call.args[0]
        return refusal
    status = dict(iter(call.trailing_metadata() or ())).get("grpc-status-details-bin", b"")
    details = {
        _field(each, 1).rpartition(b"/")[2]: _field(each, 2) for each in _repeated(status, 3)
    }
    message = call.details() or call.code().name
    if (info := details.get(b"google.rpc.ErrorInfo")) is None:
        return failure(call.code(), f"the call to {address} failed: {message}")
    metadata = {_field(entry, 1): _field(entry, 2) for entry in _repeated(info, 3)}
    param = metadata.get(b"param", b"").decode()
    error = failure(call.code(), message, _field(info, 1).decode(), param)
    if (retry := details.get(b"google.rpc.RetryInfo")) is not None:
        error.retry_after = Duration.FromString(_field(retry, 1)).ToNanoseconds() / 1e9
    return error


def _repeated(message: bytes, number: int) -> list[bytes]:
    """Read by field number, which spares the SDK a dependency on Google's RPC protos."""
    fields: Any = UnknownFieldSet(Empty.FromString(message))
    return [field.data for field in fields if field.field_number == number]


def _field(message: bytes, number: int) -> bytes:
    return b"".join(_repeated(message, number))
