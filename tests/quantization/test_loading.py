"""Flags, configs as the libraries keep them, and checkpoints that we cannot honour."""

import json
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from radixmesh.errors import StartupError
from radixmesh.kernels.packed import Kind, Packed
from radixmesh.services.worker.group import Group, Team
from radixmesh.services.worker.loading import load_engine
from radixmesh.services.worker.parts.matrix import Matrix
from radixmesh.services.worker.parts.scope import Scope
from radixmesh.services.worker.quantization.recipes import RECIPES
from radixmesh.settings import Settings
from tests.families import CASES as FAMILIES
from tests.families.tiny import edit_config
from tests.families.trial import SIZES, load
from tests.quantization.cases import CASES
from tests.quantization.kept import FOLDER, KEPT_TOLERANCE, kept_error
from tests.ranks.crew import brief_trial
from tests.ranks.test_reading import Reads
from tests.support.checkpoints import tiny_encoder
from tests.support.driving import logprob_error
from tests.support.pace import slow

_DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
def kinds(monkeypatch):
    """Of each product that gets loaded, by its first part's last name. None if it is not packed."""
    found, stack = {}, Scope.stack

    def spy(scope, experts, *arguments, **options):
        made = stack(scope, experts, *arguments, **options)
        kind = made.weight.kind if isinstance(made.weight, Packed) else None
        found[experts[0][0].name.rpartition(".")[2]] = kind
        return made

    monkeypatch.setattr(Scope, "stack", spy)
    return found


def copy(name, tmp_path, **changes):
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=config | changes)
    return folder


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: tensor.contiguous() for name, tensor in change(tensors).items()}
    save_file(tensors, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("mixtral", {"quantization": "fp8"}),
        ("llama", {"torchao_config": "int4wo-32"}),
        ("falcon_h1", {"torchao_config": "int8dq"}),
    ],
)
@torch.inference_mode()
def test_a_flag_quantizes_all_but_embeddings_routers_and_the_head(tmp_path, family, flags):
    reference, [name] = FAMILIES[family](tmp_path), flags.values()
    for key, weight in reference.named_parameters():
        for each in (
            weight.view(-1, *weight.shape[-2:]) if "proj" in key and weight.ndim > 1 else ()
        ):
            each.copy_(RECIPES[name].apply(Matrix.of(key, each)).values(each.device))
    assert logprob_error(reference, brief_trial(load(tmp_path, **flags))) < 5e-4


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gptq-ordered", [Kind.INT4] * 4),
        ("gptq-mixed", [Kind.INT8, None, Kind.INT4, Kind.INT8]),
        ("auto-round", [None, *[Kind.INT4] * 3]),
        ("modelopt", [Kind.FP8] * 4),
    ],
)
def test_weights_stay_packed_unless_joined_to_others(kinds, name, expected):
    load(FOLDER / name)
    assert [kinds[f"{each}_proj"] for each in ("q", "o", "gate", "down")] == expected


@pytest.mark.parametrize("flags", [{}, {"quantization": "awq"}])
def test_naming_a_checkpoints_format_saves_no_memory(monkeypatch, flags):
    stored = load_file(FOLDER / "awq/model.safetensors").values()
    memory = psutil.virtual_memory()._replace(available=sum(each.numel() for each in stored))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(StartupError, match="the weights need at least"):
        load(FOLDER / "awq", dtype="bfloat16", device="cpu", **flags)


def test_dummy_weights_take_the_nearest_recipe(kinds):
    load(FOLDER / "awq", load_format="dummy", quantization="awq_marlin")
    assert kinds["down_proj"] is Kind.INT4


@pytest.mark.parametrize("name", ["gptq-ordered", "gptq-v2"])
def test_bfloat16_on_a_cpu(name):
    assert kept_error(name, load(FOLDER / name, device="cpu", dtype="bfloat16")) < 0.1


@pytest.mark.parametrize(
    ("name", "file", "older"),
    [
        ("gptq-ordered", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("modelopt", "hf_quant_config.json", None),
    ],
)
def test_a_config_in_a_file_of_its_own(tmp_path, name, file, older):
    edit_config(folder := copy(name, tmp_path), quantization_config=None)
    if older:
        (folder / file).write_text(json.dumps(older), "utf-8-sig")
    assert kept_error(name, load(folder)) < KEPT_TOLERANCE


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("auto-round", "auto_round:gptq"),
        ("auto-round", "auto_round:gptq:exllamav2"),
        ("auto-round-own", "auto_round:exllamav2"),
        ("auto-round-awq", "auto_round:auto_awq"),
    ],
)
def test_the_names_that_auto_round_wrote_in_versions_0_3_and_0_4(tmp_path, name, backend):
    folder = copy(name, tmp_path)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    del config["packing_format"]
    config |= {"quant_method": "intel/auto-round", "backend": backend}
    edit_config(folder, quantization_config=config)
    assert kept_error(name, load(folder)) < KEPT_TOLERANCE


