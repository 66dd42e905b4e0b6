"""Which gateway a call goes to, and when it moves to the next. Both clients share this."""

import itertools
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import grpc

from radixmesh import __version__
from radixmesh.client import errors

DEFAULT_ADDRESS = "127.0.0.1:30001"


class Gateways:
    def __init__(
        self,
        addresses: str | Sequence[str],
        timeout: float | None,
        metadata: Mapping[str, str] | None,
    ) -> None:
        self.addresses = [addresses] if isinstance(addresses, str) else list(addresses)
        if not self.addresses:
            raise ValueError("name at least one address")
        for address in self.addresses:
            if not address.strip() or address.lower().startswith(("http:", "https:")):
                raise ValueError(f"{address!r} is no gRPC address, such as {DEFAULT_ADDRESS}")
        self._timeout = timeout
        self._metadata = tuple((key.lower(), value) for key, value in (metadata or {}).items())
        # Many short-lived clients should not all begin with the same gateway.
        self._turns = itertools.count(random.SystemRandom().randrange(len(self.addresses)))

    def route(self, timeout: float | None) -> "Route":
        first = next(self._turns) % len(self.addresses)
        addresses = self.addresses[first:] + self.addresses[:first]
        return Route(addresses, self._timeout if timeout is None else timeout, self._metadata)


class Route:
    """One call's attempts, which share its deadline. Iterate for the address of each."""

    def __init__(
        self, addresses: list[str], timeout: float | None, metadata: tuple[tuple[str, str], ...]
    ) -> None:
        self._addresses = addresses
        # gRPC takes a deadline that is centuries away for one that has passed.
        self._deadline = None if timeout is None or timeout > 1e9 else time.monotonic() + timeout
        self._metadata = metadata

    def __iter__(self) -> Iterator[str]:
        while True:
            yield self._addresses[0]

    def arguments(self) -> dict[str, Any]:
        left = None if self._deadline is None else max(self._deadline - time.monotonic(), 0)
        return {"timeout": left, "metadata": self._metadata}

    def failed(self, call: grpc.RpcError, started: bool = False) -> None:
        """Return if the call should go to the next gateway, and else raise its error."""
        error = errors.from_call(call, self._addresses.pop(0))
        if started or error.status is not grpc.StatusCode.UNAVAILABLE or not self._addresses:
            raise error from None


def channel_options(address: str) -> list[tuple[str, Any]]:
    local = address.startswith(("127.", "localhost:", "[::1]"))
    return [
        ("grpc.primary_user_agent", f"radixmesh-python/{__version__}"),
        ("grpc.max_receive_message_length", -1),
        # By default a gateway that is back could go unnoticed for two minutes.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.enable_http_proxy", int(not local)),
    ]
