import pytest

from radixmesh.client import Client
from tests.sessions.gateways import KeptFront


@pytest.fixture(scope="package")
def front(smollm2, tmp_path_factory):
    """Each sequence repeats its prompt, so an output shows what history the model was given."""
    store = tmp_path_factory.mktemp("store") / "store.sqlite"
    with KeptFront(smollm2, store) as front:
        yield front
        assert "Traceback" not in front.log()


@pytest.fixture
def client(front):
    with Client(front.grpc_address, timeout=60) as client:
        yield client
