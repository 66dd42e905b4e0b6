"""Services that are started alone, with mutual TLS between them and a password on Redis."""

import asyncio
import os
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest

from radixmesh import Client, link_secret, links
from radixmesh.settings import SERVICES, Settings
from tests.gateway.front import health
from tests.support.mesh import RADIXMESH, ROOT, status_of, wait_until
from tests.support.ports import free_ports
from tests.support.redis_server import RedisServer

SECRET, WRONG = "HUSH-0123456789-right", "HUSH-0123456789-wrong"


@pytest.fixture
def run(tmp_path):
    def start(*words, secret=SECRET):
        log = tmp_path / f"{len(list(tmp_path.iterdir()))}.log"
        with log.open("wb") as file:
            options = {"env": os.environ | {"RADIXMESH_LINK_SECRET": secret}, "stderr": file}
            process = subprocess.Popen([*RADIXMESH, "run", *map(str, words)], cwd=ROOT, **options)
        stack.enter_context(process)
        stack.callback(process.kill)
        process.log = log.read_text
        return process

    with ExitStack() as stack:
        yield start
    assert "HUSH" not in "".join(map(Path.read_text, tmp_path.iterdir()))


async def knock(address, credentials):
    """With the right proof, so that only TLS can be in the way."""
    async with links.connect(address, credentials, link_secret.TLS_NAME) as channel:
        link_secret.prove_on(channel, SECRET)
        return (await channel.unary_unary("/no.Such/Call")(b"", timeout=20).code()).name


def test_a_mesh_works_over_tls_and_no_port_talks_to_a_stranger(run, tiny):
    port, grpc_port = free_ports(2)
    url = f"http://127.0.0.1:{port}"
    own = {"gateway": ["--port", port, "--grpc-port", grpc_port], "scheduler": []}
    with RedisServer("--requirepass", "HUSH") as redis:
        shared = (
            "--link-tls",
            "--redis-url",
            redis.url.replace("//", "//:HUSH@"),
            "--log-level=debug",
        )
        gateway, *_ = [run(service, *own.get(service, [tiny]), *shared) for service in SERVICES]
        wait_until(lambda: health(url) == 200, 240)
        with Client(f"127.0.0.1:{grpc_port}") as client:
            assert client.generate("Hello", max_tokens=5, ignore_eos=True).usage.output == 5

        inner = [each for each in status_of(url)["members"] if each["service"] != "gateway"]
        assert len(inner) == 4
        authority = link_secret._identity(SECRET)[0]
        strangers = [
            None,
            link_secret.channel_credentials(WRONG),
            grpc.ssl_channel_credentials(authority),
            grpc.ssl_channel_credentials(authority, *link_secret._identity(WRONG)[1:]),
        ]
        for member in inner:
            for credentials in strangers:
                assert asyncio.run(knock(member["address"], credentials)) == "UNAVAILABLE"
            friend = link_secret.channel_credentials(SECRET)
            assert asyncio.run(knock(member["address"], friend)) == "UNIMPLEMENTED"
        gateway.terminate()
        assert gateway.wait(20) == 0


@pytest.mark.parametrize("tls", [False, True])
def test_only_tls_hides_a_link_and_the_secret_never_crosses_one(tls):
    async def overhear():
        async def copy(reader, writer):
            while data := await reader.read(1 << 16):
                heard.extend(data)
                writer.write(data)
            writer.close()

        async def relay(reader, writer):
            onward = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(copy(reader, onward[1]), copy(onward[0], writer))

        async def echo(message, context):
            return message + dict(context.invocation_metadata())["own"].encode()

        calls = {"B": grpc.unary_unary_rpc_method_handler(echo)}
        handlers = [grpc.method_handlers_generic_handler("A", calls)]
        async with (
            await asyncio.start_server(relay, "127.0.0.1", tap),
            links.listen(
                f"127.0.0.1:{port}", lambda it: it.add_generic_rpc_handlers(handlers), settings
            ),
            links.dial(f"127.0.0.1:{tap}", settings) as channel,
        ):
            return await channel.unary_unary("/A/B")(b"a prompt", metadata=[("own", "!")])

    (port, tap), heard = free_ports(2), bytearray()
    settings = Settings(link_secret=SECRET, link_tls=tls)
    assert asyncio.run(overhear()) == b"a prompt!"
    assert (b"a prompt" in heard) != tls
    assert SECRET.encode() not in heard


def test_services_that_disagree_say_so(run):
    def listens(port):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def scheduler(port, worker_port, *flags, secret=SECRET):
        where = f"--scheduler-address=127.0.0.1:{port}", f"--worker-address=127.0.0.1:{worker_port}"
        return run("scheduler", *where, *flags, secret=secret)

    # They get no further than the guard, so a scheduler can stand in for a worker.
    plain, encrypted, nobody, *others = free_ports(7)
    scheduler(plain, nobody)
    waiting = scheduler(encrypted, nobody, "--link-tls")
    wait_until(lambda: listens(plain) and listens(encrypted), 60)
    refused = scheduler(others[0], plain, secret=WRONG)
    unheard = [
        scheduler(others[1], encrypted),
        scheduler(others[2], plain, "--link-tls"),
        scheduler(others[3], encrypted, "--link-tls", secret=WRONG),
    ]
    assert refused.wait(60) == 1
    assert "same --link-secret" in refused.log()
    wait_until(lambda: all("--link-secret and --link-tls" in each.log() for each in unheard))
    assert "--link-tls" not in waiting.log()
