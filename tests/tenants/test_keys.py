"""Keys, limits and overload, through a real mesh."""

import asyncio
import json
import os
import socket
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from radixmesh import AsyncClient, Client, RadixmeshError
from radixmesh.v1 import inference_pb2 as pb
from radixmesh.v1 import sessions_pb2
from radixmesh.v1alpha import admin_pb2
from tests.support.mesh import RADIXMESH, ROOT, wait_until
from tests.support.programs import need
from tests.tenants.conftest import QUEUE, SLOTS

OPERATOR, ANNA, BEN, SMALL, METERED = (f"SECRET-{number}" for number in range(5))
TENANTS = f"""
anna: {{keys: {ANNA}}}
ben: {{keys: {BEN}, weight: 2}}
small: {{keys: {SMALL}, max_requests: 2}}
metered: {{keys: {METERED}, tokens_per_minute: 6}}
"""
ENDLESS = {"max_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def gateway(add_gateway, tmp_path_factory):
    (path := tmp_path_factory.mktemp("keys") / "tenants.yaml").write_text(TENANTS)
    gateway = add_gateway("--api-key", OPERATOR, "--tenants-file", path, "--log-level", "debug")
    gateway.file = path
    yield gateway.ready()
    assert "SECRET" not in gateway.log()


@pytest.fixture
def client_of(gateway):
    with ExitStack() as stack:
        yield lambda key: stack.enter_context(Client(gateway.address, api_key=key))


def http(gateway, path, key=None, body=None, scheme="Bearer"):
    headers = {"Authorization": f"{scheme} {key}"} if key else {}
    data = None if body is None else json.dumps(body).encode()
    try:
        response = urllib.request.urlopen(urllib.request.Request(gateway.url + path, data, headers))
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.headers, response.read()


def state(gateway):
    return json.loads(http(gateway, "/server_info", OPERATOR)[2])["internal_states"][0]


def error_of(call, *arguments, **options):
    with pytest.raises(RadixmeshError) as caught:
        call(*arguments, **options)
    return caught.value


def test_every_route_needs_a_key_but_health_and_admin_routes_need_more(gateway):
    listed = json.loads(http(gateway, "/nowhere", ANNA)[2])["error"]["message"]
    routes = {word for word in listed.split(": ")[1].split() if word.startswith("/")}
    assert routes > {"/health", "/flush_cache", "/v1alpha/drain"}
    health = {"/health", "/health_generate", "/live", "/ready"}
    admin = {"/flush_cache", "/server_info", "/get_server_info", "/metrics"}
    admin |= {"/start_profile", "/stop_profile", "/load_lora_adapter", "/unload_lora_adapter"}
    admin |= {"/update_weights_from_disk", "/update_weights_from_tensor", "/update_weight_version"}
    admin |= {"/pause_generation", "/continue_generation"}
    admin |= {"/release_memory_occupation", "/resume_memory_occupation"}
    for route in routes | {"/generate", "/open_session", "/flush_cache/", "/%66lush_cache"}:
        status, headers, body = http(gateway, route)
        if route in health:
            assert status == 200
            continue
        assert (status, headers["WWW-Authenticate"]) == (401, "Bearer")
        assert json.loads(body)["error"]["code"] == "invalid_api_key"
        assert http(gateway, route, ANNA + "x")[0] == 401
        for_admins = route in admin or route.startswith("/v1alpha") or "lush" in route
        assert (http(gateway, route, ANNA)[0] == 403) == for_admins
        assert http(gateway, route, OPERATOR)[0] not in (401, 403)
    assert http(gateway, "/v1/models", ANNA, scheme="bearer ")[0] == 200
    assert http(gateway, "/v1/models", ANNA, scheme="Basic")[0] == 401
    assert b"SECRET" not in http(gateway, "/server_info", OPERATOR)[2]


def test_every_call_needs_a_key_but_health_and_admin_calls_need_more(gateway):
    def status(method, key):
        call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
        answers = call(iter([b""]), metadata=[("authorization", f"Bearer {key}")] * bool(key))
        return _last_code(answers)

    codes = grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED
    with grpc.insecure_channel(gateway.address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert check.status == check.SERVING
        for module in pb, sessions_pb2, admin_pb2:
            [service] = module.DESCRIPTOR.services_by_name.values()
            for method in service.methods:
                assert status(method, None) == status(method, "wrong") == codes[0]
                assert (status(method, ANNA) in codes) == (module is admin_pb2)
                assert status(method, OPERATOR) not in codes


def _last_code(answers):
    try:
        list(answers)
    except grpc.RpcError as error:
        return error.code()
    return answers.code()


def test_the_sdks_send_their_key(gateway, connect, monkeypatch):
    assert error_of(connect(gateway.address).generate_batch, [[5]]).code == "invalid_api_key"
    assert connect(gateway.address, api_key=ANNA).generate([5], max_tokens=1).done
    monkeypatch.setenv("RADIXMESH_API_KEY", BEN + "\n")
    assert connect(gateway.address).get_model().name
    with pytest.raises(ValueError, match="ASCII") as caught:
        connect(gateway.address, api_key="SECRET\nx")
    assert "SECRET" not in str(caught.value)


def test_the_typescript_sdk_sends_its_key(gateway, typescript):
    script = """
        import { Client } from "radixmesh";
        for (const apiKey of [undefined, "wrong"]) {
          const client = new Client(process.argv[1], { apiKey });
          const result = client.generate([5], { maxTokens: 1, priority: 3 });
          console.log(await result.then(({ done }) => done, ({ code }) => code));
          client.close();
        }
    """
    command = need("node"), "--input-type=module", "-e", script, gateway.address
    environment = os.environ | {"RADIXMESH_API_KEY": ANNA}
    output = subprocess.check_output(command, cwd=typescript, env=environment, text=True)
    assert output.split() == ["true", "invalid_api_key"]


def test_the_commands_send_their_key(gateway):
    def run(*words, key=""):
        command = [*RADIXMESH, *words, "--url", gateway.url]
        options = {"env": os.environ | {"RADIXMESH_API_KEY": key}, "capture_output": True}
        done = subprocess.run(command, cwd=ROOT, input="Hello\n", text=True, **options)
        assert "SECRET" not in done.stdout + done.stderr
        return done.returncode and done.stderr

    assert "give --api-key" in run("chat")
    assert "--api-key" in run("chat", "--api-key", "SECRET with spaces")
    assert not run("chat", "--max-tokens", "2", key=ANNA)
    assert not run("status", "--api-key", OPERATOR)
    transports = "--transport", "batch", "grpc", "http"
    assert not run("bench", "first-token", "--repeats", "1", *transports, "--api-key", OPERATOR)


def test_a_malformed_header_is_not_logged(gateway):
    for value in b"SECRET\0", b"SECRET" * 2000, b"SECRET\r\nSECRET":
        with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
            connection.sendall(b"GET /v1/models HTTP/1.1\r\nAuthorization: %s\r\n\r\n" % value)
            assert b" 400 " in connection.recv(100)
    assert "SECRET" not in gateway.log()


def test_no_tenant_sees_anothers_cache_or_aborts_its_requests(gateway, client_of):
    anna, ben, prompt = client_of(ANNA), client_of(BEN), list(range(100, 140))
    cached = [each.generate(prompt, max_tokens=1).usage.cached for each in (anna, anna, ben)]
    assert cached == [0, 32, 0]
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 1}}
    for key, cached in (ANNA, 32), (SMALL, 0):
        answer = json.loads(http(gateway, "/generate", key, body)[2])
        assert answer["meta_info"]["cached_tokens"] == cached
    streams = [each.stream([5], request_id="same", **ENDLESS) for each in (anna, ben)]
    for stream in streams:
        next(stream)
    for body in {"rid": "same"}, {"abort_all": True}:
        assert http(gateway, "/abort_request", BEN, body)[0] == 200
    assert list(streams[1])[-1].finish_reason == "cancelled"
    wait_until(lambda: state(gateway)["running"] < 2)
    assert state(gateway)["running"] == 1
    streams[0].close()


