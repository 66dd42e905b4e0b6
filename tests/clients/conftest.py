import asyncio
import inspect
from contextlib import ExitStack, closing

import pytest

from radixmesh import AsyncClient, Client
from radixmesh.client import AsyncStream
from tests.api.clients import stats


class Blocking:
    """Gives an asynchronous client or stream the blocking one's interface."""

    def __init__(self, inner, runner):
        self._inner, self._runner = inner, runner

    def __getattr__(self, name):
        attribute = getattr(self._inner, "aclose" if name == "close" else name)
        if not callable(attribute):
            return attribute
        return lambda *arguments, **options: self._settle(attribute(*arguments, **options))

    def __iter__(self):
        return self

    def __next__(self):
        if (item := self._settle(anext(self._inner, None))) is None:
            raise StopIteration
        return item

    def _settle(self, value):
        if isinstance(value, AsyncStream) or inspect.isasyncgen(value):
            return Blocking(value, self._runner)
        return self._runner.run(asyncio.wait_for(value, None))


@pytest.fixture(params=["sync", "async"])
def connect(request):
    """Makes clients of either kind."""
    with asyncio.Runner() as runner, ExitStack() as stack:

        def connect(*arguments, **options):
            if request.param == "sync":
                return stack.enter_context(Client(*arguments, **options))
            client = Blocking(AsyncClient(*arguments, **options), runner)
            return stack.enter_context(closing(client))

        yield connect


@pytest.fixture
def client(connect, smollm2_mesh):
    return connect(smollm2_mesh.grpc_address)


@pytest.fixture(scope="session")
def running():
    """How many requests run or wait in a server."""
    return lambda server: sum(map(stats(server).get, ["running", "waiting"]))
