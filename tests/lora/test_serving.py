"""Adapters through a whole mesh, against PEFT. Its device holds two, and its host three."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import urllib.error
import urllib.request
from types import SimpleNamespace

import grpc
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from radixmesh import Client, Engine
from radixmesh.client import RadixmeshError
from radixmesh.store import SqliteStore, state_folder
from radixmesh.stored.v1.wanted_pb2 import StoredAdapters
from radixmesh.v1alpha import admin_pb2, admin_pb2_grpc
from tests.api import clients
from tests.api.clients import CHAT_PROTOCOLS, PROTOCOLS, Refused, call, fetch, open_url
from tests.support.checkpoints import tiny_model
from tests.support.lora import write_adapter
from tests.support.mesh import RADIXMESH, ROOT, status_of, wait_until
from tests.support.ports import free_ports
from tests.support.stores import with_store

LONG = [7 * at % 1000 + 3 for at in range(200)]
GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
CONFIGS = {
    "a": {},
    "b": {"r": 3, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
    "c": {"r": 16, "target_modules": ["down_proj"]},
    "ü:d/e": {},
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The folder of each adapter, and PEFT's model."""
    base, paths = tiny_model(), {name: tmp_path_factory.mktemp("adapter") for name in CONFIGS}
    models = {
        name: write_adapter(base, paths[name], seed, **config)
        for seed, (name, config) in enumerate(CONFIGS.items())
    }
    return SimpleNamespace(paths=paths, models=models | {None: base})


@pytest.fixture(scope="module")
def flags(tiny):
    sizes = {"max_device_loras": 2, "max_loaded_loras": 3, "max_lora_rank": 16}
    own = {"model_path": tiny, "served_model_name": "base", "port": free_ports(1)[0]}
    return {"device": "cpu", "dtype": "float32", **own, **sizes}


@pytest.fixture(scope="module")
def engine(flags, written):
    with Engine(**flags, lora_paths=written.paths) as engine:
        yield engine


@pytest.fixture(scope="module")
def client(engine):
    with Client(engine.grpc_address) as client:
        yield client


def check(result, model, prompt):
    ids = result.token_ids
    logprobs = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    expected = logprobs[range(len(ids)), ids].tolist()
    assert [each.logprob for each in result.logprobs] == pytest.approx(expected, abs=1e-3)


def names(engine):
    return [card["id"] for card in fetch(engine, "/v1/models")["data"]]


def test_more_adapters_than_slots_match_peft_beside_the_base_model(engine, written):
    chosen = [*written.models] * 3
    prompts = [LONG[: 20 + 3 * at] for at in range(len(chosen))]
    params = {"temperature": 1, "max_new_tokens": 6, "ignore_eos": True}
    answers = engine.generate(None, params, prompts, lora_path=chosen, return_logprob=True)
    for name, prompt, answer in zip(chosen, prompts, answers, strict=True):
        scored = answer["meta_info"]["output_token_logprobs"]
        logprobs = [SimpleNamespace(logprob=entry[0]) for entry in scored]
        result = SimpleNamespace(token_ids=answer["output_ids"], logprobs=logprobs)
        check(result, written.models[name], prompt)


@pytest.mark.parametrize("protocol", sorted({*PROTOCOLS, *CHAT_PROTOCOLS} - {*clients.NATIVE}))
def test_every_protocol_takes_an_adapter_as_its_model(engine, client, protocol):
    prompt = "Hello" if protocol in PROTOCOLS else [{"role": "user", "content": "Hello"}]
    expected = client.generate(prompt, adapter="ü:d/e", **GREEDY).text
    spellings = [{"model": name} for name in ("ü:d/e", "base:ü:d/e", "default:ü:d/e")]
    spellings += [{"model": "base", "lora_path": "ü:d/e"}] * (protocol not in clients.GRPC)
    assert {call(engine, protocol, prompt, **GREEDY, **each).text for each in spellings} == {
        expected
    }
    assert call(engine, protocol, prompt, **GREEDY, model="base").text != expected
    with pytest.raises(Refused, match="no adapter 'typo'") as refusal:
        call(engine, protocol, prompt, model="base:typo")
    assert refusal.value.code == "model_not_found"


def test_adapters_are_models_with_a_parent_and_a_fingerprint(engine, client):
    assert names(engine) == ["base", *CONFIGS]
    assert fetch(engine, "/v1/models/base:a")["parent"] == "base"
    models = client.list_models()
    assert [each.parent for each in models] == ["", *["base"] * 4]
    assert len({each.fingerprint for each in models}) == 5
    assert "adapters" in models[0].capabilities
    answer = fetch(engine, "/v1/completions", {"prompt": [5], "model": "a", "max_tokens": 1})
    assert (answer["model"], answer["system_fingerprint"]) == ("a", models[1].fingerprint)
    assert fetch(engine, "/tokenize", {"prompt": "Hello", "model": "a"})["count"] == 1
    with pytest.raises(Refused, match="lora_path must be the adapter that model names"):
        call(engine, "completions", [5], model="a", lora_path="b")


def test_each_turn_of_a_session_has_its_own_adapter(client, written):
    session, history = client.create_session().id, []
    for name in "a", None, "b":
        result = client.generate([5, 6], session=session, adapter=name, logprobs=True, **GREEDY)
        check(result, written.models[name], [*history, 5, 6])
        history += [5, 6, *result.token_ids]


