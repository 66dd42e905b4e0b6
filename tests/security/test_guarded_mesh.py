"""One `serve` with every guard on. The last test stops it."""

import asyncio
import http.client
import json
import os
import signal
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import grpc
import psutil
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from radixmesh import Client, RadixmeshError, links
from radixmesh.link_secret import HEADER
from radixmesh.mesh.v1 import detokenizer_pb2, scheduler_pb2, tokenizer_pb2, worker_pb2
from radixmesh.services.gateway.access import TABLE, Access
from radixmesh.settings import Settings
from tests.clients.conftest import connect  # noqa: F401
from tests.security.certificates import Authority
from tests.support.mesh import RADIXMESH, ROOT, Mesh, wait_until
from tests.support.ports import free_ports
from tests.support.programs import need
from tests.support.redis_server import RedisServer

USER, ADMIN, TENANT, LINK = (f"HUSH-0123456789-{number}" for number in range(4))
PASSWORD = "HUSH /@:#%41 é"
LONG = {"max_tokens": 100, "ignore_eos": True, "temperature": 0}
STATUSES = {grpc.StatusCode.UNAUTHENTICATED: 401, grpc.StatusCode.PERMISSION_DENIED: 403}
REFUSALS = {  # with no key, a wrong one, a tenant's, --api-key and --admin-api-key
    Access.OPEN: [None] * 5,
    Access.METRICS: [401, 401, 403, None, None],
    Access.TENANT: [401, 401, None, None, None],
    Access.INFO: [401, 401, 403, None, None],
    Access.ADMIN: [401, 401, 403, 403, None],
}
KEYS = None, ADMIN[:-1], TENANT, USER, ADMIN


