"""Adapters that change routers and experts, against PEFT."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from radixmesh.services.worker.backends import fused_adapters
from tests.families import CASES
from tests.families.tiny import case, edit_config
from tests.families.trial import load
from tests.lora.mixing import EXPERTS, LORA, check, mixed_trial, write_for_experts
from tests.support.gpu import ON_GPU
from tests.support.lora import prepare, write_adapter
from tests.support.pace import THOROUGH

NAMES = ["gpt_oss", "llama4", "nemotron_h_latent"]
if THOROUGH:
    NAMES += ["mixtral", "deepseek_v3", "qwen3_next", "kimi_linear"]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    path = tmp_path_factory.mktemp("qwen")
    return path, write_for_experts(CASES["qwen3_moe"](path), path)


@pytest.mark.parametrize("name", NAMES)
def test_a_mixed_batch_matches_peft(tmp_path, name):
    models = write_for_experts(CASES[name](tmp_path), tmp_path)
    check(models, mixed_trial(tmp_path, load(tmp_path, **EXPERTS)))


@pytest.mark.parametrize("unsorted", [0, 100] if THOROUGH or ON_GPU else [0])
def test_experts_through_the_kernels(tmp_path, monkeypatch, unsorted):
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    sizes |= {"hidden_size": 40, "num_attention_heads": 2, "head_dim": 8}
    write = case("qwen3_moe", num_hidden_layers=1, **sizes)
    models = write_for_experts(write(tmp_path), tmp_path)
    monkeypatch.setattr(fused_adapters, "UNSORTED_PAIRS", unsorted)
    engine = load(tmp_path, attention_backend="triton", **EXPERTS)
    check(models, mixed_trial(tmp_path, engine, lengths=(2, 1, 1), steps=1))


def test_all_linear_in_either_layout(qwen, tmp_path):
    """Before transformers 5, each expert was three modules."""
    path, (model, *_) = qwen
    adapted, count = write_adapter(model, tmp_path / "1", r=2), model.config.num_experts
    tensors = load_file(tmp_path / "1" / "adapter_model.safetensors")
    assert any(".experts." in name for name in tensors)
    for name in [name for name in tensors if re.search(r"experts\..*lora_A", name)]:
        a, b = tensors.pop(name), tensors.pop(name.replace("_A", "_B"))
        modules = ["gate_proj", "up_proj"] if "base_layer" in name else ["down_proj"]
        for expert, own in enumerate(a.chunk(count)):
            for module, rows in zip(modules, b[:, expert::count].chunk(len(modules)), strict=True):
                prefix = f"{name.partition('.experts.')[0]}.experts.{expert}.{module}"
                tensors[f"{prefix}.lora_A.weight"] = own.clone()
                tensors[f"{prefix}.lora_B.weight"] = rows.clone(
                    memory_format=torch.contiguous_format
                )
    for id in "23":
        write_adapter(model, tmp_path / id, r=2)
    save_file(tensors, tmp_path / "2" / "adapter_model.safetensors")
    doubled = r"\d+\.(gate|up)_proj"
    patterns = {"rank_pattern": {doubled: 4}, "alpha_pattern": {doubled: 32}}
    edit_config(tmp_path / "2", "adapter_config.json", **patterns)
    check([model, *[adapted] * 4], mixed_trial(tmp_path, load(path, **EXPERTS)))


def test_what_has_no_room_is_refused_by_name(qwen, tmp_path):
    assert "needs --enable-lora-experts" in prepare(load(qwen[0], **LORA), 1, qwen[0] / "1").error
    model = CASES["deepseek_v2"](tmp_path)
    write_adapter(model, tmp_path / "latent", target_modules=["q_b_proj", "kv_b_proj"])
    assert (
        "cannot change kv_b_proj" in prepare(load(tmp_path, **LORA), 1, tmp_path / "latent").error
    )
