"""A live update reads the same sources as a start."""

import pytest

from tests.families.trial import load, short_trial
from tests.updates.support import hold, retrain
from tests.weights.helpers import command, web_server


def logprobs(engine):
    return [each.logprob for job in short_trial(engine) for each in job.logprobs]


@pytest.fixture(scope="module")
def new(plain, tmp_path_factory):
    """A folder, and what a start with it gives."""
    folder = retrain(plain, tmp_path_factory.mktemp("new"))
    return folder, pytest.approx(logprobs(load(folder)), abs=1e-4)


def test_from_an_encrypted_folder_and_from_no_other(plain, new, key, tmp_path):
    for folder, name in (plain, "old"), (new[0], "new"), (plain, "altered"):
        command("encrypt", folder, tmp_path / name, "--key-file", key)
    data = bytearray((path := max((tmp_path / "altered").glob("*.enc"))).read_bytes())
    data[-99] ^= 1
    path.write_bytes(data)
    engine = load(tmp_path / "old", decryption_key_file=key)
    assert not hold(engine, tmp_path / "new")
    assert "not encrypted" in hold(engine, plain)
    assert "altered" in hold(engine, tmp_path / "altered").replace(str(tmp_path / "altered"), "")
    assert logprobs(engine) == new[1]


def test_from_shards_for_as_many_ranks(plain, new, tmp_path):
    command("shard", new[0], tmp_path / "1")
    command("shard", plain, tmp_path / "2", "--tp-size=2")
    assert not hold(engine := load(plain), tmp_path / "1")
    assert "--tp-size" in hold(engine, tmp_path / "2")
    assert logprobs(engine) == new[1]


def test_from_a_url_that_may_die_halfway(plain, new):
    before = logprobs(engine := load(plain))
    with web_server(new[0]) as server:
        server.login = "Basic dTpzZWNyZXQ=", ""
        url = server.url.replace("//", "//u:secret@")
        server.spoil = lambda body: body if server.sent < 400_000 else body[: len(body) // 2]
        error = hold(engine, url)
        assert (server.url in error, "secret" in error) == (True, False), error
        assert logprobs(engine) == pytest.approx(before, abs=1e-4)
        del server.spoil
        assert not hold(engine, url)
    assert logprobs(engine) == new[1] != before