def test_a_tenants_open_requests_are_limited_and_every_end_frees_them(gateway, client_of):
    client = client_of(SMALL)
    with client.stream([5], n=2, **ENDLESS) as stream:
        next(stream)
        error = error_of(client.generate, [5])
        assert (error.code, error.retry_after) == ("overloaded", 1)
        assert client_of(ANNA).generate([5], max_tokens=1).done
    wait_until(lambda: not state(gateway)["running"])
    for _ in range(3):
        assert error_of(client.generate, [1 << 20]).code == "invalid_value"
        assert error_of(client.generate, "a" * 100_000).code == "context_length_exceeded"
        assert error_of(client.generate, "a " * 3000).code == "context_length_exceeded"
        assert error_of(client.generate_batch, [""]).code == "invalid_value"
        status, _, body = http(gateway, "/generate", SMALL, {"text": ["a", "b", "c"]})
        assert (status, b"max_requests" in body) == (400, True)
    assert len(client.generate_batch(["a"] * 7, max_tokens=2)) == 7
    assert len(client.generate("a", n=2, max_tokens=2).choices) == 2


def test_a_tenants_tokens_are_metered(gateway, client_of):
    client = client_of(METERED)
    client.generate([5] * 6, max_tokens=10, ignore_eos=True)  # 10 too many, at 10 s each
    for error in error_of(client.generate, [5]), error_of(client.generate_batch, [[5]]):
        assert error.code == "rate_limit_exceeded"
        assert 60 < error.retry_after <= 100
    status, headers, _ = http(gateway, "/generate", METERED, {"text": "a"})
    assert status == 429
    assert 60 < int(headers["Retry-After"]) <= 100


