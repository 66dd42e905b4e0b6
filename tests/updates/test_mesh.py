"""Two replicas, two gateways and Redis, while a trainer changes the weights."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import transformers

from radixmesh.client import Client
from radixmesh.v1 import inference_pb2, inference_pb2_grpc
from radixmesh.v1alpha import admin_pb2, admin_pb2_grpc
from tests.families.tiny import edit_config
from tests.support.lora import write_adapter
from tests.support.mesh import RADIXMESH, ROOT, Mesh, code_of, wait_until
from tests.support.ports import free_ports
from tests.support.redis_server import RedisServer
from tests.updates.support import (
    PROMPT,
    call,
    error_of,
    generate,
    last_event,
    request,
    retrain,
    send,
)

TOLERANCE = 1e-3


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def mesh(tinier, redis):
    flags = ["--device=cpu", "--dtype=float32", "--max-total-tokens=8192", "--enable-lora"]
    with Mesh(tinier, *flags, "--dp-size", 2, "--redis-url", redis.url) as mesh:
        yield mesh
        assert "Traceback" not in mesh.log(), mesh.log()


@pytest.fixture(scope="module")
def other(mesh, redis):
    """The URL of a second gateway."""
    port, grpc_port = free_ports(2)
    flags = ["--port", port, "--grpc-port", grpc_port, "--redis-url", redis.url]
    with subprocess.Popen([*RADIXMESH, "run", "gateway", *map(str, flags)], cwd=ROOT) as process:
        try:
            wait_until(lambda: code_of(f"http://127.0.0.1:{port}/ready") == 200)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def folders(tinier, tmp_path_factory):
    return {name: retrain(tinier, tmp_path_factory.mktemp(name), ord(name)) for name in "ab"}


@pytest.fixture(scope="module")
def check(tinier, folders):
    """That an answer has the logprobs of the version that it names. Returns that."""
    read = transformers.AutoModelForCausalLM.from_pretrained
    models = {name: read(folder) for name, folder in (folders | {"default": tinier}).items()}

    def check(answer):
        name = answer["meta_info"]["weight_version"]
        assert error_of(models[name], answer) < TOLERANCE
        return name

    return check


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as threads:
        yield threads


def update(mesh, folder, name, **fields):
    return call(
        mesh.url, "/update_weights_from_disk", model_path=folder, weight_version=name, **fields
    )


def state(url):
    with send(url, "/v1alpha/weights") as response:
        return json.load(response)


def begin(url, tokens=2000, **fields):
    """A stream that has its first token."""
    return send(
        url, "/generate", request(tokens, stream=True, return_logprob=tokens < 2000, **fields)
    )


def replicas(mesh):
    return [(each["state"], each["weight_version"]) for each in mesh.status()["replicas"]]


def kill(mesh, service, count=1):
    def listed():
        return [each["pid"] for each in mesh.status()["members"] if each["service"] == service]

    # After Redis has restarted, each service is missing until it next renews its lease.
    wait_until(lambda: len(listed()) >= count)
    pids = listed()[:count]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    return set(pids)


def test_running_requests_finish_first_and_no_cache_is_reused(mesh, other, folders, check, pool):
    assert check(generate(mesh.url)) == "default"
    assert generate(mesh.url)["meta_info"]["cached_tokens"]
    with Client(mesh.grpc_address) as client:
        old = client.generate(PROMPT, max_tokens=2)
        running = [pool.submit(last_event, begin(url, 100)) for url in (mesh.url, other)]
        assert update(mesh, folders["a"], "a")["success"]
        first = generate(other)
        assert (check(first), first["meta_info"]["cached_tokens"]) == ("a", 0)
        assert [check(each.result()) for each in running] == ["default"] * 2
        new = client.generate(PROMPT, max_tokens=2)
    assert (old.weight_version, new.weight_version) == ("default", "a")
    assert replicas(mesh) == [("ready", "a")] * 2
    again = {"tokens": {"ids": PROMPT}, "resume": {"token": old.resume_token}}
    with grpc.insecure_channel(mesh.grpc_address) as channel, pytest.raises(grpc.RpcError) as error:
        inference_pb2_grpc.InferenceStub(channel).Complete(inference_pb2.GenerateRequest(**again))
    assert "other weights" in error.value.details()


def test_a_pause_holds_requests_and_never_lets_one_mix_versions(mesh, other, folders, check, pool):
    assert update(mesh, folders["a"], "a")["success"]
    running = pool.submit(last_event, begin(mesh.url, 150))
    assert call(other, "/pause_generation", mode="in_place")["paused"]
    call(mesh.url, "/continue_generation")
    assert check(running.result()) == "a"

    running = pool.submit(last_event, begin(mesh.url))
    call(mesh.url, "/pause_generation", mode="retract")
    waiting = pool.submit(generate, other)
    completion = pool.submit(call, other, "/v1/completions", prompt="Hello", max_tokens=2)
    wait_until(lambda: state(other)["held_sequences"] == 2)
    assert [code_of(mesh.url + path) for path in ("/ready", "/health_generate")] == [200, 200]
    assert update(mesh, folders["b"], "b")["num_paused_requests"] == 0
    assert running.result()["error"]["code"] == "weights_changed"
    assert not waiting.done()
    call(mesh.url, "/continue_generation")
    assert check(waiting.result()) == "b"
    assert completion.result()["metadata"] == {"weight_version": "b"}


def test_aborts_reach_every_gateway(mesh, other, folders, pool):
    running = pool.submit(last_event, begin(other))
    with grpc.insecure_channel(mesh.grpc_address) as channel:
        admin = admin_pb2_grpc.AdminStub(channel)
        fields = {"weight_version": "a", "abort_all_requests": True, "keep_pause": True}
        asked = admin_pb2.UpdateWeightsRequest(model_path=str(folders["a"]), **fields)
        assert admin.UpdateWeights(asked).paused
        assert not admin.ContinueGeneration(admin_pb2.ContinueGenerationRequest()).paused
    assert running.result()["meta_info"]["finish_reason"]["type"] == "abort"


def test_a_failed_update_leaves_the_old_weights_serving(mesh, folders, check, tmp_path):
    assert update(mesh, folders["a"], "a")["success"]
    broken = shutil.copytree(folders["b"], tmp_path / "broken")
    edit_config(broken, num_hidden_layers=3)
    for folder, complaint in (tmp_path / "none", "no folder"), (broken, "no tensor model.layers.2"):
        answer = update(mesh, folder, "b")
        assert (answer["success"], complaint in answer["message"]) == (False, True), answer
        assert check(generate(mesh.url)) == "a"
    for path, body in {
        "/update_weights_from_disk": {"model_path": ""},
        "/update_weights_from_tensor": {"serialized_named_tensors": ["gASV"]},
        "/update_weight_version": {"new_version": "a\n"},
        "/pause_generation": {"mode": "later"},
        "/release_memory_occupation": {"tags": ["all"]},
    }.items():
        assert call(mesh.url, path, **body)["error"]["code"] in (
            "invalid_value",
            "unsupported_parameter",
        )


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        ("/update_weights_from_disk", "flush_cache", False),
        ("/update_weights_from_tensor", "flush_cache", False),
        ("/update_weights_from_disk", "recapture_cuda_graph", True),
        ("/continue_generation", "torch_empty_cache", True),
    ],
)
def test_what_would_not_be_done_is_refused(mesh, path, field, value):
    error = call(mesh.url, path, **{field: value})["error"]
    assert (error["code"], error["param"]) == ("unsupported_parameter", field)


def test_updates_that_come_together_take_turns(mesh, folders, pool):
    answers = [pool.submit(update, mesh, folders[name], name) for name in "ab"]
    assert [each.result().get("weight_version") for each in answers] == ["a", "b"]


def test_a_failure_is_told_though_the_next_update_has_begun(mesh, other, folders, pool, tmp_path):
    """Its gateway may read the record only after another gateway has moved on."""
    broken = shutil.copytree(folders["b"], tmp_path / "broken")
    edit_config(broken, num_hidden_layers=3)
    for salt in "12":  # One for each replica, so that neither can fail yet.
        pool.submit(last_event, begin(other, cache_salt=salt))
    failing = pool.submit(update, mesh, broken, "b")
    wait_until(lambda: state(other)["updating_to"] == "b")
    os.kill(gateway := mesh.pids()["gateway"], signal.SIGSTOP)
    try:
        send(other, "/abort_request", {"abort_all": True}).close()
        body = {"model_path": folders["a"], "weight_version": "a"}
        assert call(other, "/update_weights_from_disk", **body)["success"]
    finally:
        os.kill(gateway, signal.SIGCONT)
    assert not failing.result()["success"]
    scored = call(other, "/v1/score", query="a", items=["b"], label_token_ids=[5])
    assert scored["metadata"] == {"weight_version": "a"}


def test_a_replica_that_succeeded_goes_back_if_another_fails(mesh, folders, check, pool, tmp_path):
    assert update(mesh, folders["a"], "a")["success"]
    pool.submit(last_event, begin(mesh.url, rid="long"))
    answer = pool.submit(update, mesh, shutil.copytree(folders["b"], tmp_path / "b"), "b")
    wait_until(lambda: ("stale", "b") in replicas(mesh))
    shutil.rmtree(tmp_path / "b")
    send(mesh.url, "/abort_request", {"rid": "long"}).close()
    assert "no folder" in answer.result()["message"]
    assert replicas(mesh) == [("ready", "a")] * 2
    assert [check(generate(mesh.url, cache_salt=salt)) for salt in "1234"] == ["a"] * 4


def test_adapters_outlast_an_update_and_a_release(mesh, other, folders, check, tmp_path):
    adapted = write_adapter(folders["b"], tmp_path).base_model.model
    assert call(mesh.url, "/load_lora_adapter", lora_name="x", lora_path=tmp_path)["success"]
    assert error_of(adapted, generate(mesh.url, lora_path="x")) > TOLERANCE
    assert call(mesh.url, "/release_memory_occupation")["released"] == ["kv_cache", "weights"]
    assert generate(other)["error"]["code"] == "memory_released"
    assert call(other, "/resume_memory_occupation", tags=["weights"])["released"] == ["kv_cache"]
    assert update(mesh, folders["b"], "b")["success"]
    assert replicas(mesh) == [("released", "b")] * 2
    command = [*RADIXMESH, "weights", "resume", "--url", mesh.url]
    assert "weight_version: b" in subprocess.check_output(command, cwd=ROOT, text=True)
    assert error_of(adapted, generate(mesh.url, lora_path="x")) < TOLERANCE
    assert check(generate(other)) == "b"


def test_an_update_outlives_its_gateway_a_worker_and_the_store(
    mesh, other, redis, folders, check, pool
):
    assert update(mesh, folders["b"], "b")["success"]
    running = pool.submit(last_event, begin(other, rid="long"))
    pool.submit(update, mesh, folders["a"], "a")
    wait_until(lambda: state(other)["updating_to"] == "a")
    waiting = pool.submit(generate, other)
    kill(mesh, "scheduler")
    os.kill(mesh.pids()["gateway"], signal.SIGKILL)
    assert (state(other)["updating_to"], waiting.done()) == ("a", False)
    redis.stop()
    send(other, "/abort_request", {"rid": "long"}).close()
    assert running.result()["meta_info"]["weight_version"] == "b"
    assert check(waiting.result()) == "a"
    redis.start()
    wait_until(lambda: replicas(mesh) == [("ready", "a")] * 2)


def test_a_restarted_worker_has_the_current_weights_or_says_why_not(mesh, folders, check, tmp_path):
    folder = shutil.copytree(folders["b"], tmp_path / "latest")
    assert update(mesh, folder, "b")["success"]
    retrain(folders["a"], folder)
    kill(mesh, "worker", 2)
    assert "has changed since it was loaded" in generate(mesh.url)["error"]["message"]
    assert (replicas(mesh), code_of(mesh.url + "/ready")) == ([("stale", "default")] * 2, 503)
    shutil.copytree(folders["b"], folder, dirs_exist_ok=True)
    wait_until(lambda: replicas(mesh) == [("ready", "b")] * 2)
    assert check(generate(mesh.url)) == "b"