def test_the_biases_of_zeros_that_autogptq_adds(tmp_path):
    edit_tensors(folder := copy("gptq-v2", tmp_path), lambda _: {f"{_DOWN}.bias": torch.zeros(64)})
    assert kept_error("gptq-v2", load(folder)) < KEPT_TOLERANCE


@pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's list of mappings")
@pytest.mark.parametrize("name", [slow("awq"), "gptq-ordered", slow("modelopt")])
def test_a_rank_reads_only_its_own_codes(name):
    def read(group):
        with Reads((FOLDER / name / "model.safetensors").resolve()) as reads:
            load_engine(Settings(str(FOLDER / name), device="cpu", **SIZES), Team(group, group))
        return reads.count

    assert read(Group(1, 2)) < 0.6 * read(Group(0, 1))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is not supported"),
        ("awq", {"quant_method": None}, "quant_method '' is not supported"),
        ("awq", {"version": "gemv"}, "version 'gemv'"),
        ("awq", {"group_size": 64}, "q_proj: scales of shape"),
        ("awq", {"group_size": [0]}, r"a block of \[0\]"),
        ("gptq-v2", {"bits": 3}, "bits 3"),
        ("gptq-v2", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq-v2", {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        ("gptq-v2", {"adapter": {"rank": 8}}, "adapter"),
        ("auto-round", {"data_type": "nv_fp"}, "data_type 'nv_fp'"),
        ("auto-round", {"spinquant_config": {"r3": True}}, "spinquant_config"),
        ("modelopt", {"quant_algo": "NVFP4"}, "quant_algo 'NVFP4'"),
        *(
            ("modelopt", {"quant_method": "compressed-tensors"} | changes, cause)
            for changes, cause in [
                ({"format": "nvfp4-pack-quantized"}, "format 'nvfp4"),
                ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "format 'sparse"),
                ({"transform_config": {"config_groups": {"R4": {}}}}, "transform_config"),
                ({"config_groups": {"a": {"weights": {"num_bits": 2}}}}, "num_bits 2"),
                ({"config_groups": ["a"]}, "config_groups must be an object"),
            ]
        ),
    ],
)
def test_a_config_is_refused_by_name(tmp_path, name, changes, cause):
    with pytest.raises(StartupError, match=cause):
        load(copy(name, tmp_path, **changes))


@pytest.mark.parametrize(
    ("name", "ending", "change", "cause"),
    [
        ("gptq-ordered", "g_idx", lambda old: old + 1, "names a group that has no scale"),
        ("gptq-ordered", "qweight", lambda old: old[:8], "2 bits are not supported"),
        ("gptq-ordered", "qweight", lambda old: old[:, 1:], "codes or zero points of shape"),
        ("gptq-ordered", "qzeros", lambda old: old[:0], "codes or zero points of shape"),
        ("awq", "qzeros", lambda old: old.short(), "codes or zero points of shape"),
        ("awq", "scales", lambda old: old.int(), "scales in torch.int32"),
        ("modelopt", "weight", lambda old: old.to(torch.float8_e5m2), "float8_e5m2"),
        ("modelopt", "weight", lambda old: old.half(), "no place for 1 .*weight_scale"),
        ("modelopt-rows", "weight_scale", lambda old: old[1:], "scales of shape"),
    ],
)
def test_a_tensor_is_refused_by_name(tmp_path, name, ending, change, cause):
    key = f"{_DOWN}.{ending}"
    edit_tensors(folder := copy(name, tmp_path), lambda old: {key: change(old[key])})
    with pytest.raises(StartupError, match=cause) as caught:
        load(folder)
    assert _DOWN in str(caught.value)


def test_flags_must_agree_with_the_checkpoint(tmp_path):
    FAMILIES["llama"](plain := tmp_path / "plain")
    CASES["mxfp4"](mxfp4 := tmp_path / "mxfp4")
    tiny_encoder().save_pretrained(encoder := tmp_path / "encoder")
    load(mxfp4, quantization="mxfp4")
    for folder, flags, cause in [
        (plain, {"quantization": "awq"}, "--quantization awq: the checkpoint is not quantized"),
        (plain, {"quantization": "fp8", "torchao_config": "int8wo"}, "give only one"),
        (plain, {"quantization": "fp8", "model_impl": "transformers"}, "cannot be quantized"),
        (mxfp4, {"quantization": "fp8"}, "fp8: the checkpoint is quantized as mxfp4"),
        (mxfp4, {"torchao_config": "int8wo"}, "int8wo: the checkpoint is quantized as mxfp4"),
        (mxfp4, {"model_impl": "transformers"}, "quantization_config: transformers' modules"),
        (encoder, {"torchao_config": "int8wo"}, "--torchao-config: an encoder cannot be quantized"),
    ]:
        with pytest.raises(StartupError, match=cause):
            load(folder, **flags)
