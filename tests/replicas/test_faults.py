"""Two replicas, two tokenizers and real Redis, under streams that must equal undisturbed ones."""

import json
import os
import shutil
import signal
import subprocess
import urllib.request
from contextlib import ExitStack, contextmanager

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from radixmesh.client import Client, RadixmeshError
from radixmesh.settings import REPLICA_SERVICES, SERVICES
from radixmesh.store.redis import RedisStore
from radixmesh.v1alpha import admin_pb2, admin_pb2_grpc
from tests.api.clients import Refused, fetch
from tests.support.lora import write_adapter
from tests.support.mesh import RADIXMESH, ROOT, Mesh, code_of, status_of, wait_until
from tests.support.ports import free_ports
from tests.support.redis_server import RedisServer
from tests.support.stores import with_store
from tests.support.traffic import Traffic

BEHIND_GATEWAY = [service for service in SERVICES if service != "gateway"]
WORKER_FLAGS = ["--device=cpu", "--dtype=float32", "--max-total-tokens=16384"]
WORKER_FLAGS += ["--enable-lora", "--max-device-loras=2"]
# Every process imports this. The signals make its loop spin, while gRPC's own threads live on.
SITECUSTOMIZE = """
import signal, time

def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass

signal.signal(signal.SIGUSR1, lambda *_: spin(600))
signal.signal(signal.SIGUSR2, lambda *_: spin(3))
"""


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def shared(redis):
    return ["--redis-url", redis.url, "--freeze-timeout", "1"]


@pytest.fixture(scope="module")
def adapters(tinier, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(["given", "loaded"]):
        write_adapter(tinier, folder / name, seed)
    return folder


@pytest.fixture(scope="module")
def mesh(tinier, shared, adapters, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("site")).joinpath("sitecustomize.py").write_text(
        SITECUSTOMIZE
    )
    environment = {"PYTHONPATH": str(folder)}
    spares = ["--dp-size", 2, "--tokenizer-worker-num", 2, f"--lora-paths=given={adapters}/given"]
    with Mesh(tinier, *WORKER_FLAGS, *spares, *shared, env=environment) as mesh:
        yield mesh
        assert "Traceback" not in mesh.log(), mesh.log()


@pytest.fixture(scope="module")
def idle_traffic(mesh, adapters):
    """So every fault below meets the base model, a flag's adapter and one that was loaded."""
    load(mesh, "loaded", adapters / "loaded")
    names = None, "given", "loaded"
    return Traffic(mesh.grpc_address, streams=6, tokens=30, uncached=True, adapters=names)


@pytest.fixture
def traffic(mesh, idle_traffic):
    wait_until_whole(mesh)
    with idle_traffic:
        yield idle_traffic
    assert idle_traffic.wrong == []
    assert idle_traffic.done


def wait_until_whole(mesh):
    wait_until(lambda: [each["state"] for each in mesh.status()["members"]] == ["ready"] * 9, 90)


def pids(mesh, service, **fields):
    wanted = {"service": service, **fields}.items()
    return [each["pid"] for each in mesh.status()["members"] if each.items() >= wanted]


def replicas(url):
    return {each["name"]: (each["state"], each["sequences"]) for each in status_of(url)["replicas"]}


def busy_replica(mesh):
    """With sequences on it just now."""
    return wait_until(lambda: [n for n, (_, load) in replicas(mesh.url).items() if load > 1])[0]


def load(mesh, name, folder):
    fetch(mesh, "/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})


def command(*arguments):
    return subprocess.run([*RADIXMESH, *arguments], cwd=ROOT, capture_output=True, text=True)


@contextmanager
def alone(*arguments):
    with subprocess.Popen(
        [*RADIXMESH, "run", *map(str, arguments)],
        cwd=ROOT,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_status_shows_every_process_as_soon_as_the_server_is_ready(mesh):
    members = json.loads(command("status", "--url", mesh.url, "--json").stdout)
    children = {each.pid: each.cmdline() for each in psutil.Process(mesh.process.pid).children()}
    assert sorted(each["pid"] for each in members) == sorted(children)
    for member in members:
        assert member["service"] in children[member["pid"]]
        assert (member["state"], member["host"]) == ("ready", os.uname().nodename)
    table = command("status", "--url", mesh.url).stdout.splitlines()
    assert [row.split()[0] for row in table] == ["SERVICE", *(each["service"] for each in members)]


def test_chats_return_to_their_cache_and_use_both_replicas(mesh):
    with Client(mesh.grpc_address) as client:
        histories = [[100 + number] * 64 for number in range(6)]
        for turn in range(3):
            for history in histories:
                result = client.generate(history, max_tokens=4, ignore_eos=True)
                assert result.usage.cached >= 64 * turn
                history += result.token_ids + [7] * 64
    with urllib.request.urlopen(f"{mesh.url}/server_info") as response:
        info = json.load(response)
    assert [state["generated_tokens"] for state in info["internal_states"]] == [36, 36]
    assert "127.0.0.1" not in info["redis_url"]


@pytest.mark.parametrize("service", BEHIND_GATEWAY)
def test_a_spare_takes_over_from_a_killed_service(mesh, traffic, service):
    before = {each["pid"] for each in mesh.status()["members"]}
    pid = pids(mesh, service, replica="" if service == "tokenizer" else busy_replica(mesh))[0]
    os.kill(pid, signal.SIGKILL)
    assert code_of(f"{mesh.url}/ready") == 200
    traffic.wait_for_all()
    wait_until(lambda: pid not in pids(mesh, service))
    wait_until(lambda: len(pids(mesh, service)) == 2)
    assert before - {each["pid"] for each in mesh.status()["members"]} == {pid}


@pytest.mark.parametrize("service", BEHIND_GATEWAY)
def test_streams_wait_while_a_frozen_service_and_its_spare_are_replaced(mesh, traffic, service):
    before = {each["pid"] for each in mesh.status()["members"]}
    for pid in (frozen := set(pids(mesh, service))):
        os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: pids(mesh, service, state="unresponsive"))
    wait_until(lambda: code_of(f"{mesh.url}/ready") == 503)
    assert code_of(f"{mesh.url}/live") == 200
    with grpc.insecure_channel(mesh.grpc_address) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service="liveness")
        )
    assert answer.status == answer.SERVING
    with traffic.light():
        wait_until_whole(mesh)
    traffic.wait_for_all()
    assert before - {each["pid"] for each in mesh.status()["members"]} == frozen


