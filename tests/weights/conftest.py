import pytest

from radixmesh import remote
from radixmesh.files import network
from tests.families.tiny import AWKWARD
from tests.support.checkpoints import tiny_model
from tests.support.redis_server import RedisServer


@pytest.fixture(autouse=True)
def _apart(monkeypatch, tmp_path_factory):
    """Copies of configs go to a folder of the test's own, and credentials end with it."""
    monkeypatch.setattr("radixmesh.files.layout._home", lambda: tmp_path_factory.getbasetemp())
    monkeypatch.setattr(network, "_PAUSES", (0, 0))
    monkeypatch.setenv(remote.URLS, "{}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """A checkpoint in several files, each of several encrypted chunks."""
    folder = tmp_path_factory.mktemp("plain")
    tiny_model(**AWKWARD).save_pretrained(folder, max_shard_size="300KB")
    return folder


@pytest.fixture(scope="session")
def key(tmp_path_factory):
    (path := tmp_path_factory.mktemp("key") / "key").write_text("0123456789abcdef" * 4)
    return str(path)


@pytest.fixture
def redis():
    with RedisServer() as server:
        yield server