def test_a_full_queue_refuses_before_a_stream_opens_but_not_another_tenant(gateway, client_of):
    anna = client_of(ANNA)
    streamed = {"stream": True, "prompt": [5], **ENDLESS}
    wait_until(lambda: not state(gateway)["running"])
    for body in {"n": 2 * SLOTS + QUEUE}, {"prompt": ["a"] * (2 * SLOTS + QUEUE)}:
        status, headers, _ = http(gateway, "/v1/completions", ANNA, streamed | body)
        assert (status, headers["Retry-After"]) == (429, "1")
    assert error_of(next, anna.stream([5], n=2 * SLOTS + QUEUE, **ENDLESS)).code == "overloaded"
    wait_until(lambda: not state(gateway)["held_pages"])
    with anna.stream([5], n=SLOTS + QUEUE, **ENDLESS) as flood:
        next(flood)
        wait_until(lambda: state(gateway)["running"] == SLOTS)
        assert http(gateway, "/v1/completions", ANNA, streamed)[0] == 429
        error = error_of(anna.generate, [5])
        assert (error.status, error.retry_after) == (grpc.StatusCode.RESOURCE_EXHAUSTED, 1)
        assert client_of(BEN).generate([5], max_tokens=2).done


def test_priority_orders_the_queue_on_every_protocol(gateway):
    one = {"max_tokens": 1}
    bodies = {
        "/generate": {"text": "a", "sampling_params": {"max_new_tokens": 1}},
        "/v1/completions": {"prompt": "a", **one},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}], **one},
        "/v1/responses": {"input": "a", "max_output_tokens": 1},
        "/v1/score": {"query": "a", "items": ["b"], "label_token_ids": [5]},
    }

    async def race(client):
        """Those that waited first take the one free slot for good, unless they are overtaken."""
        fillers = client.stream([5], n=SLOTS - 1, **ENDLESS), client.stream([5], **ENDLESS)
        for filler in fillers:
            await anext(filler)
        earlier = asyncio.ensure_future(client.generate([5], **ENDLESS))
        await asyncio.to_thread(wait_until, lambda: state(gateway)["waiting"] == 1)
        threads = ThreadPoolExecutor(len(bodies))
        calls = [
            threads.submit(http, gateway, path, ANNA, body | {"priority": 1})
            for path, body in bodies.items()
        ]
        urgent = asyncio.ensure_future(client.generate([5], priority=1, **one))
        await asyncio.to_thread(wait_until, lambda: state(gateway)["waiting"] == 2 + len(bodies))
        await fillers[1].aclose()
        await urgent
        await asyncio.to_thread(threads.shutdown)
        assert [call.result()[0] for call in calls] == [200] * len(bodies)
        assert state(gateway)["running"] >= SLOTS - 1
        assert not earlier.done()
        earlier.cancel()
        await fillers[0].aclose()

    async def run():
        async with AsyncClient(gateway.address, api_key=ANNA) as client:
            await race(client)

    # A cancelled sequence keeps its slot and pages until its last step is back.
    wait_until(lambda: not any(map(state(gateway).get, ["running", "waiting", "held_pages"])))
    asyncio.run(run())
    assert http(gateway, "/generate", ANNA, {"text": "a", "priority": 1 << 31})[0] == 400


def test_the_file_is_followed_and_a_broken_one_changes_nothing(gateway, client_of):
    gateway.file.write_text(TENANTS + "new: [SECRET")
    wait_until(lambda: "keeping the keys from before" in gateway.log())
    assert http(gateway, "/v1/models", METERED)[0] == 200
    batch = client_of(ANNA).stream_batch([[5], [6]], max_open=1, max_tokens=1)
    assert next(batch).done
    gateway.file.write_text(TENANTS.replace(ANNA, "SECRET-new"))
    wait_until(lambda: http(gateway, "/v1/models", ANNA)[0] == 401)
    assert error_of(next, batch).code == "invalid_api_key"
    assert http(gateway, "/v1/models", "SECRET-new")[0] == 200
