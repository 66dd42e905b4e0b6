"""One contract over both stores, then what only one of them can suffer."""

import asyncio
import random
import signal
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import pytest
from redis import Redis

from radixmesh.errors import StartupError
from radixmesh.settings import Settings
from radixmesh.store import ABSENT, ConflictError, StoreError, open_store
from radixmesh.store.base import Charge, QuotaError
from tests.security.certificates import Authority
from tests.support.ports import free_ports
from tests.support.redis_server import RedisServer


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """A busy machine can stall for longer than a call may take."""
    monkeypatch.setattr("radixmesh.store.redis.CALL_SECONDS", 30)


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(params=["sqlite", "redis"])
def settings(request, tmp_path):
    if request.param == "redis":
        return Settings(redis_url=request.getfixturevalue("redis").url)
    return Settings(store_path=str(tmp_path / "new folder" / "store.sqlite"))


@pytest.fixture
def key():
    return f"{uuid.uuid4()} *?[a]' \"é\0:"


def using(settings, clients=1):
    """Run the decorated coroutine at once, with that many clients of one store."""

    async def run(steps):
        stores = [open_store(settings) for _ in range(clients)]
        try:
            await steps(*stores)
        finally:
            for store in stores:
                await store.close()

    return lambda steps: asyncio.run(run(steps))


def test_values_come_back_as_they_were_put(settings, key):
    @using(settings)
    async def _(store):
        assert await store.get(key) is None
        for value in b"", bytes(range(256)) * 4096:
            version = await store.put(key, value)
            assert await store.get(key) == (value, version)
        assert await store.get(key + "x") is None
        assert [await store.delete(key), await store.delete(key)] == [True, False]
        assert await store.get(key) is None


def test_a_write_needs_the_version_that_it_expects(settings, key):
    @using(settings)
    async def _(store):
        first = await store.put(key, b"a", expect=ABSENT)
        second = await store.put(key, b"b", expect=first)
        for stale in ABSENT, first:
            with pytest.raises(ConflictError):
                await store.put(key, b"c", expect=stale)
        assert await store.get(key) == (b"b", second)
        await store.delete(key)
        with pytest.raises(ConflictError):
            await store.put(key, b"c", expect=second)
        assert await store.put(key, b"a") not in (ABSENT, first, second)


def test_racing_writers_lose_no_update(settings, key):
    async def count(store):
        done = 0
        while done < 10:
            value, version = await store.get(key) or (b"0", ABSENT)
            with suppress(ConflictError):
                await store.put(key, b"%d" % (int(value) + 1), expect=version)
                done += 1

    @using(settings, clients=4)
    async def _(*stores):
        await asyncio.gather(*map(count, stores * 2))
        assert (await stores[0].get(key)).value == b"80"


def test_keys_expire_unless_touched_or_rewritten(settings, key):
    @using(settings)
    async def _(store):
        await store.put(key, b"brief", seconds=0.01)
        touched = await store.put(key + "touched", b"", seconds=60)
        await store.put(key + "cut short", b"", seconds=60)
        await store.put(key + "rewritten", b"", seconds=0.05)
        await store.put(key + "rewritten", b"kept")
        assert await store.touch(key + "touched", 120)
        assert await store.touch(key + "cut short", 0.01)
        await asyncio.sleep(0.1)
        assert await store.get(key) is await store.get(key + "cut short") is None
        assert [await store.touch(key, 60), await store.delete(key)] == [False, False]
        assert (await store.get(key + "touched")).version == touched
        assert (await store.get(key + "rewritten")).value == b"kept"
        await store.put(key, b"again", expect=ABSENT)