@pytest.fixture(scope="module")
def mesh(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    authority = Authority(folder / "ca.pem")
    authority.issue(folder / "cert", folder / "key", PASSWORD)
    (folder / "tenants").write_text(f"anna: {{keys: {TENANT}}}")
    (folder / "link").write_text(LINK + "\n")
    with RedisServer("--requirepass", PASSWORD) as redis:
        flags = [
            *("--api-key", USER, "--admin-api-key", ADMIN, "--tenants-file", folder / "tenants"),
            *("--ssl-certfile", folder / "cert", "--ssl-keyfile", folder / "key"),
            *("--ssl-keyfile-password", PASSWORD, "--redis-password", PASSWORD),
            *("--redis-url", redis.url, "--freeze-timeout", 120, "--log-level", "debug"),
            *("--device", "cpu", "--dtype", "float32"),
        ]
        with Mesh(tiny, *flags, env={"RADIXMESH_LINK_SECRET_FILE": str(folder / "link")}) as mesh:
            mesh.folder, mesh.authority = folder, authority
            yield mesh
    assert "HUSH" not in mesh.log()
    assert "Traceback" not in mesh.log()


def begin(port, path, key=None, body=None, trust=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    if trust:
        connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=60, context=trust)
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
    return connection


def finish(connection):
    with closing(connection), connection.getresponse() as response:
        return response.status, response.read().decode(), response.headers


def ask(mesh, path, key=ADMIN, body=None):
    return finish(begin(mesh.port, path, key, body, mesh.authority.context))


def client_of(mesh):
    return Client(mesh.grpc_address, api_key=USER, ca_certs=mesh.authority.path)


def test_every_route_asks_for_the_key_of_its_kind(mesh):
    listed = json.loads(ask(mesh, "/nowhere")[1])["error"]["message"]
    routes = listed.partition("use one of ")[2].split()
    assert len(routes) > 30
    for route in routes:
        answers = [ask(mesh, route, key) for key in KEYS]
        refusals = [status if status in (401, 403) else None for status, *_ in answers]
        assert refusals == REFUSALS[TABLE[route]], route
        assert "HUSH" not in str([text for _, text, _ in answers])
    changing = [route for route in routes if "flush" in route or "profile" in route]
    assert {TABLE[each] for each in routes if each in changing or "v1alpha" in each} == {
        Access.ADMIN
    }
    health = {"/health", "/health_generate", "/live", "/ready"}
    assert {route for route in routes if TABLE[route] is Access.OPEN} == health
    for path in "/flush_cache//", "/%66lush_cache", "/health/../flush_cache", "/v1/models/../x":
        assert ask(mesh, path, None)[0] == 401
        assert ask(mesh, path, USER)[0] in (403, 404)
    everything = [ask(mesh, "/abort_request", key, {"abort_all": True})[0] for key in KEYS]
    assert everything == [401, 401, 200, 403, 200]


def test_every_rpc_asks_for_the_key_of_its_kind(mesh):
    def refusal(path, key):
        metadata = [("authorization", f"Bearer {key}")] * bool(key)
        # No message of any kind begins so, so nothing is carried out.
        call = channel.stream_stream(path)(iter([b"\xff"]), metadata=metadata)
        with suppress(grpc.RpcError):
            list(call)
        return STATUSES.get(call.code())

    trust = grpc.ssl_channel_credentials(mesh.authority.path.read_bytes())
    with grpc.secure_channel(mesh.grpc_address, trust) as channel:
        pool = DescriptorPool(database := ProtoReflectionDescriptorDatabase(channel))
        services = [pool.FindServiceByName(name) for name in database.get_services()]
        assert len(services) >= 5
        for service in services:
            for method in service.methods:
                path = f"/{service.full_name}/{method.name}"
                access = Access.OPEN if path.startswith("/grpc.") else TABLE[path]
                assert (access is Access.ADMIN) == (service.name == "Admin")
                assert [refusal(path, key) for key in KEYS] == REFUSALS[access], path
        assert [refusal("/no.Such/Call", key) for key in KEYS] == REFUSALS[Access.TENANT]


def test_every_internal_call_needs_the_secret(mesh):
    async def status(address, path, secret=None, metadata=()):
        async with links.dial(address, Settings(link_secret=secret)) as channel:
            return await channel.stream_stream(path)(iter([]), metadata=metadata).code()

    report = json.loads(ask(mesh, "/v1alpha/status")[1])
    assert not report["store_error"]
    addresses = {each["service"]: each["address"] for each in report["members"]}
    for module in tokenizer_pb2, detokenizer_pb2, scheduler_pb2, worker_pb2:
        [service] = module.DESCRIPTOR.services_by_name.values()
        address = addresses.pop(service.name.lower())
        for method in service.methods:
            path = f"/{service.full_name}/{method.name}"
            for wrong in [None], [LINK + "x"], [None, [(HEADER, LINK.encode())]]:
                assert asyncio.run(status(address, path, *wrong)).name == "UNAUTHENTICATED"
        assert asyncio.run(status(address, "/no.Such/Call", LINK)).name == "UNIMPLEMENTED"
    assert list(addresses) == ["gateway"]


def test_no_secret_is_in_a_childs_command_line(mesh):
    for service, pid in mesh.pids().items():
        child = psutil.Process(pid)
        assert "HUSH" not in str(child.cmdline())
        held = {value for value in child.environ().values() if "HUSH" in value}
        assert held == ({USER, ADMIN, PASSWORD, LINK} if service == "gateway" else {LINK})


def test_the_python_sdk_speaks_tls(mesh, connect, monkeypatch, tmp_path):  # noqa: F811
    (key := tmp_path / "key").write_text(USER + "\r\n", "utf-8-sig")
    monkeypatch.setenv("RADIXMESH_API_KEY_FILE", str(key))
    assert connect(mesh.grpc_address, ca_certs=mesh.authority.path).generate("a", max_tokens=2).done
    for options in {}, {"tls": True}, {"ca_certs": Authority(tmp_path / "other").path}:
        with pytest.raises(RadixmeshError, match="failed to connect"):
            connect(mesh.grpc_address, **options).get_model()
    with pytest.raises(ValueError, match="no certificate"):
        connect(mesh.grpc_address, ca_certs=key)
    monkeypatch.setenv("RADIXMESH_CA_CERTS", str(mesh.authority.path))
    assert connect(mesh.grpc_address, tls=True).create_session().id


def test_the_typescript_sdk_speaks_tls(mesh, typescript, tmp_path):
    script = """
        import { Client } from "radixmesh";
        const [address, caCerts] = process.argv.slice(1);
        for (const options of [{ tls: true }, { caCerts }, {}]) {
          const client = new Client(address, options);
          const result = client.generate([5], { maxTokens: 1 });
          console.log(await result.then(({ done }) => done, ({ code }) => code));
          client.close();
        }
    """
    (key := tmp_path / "key").write_text(USER + "\n")
    other = Authority(tmp_path / "other").path
    command = need("node"), "--input-type=module", "-e", script, mesh.grpc_address, other
    own = {"RADIXMESH_API_KEY_FILE": str(key), "RADIXMESH_CA_CERTS": str(mesh.authority.path)}
    output = subprocess.check_output(command, cwd=typescript, env=os.environ | own, text=True)
    assert output.split() == ["true", "unavailable", "unavailable"]


def test_the_commands_speak_tls(mesh, tmp_path):
    def fault(*words, scheme="https"):
        command = [*RADIXMESH, *words, "--url", f"{scheme}://127.0.0.1:{mesh.port}"]
        options = {"env": os.environ | {"RADIXMESH_API_KEY_FILE": str(key)}, "text": True}
        done = subprocess.run(command, cwd=ROOT, input="Hello\n", capture_output=True, **options)
        return done.returncode and done.stderr

    (key := tmp_path / "key").write_text(ADMIN)
    trust = f"--ca-certs={mesh.authority.path}"
    assert not fault("chat", "--max-tokens", "2", trust)
    assert not fault("status", trust)
    assert not fault("bench", "first-token", "--repeats=1", "--transport", "batch", "http", trust)
    assert "--admin-api-key" in fault("drain", "0", trust, "--api-key", USER)
    assert "give --ca-certs" in fault("status")
    assert "use https://" in fault("status", scheme="http")


def test_a_renewed_certificate_serves_both_ports_and_a_broken_one_neither(mesh):
    with client_of(mesh) as earlier:
        earlier.get_model()
        (mesh.folder / "cert").write_text("half written")
        wait_until(lambda: "keeping the certificate from before" in mesh.log())
        assert ask(mesh, "/ready")[0] == 200
        old, mesh.authority = mesh.authority, Authority(mesh.folder / "next.pem")
        mesh.authority.issue(mesh.folder / "cert", mesh.folder / "key", PASSWORD)
        wait_until(lambda: "read the certificate again" in mesh.log())
        with client_of(mesh) as later:
            assert later.get_model() == earlier.get_model()
    assert ask(mesh, "/ready")[0] == 200
    with pytest.raises(ssl.SSLCertVerificationError):
        begin(mesh.port, "/ready", trust=old.context)


@contextmanager
def further_gateway(mesh, *flags):
    """With no key and no TLS."""
    port, grpc_port = free_ports(2)
    first = psutil.Process(mesh.pids()["gateway"]).cmdline()
    own = [word for word in first if "tokenizer-address=" in word or "freeze" in word]
    command = [*RADIXMESH, "run", "gateway", f"--port={port}", f"--grpc-port={grpc_port}"]
    environment = os.environ | {"RADIXMESH_LINK_SECRET": LINK}
    with subprocess.Popen([*command, *own, *flags], cwd=ROOT, env=environment) as process:
        process.port, process.address = port, f"127.0.0.1:{grpc_port}"
        try:
            wait_until(lambda: readiness(port) == 200, 60)
            yield process
        finally:
            process.kill()


def readiness(port, trust=None):
    with suppress(OSError):
        return finish(begin(port, "/ready", trust=trust))[0]


@contextmanager
def standstill(mesh):
    """No request can end within this."""
    os.kill(worker := mesh.pids()["worker"], signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(worker, signal.SIGCONT)


@pytest.fixture
def in_thread():
    with ThreadPoolExecutor(4) as pool:
        yield pool.submit


def wait_for_requests(mesh, count):
    def arrived():
        [state] = json.loads(ask(mesh, "/server_info")[1])["internal_states"]
        return state["running"] + state["waiting"] == count

    wait_until(arrived)


def test_a_gateway_that_stops_refuses_new_work_and_finishes_the_rest(mesh, in_thread):
    body = {"prompt": [5], **LONG}
    with (
        further_gateway(mesh) as old,
        further_gateway(mesh) as new,
        Client(old.address, recovery_timeout=0) as stuck,
        Client([old.address, new.address]) as free,
    ):
        with standstill(mesh):
            whole = begin(old.port, "/v1/completions", body=body)
            events = begin(old.port, "/v1/completions", body=body | {"stream": True})
            stream = in_thread(stuck.generate, [5], **LONG)
            batch = in_thread(stuck.generate_batch, [[5]], **LONG)
            wait_for_requests(mesh, 4)
            old.terminate()
            wait_until(lambda: readiness(old.port) == 503)
            assert finish(begin(old.port, "/live"))[0] == 200
            status, text, headers = finish(begin(old.port, "/v1/completions", body=body))
            assert (status, json.loads(text)["error"]["code"]) == (503, "unavailable")
            assert (headers["Retry-After"], headers["Connection"]) == ("1", "close")
            with pytest.raises(RadixmeshError) as caught:
                stuck.generate([5])
            assert caught.value.code == "unavailable"
            moved = [in_thread(free.generate, [5], **LONG) for _ in range(2)]
            wait_for_requests(mesh, 6)
        assert finish(events)[1].endswith("data: [DONE]\n\n")
        answer = json.loads(finish(whole)[1])
        assert answer["usage"]["completion_tokens"] == 100
        results = [each.result() for each in (stream, *moved)] + batch.result()
        assert {result.text for result in results} == {answer["choices"][0]["text"]}
        assert old.wait(20) == 0
        new.terminate()
        assert new.wait(20) == 0


@pytest.mark.parametrize(
    ("seconds", "signals"), [(0.5, []), (3600, [signal.SIGTERM]), (3600, [signal.SIGINT])]
)
def test_its_patience_ends_with_the_timeout_or_a_second_signal(mesh, seconds, signals):
    with further_gateway(mesh, f"--shutdown-timeout={seconds}") as gateway, standstill(mesh):
        call = begin(gateway.port, "/v1/completions", body={"prompt": [5], **LONG})
        wait_for_requests(mesh, 1)
        gateway.terminate()
        wait_until(lambda: readiness(gateway.port) != 200)
        for number in signals:
            gateway.send_signal(number)
        assert gateway.wait(20) == 0
        assert finish(call)[0] == 503
    wait_for_requests(mesh, 0)


def test_serve_keeps_its_services_until_the_last_request_has_ended(mesh, in_thread):
    children = psutil.Process(mesh.process.pid).children()
    with client_of(mesh) as client:
        expected = client.generate([5], **LONG)
        with standstill(mesh):
            running = in_thread(client.generate, [5], **LONG)
            wait_for_requests(mesh, 1)
            mesh.process.terminate()
            wait_until(lambda: readiness(mesh.port, mesh.authority.context) == 503)
            os.kill(mesh.pids()["scheduler"], signal.SIGKILL)
        assert running.result().text == expected.text
    assert mesh.process.wait(20) == 0
    assert not any(child.is_running() for child in children)
    assert "restarting the gateway" not in mesh.log()
