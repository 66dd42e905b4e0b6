"""Further gateways before one replica, and what the tests of sessions share."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from radixmesh.client import RadixmeshError
from tests.api.clients import Refused, open_url
from tests.gateway.front import Front, health
from tests.support.mesh import wait_until
from tests.support.ports import free_ports


class KeptFront(Front):
    def __init__(self, model, store):
        super().__init__(model, "--store-path", store)
        self.store = store
        self._flags = {}

    @contextmanager
    def gateways(self, count, *flags):
        """`kill` and `start` take the name of one."""
        more, ports = [], free_ports(2 * count)
        for port, grpc_port in zip(ports[::2], ports[1::2], strict=True):
            self._flags[name := f"gateway {port}"] = (
                "--port",
                port,
                "--grpc-port",
                grpc_port,
                *flags,
            )
            addresses = {
                "url": f"http://127.0.0.1:{port}",
                "grpc_address": f"127.0.0.1:{grpc_port}",
            }
            more.append(SimpleNamespace(name=name, **addresses))
            self.start(name)
        try:
            wait_until(lambda: all(health(each.url) == 200 for each in more), 60)
            yield more
        finally:
            for name in {each.name for each in more} & self.processes.keys():
                self.kill(name)

    def _command(self, service):
        if service not in self._flags:
            return super()._command(service)
        own, self._gateway_flags = self._gateway_flags, self._flags[service]
        command, self._gateway_flags = super()._command("gateway"), own
        return command


def post(server, path, **body):
    with open_url(server, path, body) as response:
        return json.loads(response.read() or "null")


def user(text):
    return [{"role": "user", "content": text}]


def texts(session):
    """Of a chat's messages, in order."""
    messages = (m for turn in session.turns for m in [*turn.input_messages, *turn.output_messages])
    return ["".join(part.text for part in message.parts) for message in messages]


@contextmanager
def refused(code, match=None):
    with pytest.raises((RadixmeshError, Refused), match=match) as caught:
        yield caught
    assert caught.value.code == code
