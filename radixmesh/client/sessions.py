"""What both clients need for sessions."""

from typing import Any

from radixmesh.v1.inference_pb2_grpc import InferenceStub
from radixmesh.v1.sessions_pb2_grpc import SessionsStub


class Stub:
    """The calls of both services, whose names differ."""

    def __init__(self, channel: Any) -> None:
        self._stubs = InferenceStub(channel), SessionsStub(channel)

    def __getattr__(self, method: str) -> Any:
        inference, sessions = self._stubs
        return getattr(inference, method, None) or getattr(sessions, method)
