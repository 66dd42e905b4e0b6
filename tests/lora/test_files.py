"""What the worker says of files that it cannot use. It then still takes good ones."""

import json
import os
import shutil
from itertools import count

import pytest
import torch
from safetensors.torch import load_file, save_file

from radixmesh.errors import StartupError
from radixmesh.links import LinkError
from radixmesh.mesh.v1.worker_pb2 import Plan
from radixmesh.services.worker.adapters.library import Adapters
from tests.families import CASES
from tests.families.tiny import AWKWARD, edit_config
from tests.families.trial import load
from tests.support.checkpoints import tiny_model
from tests.support.lora import prepare, write_adapter

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
IDS = count(1)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    write_adapter(model := CASES["llama"](path), path / "good")
    flags = {"max_lora_rank": 12, "max_device_loras": 1, "attention_backend": "torch"}
    return load(path, enable_lora=True, **flags), model, path / "good"


@pytest.fixture
def answer(served, tmp_path):
    """The worker's, for `tmp_path`, which begins as a good adapter."""
    engine, _, good = served
    shutil.copytree(good, tmp_path, dirs_exist_ok=True)
    yield lambda content_id="": prepare(engine, next(IDS), tmp_path, content_id)
    engine.reset()
    assert not prepare(engine, next(IDS), good).error
    engine.reset()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "the option bias"),
        ({"modules_to_save": ["norm"]}, "modules_to_save (model.norm)"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        ({"init_lora_weights": "olora"}, "init_lora_weights 'olora'"),
        ({"rank_pattern": {"up_proj": 13}}, "up_proj has rank 13, and --max-lora-rank is 12"),
    ],
)
def test_an_option_is_refused_by_name(served, answer, tmp_path, config, cause):
    write_adapter(served[1], tmp_path, **config)
    assert cause in answer().error


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"intermediate_size": 96}, "it is for another model: its model.layers.0.mlp."),
        ({"num_hidden_layers": 5}, "this one has no model.layers."),
        ({"vocab_size": 305}, "or it adds tokens"),
        ({"head_dim": 20, "attention_bias": False}, "of its own"),
    ],
)
def test_an_adapter_for_another_model_is_refused(answer, tmp_path, model, cause):
    other = tiny_model(**(AWKWARD | model))
    other.model.embed_tokens.weight[7, 3] += 0.1
    tables = ["embed_tokens"] * bool(model.keys() & {"vocab_size", "head_dim"})
    write_adapter(other, tmp_path, target_modules=["up_proj", *tables])
    assert cause in answer().error


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"an_option_of_next_year": 1}, "an_option_of_next_year"),
        ({"r": 4}, "gives it rank 4"),
        ({"r": "8"}, "r needs a positive whole number"),
        ({"lora_alpha": float("nan")}, "lora_alpha needs a finite number"),
        ({"use_rslora": "no"}, "use_rslora"),
        ({"rank_pattern": [8]}, "rank_pattern must be"),
        ({"alpha_pattern": {"(": 8}}, "the pattern '(' is unusable"),
        ({"alpha_pattern": {r"(.?){40}(.*)*(.*)*\1\2\3!|x": 8}}, "is unusable"),
    ],
)
def test_a_bad_config_is_explained(answer, tmp_path, changes, cause):
    edit_config(tmp_path, CONFIG, **changes)
    assert cause in answer().error


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: tensors[f"{Q}.lora_B.weight"][3].fill_(torch.nan), "q_proj has NaN"),
        (lambda tensors: tensors[f"{Q}.lora_A.weight"][3].fill_(torch.inf), "q_proj has NaN"),
        (lambda tensors: tensors.pop(f"{Q}.lora_A.weight"), "q_proj has no lora_A"),
        (lambda tensors: tensors.update(stray=torch.ones(2)), "tensor (stray)"),
        (lambda tensors: tensors.update({f"{Q}.lora_A.weight": torch.ones(8, 72).int()}), "int32"),
        (dict.clear, "has no lora_A or lora_B"),
    ],
)
def test_bad_tensors_are_explained(answer, tmp_path, edit, cause):
    edit(tensors := {name: x.clone() for name, x in load_file(tmp_path / WEIGHTS).items()})
    save_file(tensors, tmp_path / WEIGHTS)
    assert cause in answer().error


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        (WEIGHTS, 30000, "cut short"),
        (WEIGHTS, 3, "cut short"),
        (WEIGHTS, 1 << 30, "the limit is"),
        (CONFIG, 50, "not valid JSON"),
    ],
)
def test_a_file_of_the_wrong_length_is_explained(answer, tmp_path, name, size, cause):
    os.truncate(tmp_path / name, size)
    assert cause in answer().error
    (tmp_path / name).unlink()
    assert f"there is no file {tmp_path / name}" == answer().error


def test_old_files_load_but_no_pickled_code_runs(answer, tmp_path):
    config = json.dumps(json.loads((tmp_path / CONFIG).read_text()), indent=1)
    (tmp_path / CONFIG).write_text(config, "utf-8-sig", newline="\r\n")
    torch.save(load_file(tmp_path / WEIGHTS), tmp_path / "adapter_model.bin")
    (tmp_path / WEIGHTS).unlink()
    assert not answer().error
    torch.save({"x": print}, tmp_path / "adapter_model.bin")
    assert "more than named tensors" in answer().error


def test_an_adapter_is_known_by_its_content(served, answer, tmp_path):
    engine, model, good = served
    known = prepare(engine, first := next(IDS), good).content_id
    assert answer(known).content_id == known
    assert "--max-loaded-loras" in answer().error
    engine.forget([first])
    edit_config(tmp_path, CONFIG, lora_alpha=3)
    assert "have changed" in answer(known).error
    write_adapter(model, tmp_path, seed=1)
    assert answer().content_id not in ("", known)
    with pytest.raises(LinkError):
        engine.feature(Adapters).load(Plan(adapter_loads=[{"adapter_slot": 1, "id": first}]), None)


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("llama", {"enable_lora_experts": True}, "this model has no experts"),
        ("gpt2", {}, "--enable-lora"),
        ("llama", {"max_loaded_loras": 8}, "--max-loaded-loras must be more"),
    ],
)
def test_a_start_is_refused_by_name(tmp_path, name, flags, cause):
    CASES[name](tmp_path)
    with pytest.raises(StartupError, match=cause):
        load(tmp_path, enable_lora=True, **flags)
