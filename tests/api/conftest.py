import pytest

from tests.api.clients import PROTOCOLS
from tests.gateway.front import Front


@pytest.fixture(scope="package")
def echo(smollm2):
    """The front services with SmolLM2's tokenizer. Output repeats the prompt, a token each 1 ms."""
    with Front(smollm2) as front:
        yield front
        assert all(process.poll() is None for process in front.processes.values())
        assert "Traceback" not in front.log()


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param