def test_a_loop_that_spins_is_frozen_but_a_busy_worker_is_given_time(mesh, traffic):
    stuck, busy = pids(mesh, "scheduler")[0], pids(mesh, "worker")[1]
    os.kill(stuck, signal.SIGUSR1)
    os.kill(busy, signal.SIGUSR2)
    with traffic.light():
        wait_until(lambda: not psutil.pid_exists(stuck))
        wait_until_whole(mesh)
    assert busy in pids(mesh, "worker")


def test_an_adapter_whose_files_changed_runs_where_it_is_held_and_then_nowhere(
    mesh, adapters, idle_traffic, tmp_path
):
    def restart(service, replica):
        os.kill(pid := pids(mesh, service, replica=replica)[0], signal.SIGKILL)
        wait_until(lambda: pid not in pids(mesh, service))
        wait_until_whole(mesh)

    wait_until_whole(mesh)
    load(mesh, "changing", shutil.copytree(adapters / "given", tmp_path, dirs_exist_ok=True))
    shutil.copytree(adapters / "loaded", tmp_path, dirs_exist_ok=True)
    first, second = replicas(mesh.url)
    with Client(mesh.grpc_address) as client:

        def outputs(adapter):
            prompts = [[number] for number in range(12)]
            results = client.generate_batch(prompts, adapter=adapter, temperature=0, max_tokens=4)
            return [result.token_ids for result in results]

        restart("scheduler", first)
        assert outputs("changing") == outputs("given")
        restart("scheduler", second)
        with pytest.raises(RadixmeshError, match=r"'changing'.*have changed") as failure:
            client.generate([1], adapter="changing")
        assert failure.value.code == "adapter_unreadable"
        assert str(tmp_path) not in str(failure.value)
        load(mesh, "changing", tmp_path)
        assert outputs("changing") == outputs("loaded") != outputs("given")


