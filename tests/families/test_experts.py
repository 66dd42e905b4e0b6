"""The other ways in which mixtures of experts are saved, and what is refused of them."""

import json
import os

import pytest
import torch
import transformers
from safetensors.torch import save_file

from radixmesh.errors import StartupError
from tests.families import CASES, grok
from tests.families.experts import LLAMA4
from tests.families.tiny import AWKWARD, edit_config
from tests.families.trial import load, short_trial
from tests.support.checkpoints import tiny_model
from tests.support.driving import logprob_error


def check(folder, reference, tolerance=5e-4, **settings):
    assert logprob_error(reference, short_trial(load(folder, **settings))) < tolerance


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_all_experts_in_one_tensor(tmp_path, name):
    reference = CASES[name](tmp_path)
    save_file(reference.state_dict(), tmp_path / "model.safetensors")
    check(tmp_path, reference)


def test_experts_are_packed_in_float16(tmp_path):
    reference = CASES["gpt_oss"](tmp_path)
    for parameter in reference.parameters():
        parameter.copy_(parameter.half())
    check(tmp_path, reference, 0.02, dtype="float16")


def test_a_dump_has_the_routes_and_the_experts_sum(tmp_path):
    reference = CASES["mixtral"](tmp_path)
    short_trial(load(tmp_path, debug_tensor_dump_output_folder=str(tmp_path)))
    values, mlp = torch.load(next(tmp_path.rglob("Pass00000.pt"))), reference.model.layers[1].mlp
    x = values["model.layers.1.post_attention_layernorm"]
    _, weights, ids = mlp.gate(x)
    for name, expected in {
        "topk.ids": ids,
        "topk.weights": weights,
        "experts": mlp(x[None])[0],
    }.items():
        found = values[f"model.layers.1.mlp.{name}"]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0, check_dtype=False)


def test_llama4_beside_its_vision_tower_with_a_tensor_for_each_expert(tmp_path):
    reference = tiny_model("llama4_text", **AWKWARD | LLAMA4 | {"use_qk_norm": False})
    tensors = {"vision_model.class_embedding": torch.ones(3)}
    for name, tensor in reference.state_dict().items():
        if ".experts." not in name:
            tensors[f"language_model.{name}"] = tensor
            continue
        prefix, _, last = name.rpartition(".")
        names = ["down_proj"] if last == "down_proj" else ["gate_proj", "up_proj"]
        for index, weight in enumerate(tensor):
            for each, part in zip(names, weight.T.contiguous().chunk(len(names)), strict=True):
                tensors[f"language_model.{prefix}.{index}.{each}.weight"] = part.clone()
    save_file(tensors, tmp_path / "model.safetensors")
    transformers.Llama4Config(text_config=reference.config.to_dict()).save_pretrained(tmp_path)
    published = {"no_rope_layers": [], "attn_temperature_tuning": 4, "layer_types": None}
    text = reference.config.to_dict() | published | {"moe_layers": None}
    edit_config(tmp_path, architectures=["Llama4ForConditionalGeneration"], text_config=text)
    check(tmp_path, reference)


def test_grok_in_a_pickle_for_each_rank(tmp_path):
    reference, tensors, config = grok.make()
    (tmp_path / "config.json").write_text(json.dumps(config))
    for rank in range(4):
        torch.save(tensors | grok.piece(tensors, rank, 4), tmp_path / f"part-00000-{rank:03d}.bin")
    check(tmp_path, reference)
    (tmp_path / "part-00000-002.bin").unlink()
    with pytest.raises(StartupError, match=r"w1.weight has shape \(30, 72\) in 3 files"):
        load(tmp_path)


def test_grok_under_its_other_names(tmp_path):
    reference, tensors, config = grok.make(attn_logit_softcapping=3.0)
    for old, new in {
        "self_attn": "attn",
        "block_sparse_moe": "moe_block",
        "norm.weight": "norm.scale",
        ".w1.": ".linear.",
        ".w2.": ".linear_1.",
        ".w3.": ".linear_v.",
    }.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    tensors = {name: each / (1 + ("q_proj" in name)) for name, each in tensors.items()}
    config["attn_output_multiplier"] = 2 / config["head_dim"] ** 0.5
    config["num_experts"] = config.pop("num_local_experts")
    config["max_attn_value"] = config.pop("attn_logit_softcapping")
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.save(tensors, tmp_path / "pytorch_model-00001.bin")
    check(tmp_path, reference)
    with pytest.raises(StartupError, match="--load-format safetensors"):
        load(tmp_path, load_format="safetensors")


def test_a_pickle_with_code_is_not_run(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "config.json").write_text(json.dumps(grok.make()[2]))
    torch.save({"lm_head.weight": Call()}, tmp_path / "part-000.bin")
    with pytest.raises(StartupError, match="more than named tensors"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("mixtral", {"num_experts_per_tok": 13}, "13 of 12 experts"),
        ("qwen3_moe", {"mlp_only_layers": "1"}, "mlp_only_layers"),
        ("grok1", {"rope_type": "yarn_log"}, "rope_type 'yarn_log'"),
    ],
)
def test_refusals(tmp_path, name, changes, cause):
    CASES[name](tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=cause):
        load(tmp_path)