def test_an_owner_has_room_for_its_most_whatever_it_did_before(settings, key):
    rng, unit, most = random.Random(0), 1 << 31, 10
    held = {f"{key}{number}": {} for number in range(2)}

    @using(settings, 2)
    async def _(*stores):
        refusals = 0
        for _ in range(400):
            (owner, sizes), store = rng.choice([*held.items()]), rng.choice(stores)
            name, size, seconds = (
                f"{owner}:{rng.randrange(6)}",
                rng.randint(1, 4),
                rng.choice([0, 600]),
            )
            match rng.choice(["put", "put", "put", "put", "touch", "delete"]):
                case "put":
                    charge = Charge(owner, size * unit, most * unit)
                    put = store.put(
                        name, bytes(size), seconds=rng.choice([600, None]), charge=charge
                    )
                    if sum((sizes | {name: size}).values()) <= most:
                        sizes[name] = size
                        await put
                    else:
                        refusals += 1
                        with pytest.raises(QuotaError):
                            await put
                case "touch":
                    assert await store.touch(name, seconds, owner) == (name in sizes)
                    if not seconds:
                        sizes.pop(name, None)
                case "delete":
                    assert await store.delete(name, owner) == bool(sizes.pop(name, None))
            entry = await store.get(name)
            assert (entry and len(entry.value)) == sizes.get(name)
        assert refusals > 20


def test_an_expired_key_makes_room_and_a_lowered_most_lets_keys_shrink(settings, key):
    @using(settings)
    async def _(store):
        await store.put(f"{key}1", b"", seconds=0.01, charge=Charge(key, 8, 8))
        await asyncio.sleep(0.02)
        await store.put(key, b"", charge=Charge(key, 8, 8))
        await store.put(key, b"", charge=Charge(key, 7, 1))
        with pytest.raises(QuotaError):
            await store.put(key, b"", charge=Charge(key, 8, 1))


def test_leases_are_shared_and_end(settings, key):
    @using(settings, clients=2)
    async def _(one, other):
        await one.put("a key", b"is no lease")
        assert await one.lease({key: b"\0\xff", "given up": b""}, 60) == {}
        assert await other.lease({"brief": b"x"}, 0.01) == {key: b"\0\xff", "given up": b""}
        await one.lease({"given up": b""}, 0)
        await asyncio.sleep(0.05)
        assert await other.lease({}, 0) == {key: b"\0\xff"}
        assert await one.get(key) is None
        await one.lease({key: b""}, 0)


def test_values_outlive_their_client(settings, key):
    @using(settings)
    async def _(store):
        await store.put(key, b"kept")

    @using(settings)
    async def _(store):
        assert (await store.get(key)).value == b"kept"


def test_a_stopped_or_frozen_redis_is_an_error_and_then_works_again(monkeypatch):
    monkeypatch.undo()
    with RedisServer() as redis:

        @using(Settings(redis_url=redis.url))
        async def _(store):
            version = await store.put("key", b"value")
            redis.process.send_signal(signal.SIGSTOP)
            with pytest.raises(StoreError, match="did not answer"):
                await store.get("other")
            redis.process.send_signal(signal.SIGCONT)
            assert await store.get("key") == (b"value", version)
            redis.stop()
            redis.start()
            assert await store.get("key") is None
            redis.stop()
            with pytest.raises(StoreError, match="cannot use Redis"):
                await store.get("key")


def test_writes_follow_an_address_to_the_new_primary(key):
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        address = Path(folder, "redis")
        with RedisServer("--unixsocket", address) as old, Redis(port=old.port) as admin:

            @using(Settings(redis_url=f"unix://{address}"))
            async def _(store):
                await store.put(key, b"old")
                admin.replicaof("127.0.0.1", old.port)  # It keeps its clients, and only reads.
                address.unlink()
                with RedisServer("--unixsocket", address):
                    await store.put(key, b"new")
                    assert (await store.get(key)).value == b"new"