def test_a_drain_moves_running_requests_and_outlives_redis(mesh, redis, traffic):
    name = busy_replica(mesh)
    (other,) = replicas(mesh.url).keys() - {name}
    with grpc.insecure_channel(mesh.grpc_address) as channel:
        admin = admin_pb2_grpc.AdminStub(channel)
        status = admin.Drain(admin_pb2.DrainRequest(replica=name))
        assert [(r.state, r.sequences) for r in status.replicas if r.name == name] == [
            ("drained", 0)
        ]
        assert {each.state for each in status.members if each.replica == name} == {"drained"}
        for refused, cause in (other, "no other is ready"), ("typo", name):
            with pytest.raises(grpc.RpcError, match=cause):
                admin.Drain(admin_pb2.DrainRequest(replica=refused))

    # Later releases look for these bytes under this key.
    stored = with_store(RedisStore(redis.url), lambda store: store.get("drained"))
    assert stored.value == bytes([10, len(name)]) + name.encode()

    (worker,) = pids(mesh, "worker", replica=other)
    redis.stop()
    assert "Redis" in wait_until(lambda: mesh.status()["store_error"])
    assert pids(mesh, "worker", state="unknown")
    assert "Redis" in command("drain", name, "--undo", "--url", mesh.url).stderr
    with pytest.raises(Refused, match="Redis"):
        fetch(mesh, "/unload_lora_adapter", {"lora_name": "loaded"})
    os.kill(worker, signal.SIGKILL)  # The drained one stands in, and all recovers without Redis.
    wait_until(lambda: replicas(mesh.url)[name][1])
    with traffic.light():
        wait_until(lambda: replicas(mesh.url)[other][0] == "ready", 90)
    traffic.wait_for_all()

    redis.start()
    wait_until(lambda: len(pids(mesh, "worker", state="ready")) == 1)
    assert replicas(mesh.url)[name] == ("drained", 0)
    assert f"{name} is ready" in command("drain", name, "--undo", "--url", mesh.url).stdout
    wait_until(lambda: replicas(mesh.url)[name][1])


def test_services_started_alone_join_under_load_and_leave(
    mesh, tinier, shared, redis, traffic, adapters, tmp_path
):
    (tmp_path / "config.json").write_text('{"vocab_size": 300}')
    port, grpc_port = free_ports(2)
    second = f"http://127.0.0.1:{port}"
    flags = {"worker": [tinier, *WORKER_FLAGS], "scheduler": [], "detokenizer": [tinier]}
    with traffic.light(), ExitStack() as stack:

        def start(service, *more):
            own = *flags[service], *shared, "--replica=new", *more
            return stack.enter_context(alone(service, *own))

        def wait_until_used():
            wait_until(lambda: replicas(mesh.url).get("new", ("", 0))[1], 90)

        stack.enter_context(alone("gateway", f"--port={port}", f"--grpc-port={grpc_port}", *shared))
        foreign = stack.enter_context(alone("tokenizer", tmp_path, "--load-format=dummy", *shared))
        new = {service: start(service) for service in REPLICA_SERVICES}
        wait_until_used()
        wait_until(lambda: [state for state, _ in replicas(second).values()] == ["ready"] * 3)
        misfit = {"pid": foreign.pid, "state": "other_model"}.items()
        wait_until(lambda: any(each.items() >= misfit for each in status_of(second)["members"]), 90)
        with Client(f"127.0.0.1:{grpc_port}") as client:
            # So many at once would reach every tokenizer, and the foreign one spells by bytes.
            results = client.generate_batch([" the"] * 12, max_tokens=1)
            assert {result.usage.prompt for result in results} == {1}
            load(mesh, "late", adapters / "loaded")
            assert client.generate("Hello", max_tokens=1, adapter="late").token_ids
        foreign.terminate()

        # A drain reaches the other gateway, and both tell a Redis that has lost it.
        assert command("drain", "new", "--url", second).returncode == 0
        wait_until(lambda: replicas(mesh.url)["new"] == ("drained", 0))
        redis.stop()
        redis.start()
        wait_until(lambda: len(status_of(second)["members"]) == 13)
        assert replicas(second)["new"] == ("drained", 0)
        assert command("drain", "new", "--undo", "--url", second).returncode == 0

        successor = start("worker", "--freeze-timeout=5")  # It then drains for long enough to see.
        assert new["worker"].wait(90) == 1
        assert f"process {successor.pid} " in new["worker"].stderr.read().splitlines()[-1]
        assert pids(mesh, "worker", replica="new") == [successor.pid]
        wait_until_used()

        successor.terminate()
        wait_until(lambda: pids(mesh, "worker", state="draining") == [successor.pid])
        assert replicas(mesh.url)["new"][1] == 0
        assert successor.wait(15) == 0
        assert "replica new has no worker" in command("status", "--url", second).stderr
        for service in "scheduler", "detokenizer":
            new[service].terminate()
            assert "Traceback" not in new[service].stderr.read()
        wait_until(lambda: "new" not in replicas(mesh.url))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_streams_resume_on_the_gateways_successor(mesh, traffic, fault):
    (pid,) = pids(mesh, "gateway")
    os.kill(pid, fault)
    wait_until(lambda: not psutil.pid_exists(pid))
    traffic.wait_for_all()