def test_case_20_a_replaced_adapter_does_not_reuse_the_old_ones_cache(
    engine, client, written, tmp_path
):
    for name in "a", "ü:d/e":
        shutil.copytree(written.paths[name], tmp_path, dirs_exist_ok=True)
        assert engine.load_lora_adapter("same", tmp_path)
        for cached in 0, 192:
            result = client.generate(LONG[::-1], adapter="same", logprobs=True, **GREEDY)
            assert result.usage.cached == cached
            check(result, written.models[name], LONG[::-1])
    assert client.generate(LONG[::-1], adapter="a", **GREEDY).usage.cached == 192
    assert engine.unload_lora_adapter("same").loaded_adapters.keys() == CONFIGS.keys()


@pytest.mark.parametrize(("service", "gone"), [("scheduler", "c"), ("gateway", "a")])
def test_a_running_request_keeps_an_adapter_that_is_gone(engine, client, written, service, gone):
    """And one of the flag's that was unloaded stays so."""
    assert engine.load_lora_adapter("going", written.paths["b"])
    options = GREEDY | {"max_tokens": 300, "logprobs": True}
    with client.stream([9], adapter="going", **options) as stream:
        next(stream)
        fetch(engine, "/pause_generation", {"mode": "retract"})
        assert engine.load_lora_adapter("going", written.paths["c"])
        assert engine.unload_lora_adapter("going")
        assert engine.unload_lora_adapter(gone)
        members = status_of(engine.url)["members"]
        os.kill(pid := next(m["pid"] for m in members if m["service"] == service), signal.SIGKILL)
        wait_until(
            lambda: (
                [m["state"] for m in status_of(engine.url)["members"] if m["pid"] != pid]
                == ["ready"] * 5
            )
        )
        fetch(engine, "/continue_generation", {})
        list(stream)
    check(stream.result, written.models["b"], [9])
    with pytest.raises(RadixmeshError, match="no adapter 'going'"):
        client.generate([9], adapter="going")
    assert gone not in names(engine)
    assert engine.load_lora_adapter(gone, written.paths[gone])


def test_a_bad_load_is_one_clear_error_and_changes_nothing(engine, client, written, tmp_path):
    write_adapter(tiny_model(hidden_size=32), tmp_path / "foreign")
    cut = shutil.copytree(written.paths["a"], tmp_path / "cut") / "adapter_model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-100])
    before, good = client.list_models(), written.paths["b"]
    for name, path, cause in [
        ("a", tmp_path / "foreign", "another model"),
        ("a", tmp_path / "cut", "cut short"),
        ("a", tmp_path / "missing", "no folder"),
        ("a", "/" + "x" * 1024, "path must be 1 to 1024"),
        ("x" * 257, good, "name must be 1 to 256"),
        ("a\nb", good, "printable"),
        ("base", good, "the model itself"),
    ]:
        result = engine.load_lora_adapter(name, path)
        assert (result.success, cause in result.error_message) == (False, True), result
    assert client.list_models() == before
    with pytest.raises(urllib.error.HTTPError) as failure:
        urllib.request.urlopen(f"{engine.url}/unload_lora_adapter", b'{"lora_name": "typo"}')
    with failure.value as response:
        answer = json.load(response)
    assert (response.code, answer["success"], len(answer["loaded_adapters"])) == (400, False, 4)
    assert answer["error_message"] == "no adapter 'typo' is loaded"


def test_the_command_and_the_admin_service_pin_an_adapter(engine, client, written):
    def loads_after(*adapters):
        for name in adapters:
            client.generate([5], adapter=name, max_tokens=1)
        return clients.stats(engine)["adapter_loads"]

    words = "adapters", "load", "kept", written.paths["c"], "--pinned", "--url", engine.url
    table = subprocess.check_output([*RADIXMESH, *words], cwd=ROOT, text=True)
    assert table.splitlines()[-1].split()[:2] == ["kept", "True"]
    assert loads_after("kept", "a", "b", "ü:d/e") == loads_after("kept")
    with clients.channel_to(engine) as channel:
        admin, path = admin_pb2_grpc.AdminStub(channel), str(written.paths["a"])
        with pytest.raises(grpc.RpcError, match="must stay free"):
            admin.LoadAdapter(admin_pb2.LoadAdapterRequest(name="more", path=path, pinned=True))
        left = admin.UnloadAdapter(admin_pb2.UnloadAdapterRequest(name="kept"))
        assert left == admin.ListAdapters(admin_pb2.ListAdaptersRequest())
    assert loads_after("c", "a", "b") < loads_after("c")


def test_metrics_name_the_adapters_that_run(engine, client):
    with client.stream([5], adapter="ü:d/e", max_tokens=2000, ignore_eos=True) as stream:
        next(stream)
        with open_url(engine, "/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
    (sample,) = next(
        each for each in families if each.name == "radixmesh_lora_requests_info"
    ).samples
    wanted = {"max_lora": "2", "running_lora_adapters": "ü:d/e", "waiting_lora_adapters": ""}
    assert sample.labels.items() >= wanted.items()


def test_the_next_server_has_what_was_loaded_and_what_its_own_flag_names(engine, flags, written):
    """It ends the module's server."""
    assert engine.load_lora_adapter("lasting", written.paths["b"])
    engine.shutdown()
    # Later releases look under the key that wanted.proto gives.
    key = "adapters:" + hashlib.sha256(f"{flags['port']}:base".encode()).hexdigest()
    stored = with_store(SqliteStore(state_folder() / "store.sqlite"), lambda store: store.get(key))
    assert StoredAdapters.FromString(stored.value).loaded[-1].name == "lasting"
    with Engine(**flags, lora_paths=[f"new={written.paths['a']}"]) as successor:
        assert {"lasting", "new"} <= (loaded := set(names(successor)))
        assert "b" not in loaded
        with Client(successor.grpc_address) as client:
            result = client.generate([9], adapter="lasting", logprobs=True, **GREEDY)
    check(result, written.models["b"], [9])