def test_redis_over_tls(tmp_path):
    authority, [port] = Authority(tmp_path / "ca.pem"), free_ports(1)
    authority.issue(certfile := tmp_path / "cert.pem", keyfile := tmp_path / "key.pem")
    files = "--tls-cert-file", certfile, "--tls-key-file", keyfile
    with RedisServer("--tls-port", str(port), *files, "--tls-auth-clients", "no"):
        url = f"rediss://127.0.0.1:{port}"

        @using(Settings(redis_url=f"{url}?ssl_ca_certs={authority.path}"))
        async def _(store):
            await store.put("key", b"value")
            assert (await store.get("key")).value == b"value"

        @using(Settings(redis_url=url))
        async def _(store):
            with pytest.raises(StoreError, match="CERTIFICATE_VERIFY_FAILED"):
                await store.get("key")


def test_a_call_can_be_cancelled_at_any_moment(settings):
    async def read_for_ever(store):
        while True:
            await store.get("key")

    @using(settings)
    async def _(store):
        for turns in range(60):
            reading = asyncio.create_task(read_for_ever(store))
            for _ in range(turns):
                await asyncio.sleep(0)
            reading.cancel()
            assert (await asyncio.wait([reading], timeout=5))[0]


def test_a_full_redis_still_takes_leases():
    with RedisServer() as redis, Redis(port=redis.port) as admin:
        admin.config_set("maxmemory", 1)

        @using(Settings(redis_url=redis.url))
        async def _(store):
            with pytest.raises(StoreError, match="maxmemory"):
                await store.put("key", b"")
            await store.lease({"new": b"member"}, 60)
            assert await store.lease({}, 60) == {"new": b"member"}


def test_an_evicting_redis_is_warned_of_once(caplog):
    with RedisServer() as redis, Redis(port=redis.port) as admin:
        for most, policy in (1 << 30, "noeviction"), (0, "allkeys-lru"), (1 << 30, "volatile-lru"):
            admin.config_set("maxmemory", most, "maxmemory-policy", policy)

            @using(Settings(redis_url=redis.url))
            async def _(store):
                await store.put("one", b"")
                await store.put("two", b"")

    [warning] = [each for each in caplog.messages if "noeviction" in each]
    assert "volatile-lru" in warning


def test_a_full_file_refuses_writes_until_something_is_deleted_or_expires(tmp_path, monkeypatch):
    monkeypatch.setattr("radixmesh.store.sqlite.MOST_BYTES", 1 << 20)
    value = bytes(600_000)

    @using(Settings(store_path=str(tmp_path / "store.sqlite")))
    async def _(store):
        await store.put("first", value)
        with pytest.raises(StoreError, match="full"):
            await store.put("second", value)
        assert (await store.get("first")).value == value
        assert await store.delete("first")
        await store.put("second", value, seconds=0)
        await store.put("third", value)


def test_a_wrong_password_is_named_and_not_shown():
    with RedisServer("--requirepass", "right") as redis:

        @using(Settings(redis_url=redis.url.replace("//", "//:hunter2@")))
        async def _(store):
            with pytest.raises(StoreError, match="password") as caught:
                await store.get("key")
            assert "hunter2" not in str(caught.value)


def test_an_unknown_option_in_the_url_fails_at_once(redis):
    with pytest.raises(StartupError, match="colour"):
        open_store(Settings(redis_url=f"{redis.url}?colour=red"))


def test_the_file_is_made_on_first_use_for_its_owner_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    @using(Settings())
    async def _(store):
        assert not list(tmp_path.iterdir())
        await store.put("key", b"")
        assert (tmp_path / "radixmesh/store.sqlite").stat().st_mode & 0o777 == 0o600


def test_another_kind_of_file_is_named_and_left_alone(tmp_path):
    (path := tmp_path / "notes.txt").write_text("not a database\n" * 100)

    @using(Settings(store_path=str(path)))
    async def _(store):
        with pytest.raises(StoreError, match=r"notes\.txt"):
            await store.put("key", b"")

    assert path.read_text() == "not a database\n" * 100


def test_the_redis_client_is_imported_only_when_asked_for():
    modules = "radixmesh.cli.supervisor, radixmesh.cli.service, radixmesh.services.gateway.main"
    code = f"import sys, radixmesh.store, {modules}; sys.exit('redis' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code]) == 0
