"""Towers by themselves: the layouts of their tensors, every way to load them, and their kernels."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from radixmesh.kernels import reference
from radixmesh.mesh.v1.media_pb2 import MODALITY_AUDIO, MODALITY_IMAGE, Media
from radixmesh.services.tokenizer.encoder import Encoder
from radixmesh.services.worker.building import build, read_design
from radixmesh.services.worker.group import Team
from radixmesh.services.worker.media import Item
from radixmesh.services.worker.parts import tower
from radixmesh.services.worker.tensors import tensors_of
from radixmesh.services.worker.weights import StoredWeights
from tests.families.dense import drop_keys, edit_tensors, renamed
from tests.families.tiny import edit_config
from tests.families.trial import load
from tests.lora.mixing import LORA
from tests.media import samples
from tests.media.checkpoints import CASES, write_json
from tests.media.references import token_count
from tests.support.gpu import ON_GPU
from tests.support.lora import prepare, write_adapter
from tests.support.replica import _never_waiting
from tests.updates.support import hold, retrain
from tests.weights.helpers import assert_same, command, read, refusal, settings_for, web_server
from tests.weights.test_replicas import assert_copies
from tests.weights.test_shards import assert_round_trip

KINDS = "qwen2_5_vl", "llava_llama", "gemma3", "qwen2_audio"
"""Each kind of tower, and one that lies in another folder."""


def items_for(name, modality=None, device="cpu"):
    """Three of unlike sizes."""
    generator, items = torch.Generator().manual_seed(0), []
    side = {"smolvlm": 24, "idefics3": 24, "gemma3": 24, "llava_onevision": 22, "llava_qwen": 22}
    for count, high, wide in (2, 40, 56), (6, 8, 8), (4, 72, 24):
        if name == "qwen2_audio":
            modality, features = MODALITY_AUDIO, torch.randn(24, 100, generator=generator)
            arrays = {"features": features.to(device), "frames": torch.tensor([count + high + 1])}
        else:
            size = (high, wide) if re.search("_vl$|dots", name) else [side.get(name, 20)] * 2
            pixels = torch.randint(256, (count, *size, 3), generator=generator, dtype=torch.uint8)
            colours = torch.tensor([[90.0, 120, 150], [70, 50, 60]], device=device)
            arrays = {"pixels": pixels.to(device), "mean": colours[0], "std": colours[1]}
        items.append(Item(Media(modality=modality or MODALITY_IMAGE), arrays))
    return items


@torch.inference_mode()
def features(model, name):
    return model.tower.encode(items_for(name, device=model.embedding.weight.device)).cpu()


def assert_same_numbers(first, second):
    torch.testing.assert_close(tensors_of(first.model), tensors_of(second.model), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["qwen2_vl", "gemma3", "llava_next", "qwen2_audio"])
def test_the_hubs_names_and_transformers_own_give_the_same_model(tmp_path, name):
    model = CASES[name](tmp_path)
    saved, inner = read(tmp_path), ("vision_tower.", "vision_tower.vision_model.")
    if not any(inner[1] in key for key in load_file(tmp_path / "model.safetensors")):
        edit_tensors(tmp_path, lambda tensors: renamed(tensors, inner))
    assert_same_numbers(read(tmp_path), saved)
    edit_tensors(tmp_path, lambda _: {key: x.clone() for key, x in model.state_dict().items()})
    assert_same_numbers(read(tmp_path), saved)


def test_qwens_published_config_is_flat_and_calls_its_rope_mrope(tmp_path):
    CASES["qwen2_5_vl"](tmp_path)
    saved = read(tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    scaling = {"type": "mrope", "mrope_section": [2, 3, 5]}
    edit_config(tmp_path, **text | {"rope_theta": 500, "rope_scaling": scaling})
    drop_keys(tmp_path, "text_config", "rope_parameters")
    assert_same_numbers(flat := read(tmp_path), saved)
    assert flat.model.tower.sections == [2, 3, 5]


_FEW = {"num_hidden_layers": 2}
_QWEN = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 9}
_QWEN |= {"intermediate_size": 9, "bos_token_id": 1, "eos_token_id": 2}


@pytest.mark.parametrize(
    ("family", "text", "vision"),
    [
        ("Llava", {"model_type": "llama"}, {"model_type": "clip_vision_model"}),
        ("LlavaNext", {"model_type": "mistral"}, {"model_type": "clip_vision_model"}),
        ("LlavaOnevision", {"model_type": "qwen2"}, {"model_type": "siglip_vision_model"}),
        ("Idefics3", {"model_type": "llama"}, {"image_size": 64}),
        ("Gemma3", {}, {"image_size": 256}),
        ("Qwen2VL", _QWEN, {"depth": 2, "hidden_size": 256}),
        ("Qwen2_5_VL", _QWEN, {"depth": 2, "out_hidden_size": 256}),
        ("Qwen2Audio", {"model_type": "qwen2"}, {"encoder_layers": 2}),
    ],
)
def test_what_a_config_leaves_out_is_as_transformers_has_it(tmp_path, family, text, vision):
    """Tensors with no numbers, whose shapes are checked as they are read."""
    name, device = f"{family}ForConditionalGeneration", torch.device("meta")
    key = "audio_config" if family == "Qwen2Audio" else "vision_config"
    stated = {"architectures": [name], "text_config": text | _FEW, key: vision | _FEW}
    write_json(tmp_path / "config.json", stated)
    config = getattr(transformers, f"{family}Config").from_pretrained(tmp_path)
    with device:
        tensors = getattr(transformers, name)(config).state_dict()
    if getattr(config, "tie_word_embeddings", False):
        del tensors["lm_head.weight"]
    weights = StoredWeights({key: [x] for key, x in tensors.items()}, "", device, torch.float32)
    built = build(read_design(settings_for(tmp_path)), weights, Team())
    ours, theirs = built.design.config, config.text_config
    assert (ours.norm_eps, ours.num_heads) == (theirs.rms_norm_eps, theirs.num_attention_heads)
    assert (ours.max_positions, ours.tied) == (
        theirs.max_position_embeddings,
        config.tie_word_embeddings if hasattr(config, "tie_word_embeddings") else False,
    )
    own = built.model.tower
    block = getattr(own, "tiles", getattr(own, "frames", own)).blocks[0]
    assert block.heads == getattr(config, key).num_attention_heads


@pytest.mark.parametrize("name", KINDS)
def test_items_give_the_same_together_alone_and_in_several_passes(tmp_path, name, monkeypatch):
    CASES[name](tmp_path)
    model, items = read(tmp_path, device="cpu").model, items_for(name)
    together = features(model, name)
    monkeypatch.setattr(tower, "most_rows", lambda x: 80)
    alone = torch.cat([model.tower.encode([item]) for item in items])
    for other in alone, features(model, name):
        torch.testing.assert_close(other, together, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen2_vl", "dots_ocr", "gemma3", "smolvlm", "qwen2_audio"])
def test_a_tower_knows_how_many_rows_a_token_costs(tmp_path, name, monkeypatch):
    CASES[name](tmp_path)
    model, rows, run = read(tmp_path, device="cpu").model, [], tower.run
    monkeypatch.setattr(tower, "run", lambda *given: rows.append(len(given[1])) or run(*given))
    tokens = len(features(model, name))
    assert model.tower.rows_per_token == sum(rows) // tokens


@pytest.mark.parametrize("name", KINDS)
def test_shards_copies_and_dummies(tmp_path, name):
    (folder := tmp_path / "model").mkdir()
    CASES[name](folder)
    assert_round_trip(folder, tmp_path / "shards", tp_size=2)
    whole = features(read(folder).model, name)
    assert features(read(folder, 1, tp_size=2).model, name).equal(whole)
    assert_copies(folder)
    for path in folder.rglob("*.safetensors"):
        path.unlink()
    assert features(read(folder, load_format="dummy").model, name).isfinite().all()


def test_from_a_url_and_encrypted(tmp_path):
    (folder := tmp_path / "model").mkdir()
    CASES["llava_qwen"](folder)
    (key := tmp_path / "key").write_text("a passphrase of some length")
    command("encrypt", folder, tmp_path / "locked", "--key-file", key)
    assert_same(read(tmp_path / "locked", decryption_key_file=str(key)), read(folder))
    with web_server(folder) as server:
        assert_same(read(server.url), read(folder))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "llava_next"])
def test_an_update_changes_the_tower_too(tmp_path, name):
    (old := tmp_path / "old").mkdir()
    trainers = {key: tensor.clone() for key, tensor in CASES[name](old).state_dict().items()}
    save_file(trainers, tmp_path / "patch.safetensors")
    edit_tensors(old, lambda tensors: renamed(tensors, ("_tower.", "_tower.vision_model.")))
    engine, new = load(old), retrain(old, tmp_path / "new")
    before = features(model := engine.keeper._parts[0], name)
    assert not hold(engine, new)
    torch.testing.assert_close(features(model, name), features(read(new).model, name))
    assert not torch.allclose(features(model, name), before, atol=0.1)
    assert not hold(engine, patches=[tmp_path / "patch.safetensors"])
    torch.testing.assert_close(features(model, name), before)


@pytest.mark.parametrize(
    "pattern", [r"layers.*proj\.weight", r"(layers|blocks).*(proj|qkv)\.weight"]
)
def test_a_quantized_checkpoint_whose_tower_is_so_or_not(tmp_path, pattern):
    CASES["qwen2_5_vl"](tmp_path)
    tensors, path = load_file(tmp_path / "model.safetensors"), tmp_path / "model.safetensors"
    coded, rounded = {}, {}
    for name in [name for name in tensors if re.search(pattern, name)]:
        scales = coded[f"{name}_scale"] = tensors[name].abs().amax(1, keepdim=True) / 448
        coded[name] = (tensors[name] / scales).to(torch.float8_e4m3fn)
        rounded[name] = coded[name].float() * scales
    path.unlink()
    save_file(tensors | rounded, path)
    expected = features(read(tmp_path).model, "qwen2_5_vl")
    assert features(read(tmp_path, quantization="fp8").model, "qwen2_5_vl").equal(expected)
    path.unlink()
    save_file(tensors | coded, path)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8"})
    assert features(read(tmp_path).model, "qwen2_5_vl").equal(expected)


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("llava", {"vision_feature_layer": 4}, "no layer [4]"),
        ("llava", {"vision_config": {"model_type": "pixtral"}}, "'pixtral' is not supported"),
        ("llava", {"text_config": {"model_type": "gpt2"}}, "not 'gpt2'"),
        ("llava", {"vision_config": 3}, "vision_config must be an object"),
        ("llava_next_video", {"spatial_pool_mode": "conv"}, "'conv' is not supported"),
        ("llava_llama", {"mm_projector_type": "linear"}, "'linear' is not supported"),
        ("llava_llama", {"mm_vision_tower": "/no/such"}, "mm_vision_tower: there is no folder"),
        ("smolvlm", {"scale_factor": 4}, "scale_factor"),
        ("gemma3", {"mm_tokens_per_image": 16}, "mm_tokens_per_image"),
        ("qwen2_vl", {"rope_scaling": {"mrope_section": [2, 3, 4]}}, "mrope_section"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(tmp_path, name, keys, cause):
    CASES[name](tmp_path)
    edit_config(tmp_path, **keys)
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_vl", "llava", "qwen2_audio"])
def test_an_adapter_may_change_only_the_text_model(tmp_path, name):
    model = CASES[name](tmp_path)
    write_adapter(model, tmp_path / "all")
    adapted = write_adapter(model, tmp_path / "text")
    for key, tensor in adapted.named_parameters():
        tensor *= "lora_B" not in key or bool(re.search("(language|text)_model", key))
    adapted.save_pretrained(tmp_path / "text", save_embedding_layers=False)
    engine = load(tmp_path, **LORA)
    assert "cannot change a tower" in prepare(engine, 1, tmp_path / "all").error
    assert not prepare(engine, 2, tmp_path / "text").error


def rows_of(folder, files, **keys):
    """Under a config with these keys. They are as many as the tokenizer has made room for."""
    edit_config(folder, **keys)
    _, (media,), (arrays,) = samples.encode(Encoder(settings_for(folder)), files, text="<image>")
    item = Item(media, {key: torch.tensor(x) for key, x in arrays.items()})
    rows = read(folder, device="cpu").model.tower.encode([item])
    assert len(rows) == token_count(media)
    return rows


def test_the_original_llavas_other_ways_to_merge_tiles(tmp_path):
    """Against the way that transformers has, on a picture that fills two tiles side by side."""
    CASES["llava_mistral"](tmp_path)
    files = samples.named(("image", samples.picture(samples.noise(40, 20))))
    whole, lines = rows_of(tmp_path, files).split([25, 55])
    grid = lines.view(5, 11, -1)[:, :10]
    for merge, tiles in {"spatial": [grid], "flat": grid.chunk(2, 1)}.items():
        expected = torch.cat([whole, *(tile.flatten(0, 1) for tile in tiles)])
        torch.testing.assert_close(rows_of(tmp_path, files, mm_patch_merge_type=merge), expected)


@pytest.mark.parametrize(("position", "line"), [("grid", 3), ("frame", 9), ("no_token", 0)])
def test_the_original_llava_ends_a_videos_lines_as_its_config_says(tmp_path, position, line):
    CASES["llava_qwen"](tmp_path)
    files = samples.named(("video", samples.video([samples.noise(30, 30, at) for at in (0, 1)])))
    *expected, newline = rows_of(tmp_path, files)
    for at in range(len(expected), 0, -line) if line else ():
        expected.insert(at, newline)
    torch.testing.assert_close([*rows_of(tmp_path, files, mm_newline_position=position)], expected)


def test_a_tensor_too_many_or_too_few(tmp_path):
    CASES["llava"](tmp_path)
    needed = min(key for key in load_file(tmp_path / "model.safetensors") if "fc1" in key)
    edit_tensors(tmp_path, lambda tensors: tensors | {f"{needed}2": tensors[needed].clone()})
    assert f"{needed}2" in refusal(tmp_path)
    edit_tensors(tmp_path, lambda tensors: {key: x for key, x in tensors.items() if key != needed})
    assert "encoder.layers.0.mlp.fc1.bias" in refusal(tmp_path)


def test_the_kernel_turns_as_torch_does():
    from radixmesh.kernels import turning

    with torch.device("cuda" if ON_GPU else "cpu"):
        qkv, rope = torch.randn(5, 9, 20), torch.randn(5, 20)
    expected = torch.cat([reference.rotate(qkv[:, :6], rope), qkv[:, 6:]], 1)
    turning.rotate(qkv[:, :6], rope)
    torch.testing.assert_close(qkv, expected)


@pytest.mark.parametrize(
    ("dtype", "backend"), [("bfloat16", "auto"), ("float16", "auto"), ("bfloat16", "torch")]
)
@pytest.mark.parametrize("name", CASES if ON_GPU else ["qwen2_5_vl"])
@torch.inference_mode()
def test_16_bits_are_near_to_32_and_never_wait_for_the_device(tmp_path, name, dtype, backend):
    CASES[name](tmp_path)
    exact = read(tmp_path, device="cpu").model.tower
    dtype = "bfloat16" if name == "gemma3" else dtype
    built = read(tmp_path, dtype=dtype, attention_backend=backend)
    for modality in exact.modalities:
        items = items_for(name, modality, built.scope.weights.device)
        with _never_waiting(SimpleNamespace(backend=SimpleNamespace(asynchronous=ON_GPU))):
            ours = built.model.tower.encode(items)
        expected = exact.encode(items_for(name, modality))
        assert (ours.cpu() - expected).norm() < 0.04 * expected.norm()
