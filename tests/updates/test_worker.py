"""One engine, against another that was started with the new weights. A GPU runs these in graphs."""

import gc

import pytest
import torch
from safetensors.torch import load_file, save_file

from radixmesh.services.worker.tensors import tensors_of
from radixmesh.services.worker.updates import keeper
from tests.families import CASES
from tests.families.tiny import edit_config
from tests.families.trial import load, short_trial
from tests.quantization.kept import FOLDER
from tests.support.checkpoints import tiny_encoder
from tests.support.driving import logprob_error, shared_prefix_jobs
from tests.support.gpu import needs_gpu
from tests.support.scheduled import Scheduled
from tests.updates.support import hold, retrain

BOTH = ["kv_cache", "weights"]
QUERIES = "model.layers.1.self_attn.q_proj.weight"


def logprobs(engine):
    Scheduled(engine).run(jobs := shared_prefix_jobs(32, [(0, 2), (0, 29)], 3))
    return [each.logprob for job in jobs for each in job.logprobs]


def same(values):
    return pytest.approx(values, abs=1e-4)


@pytest.fixture
def llama(tmp_path):
    return tmp_path / "old", CASES["llama"](tmp_path / "old")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma2", {"enable_lora": True}),
        ("deepseek_v3", {}),
        ("qwen3_next", {}),
        ("gpt2", {}),
        ("mixtral", {"quantization": "fp8"}),
        ("llama", {"torchao_config": "int4wo-32", "dtype": "bfloat16"}),
        ("gptq-ordered", {}),
    ],
)
def test_an_update_and_a_release_give_what_a_start_would(name, settings, tmp_path):
    old = tmp_path / "old" if name in CASES else FOLDER / name
    if name in CASES:
        CASES[name](old)
    settings = settings | {"context_length": 64}
    engine, new = load(old, **settings), retrain(old, tmp_path / "new")
    before, expected = logprobs(engine), logprobs(load(new, **settings))
    assert not hold(engine, new)
    assert logprobs(engine) == same(expected) != before
    assert not hold(engine, released=BOTH)
    assert not hold(engine, released=["kv_cache"])
    assert not hold(engine, old, released=["kv_cache"])
    assert not hold(engine)
    assert logprobs(engine) == same(before)


@pytest.mark.parametrize("labels", [0, 3])
def test_every_tensor_of_an_encoder_is_replaced(labels, tmp_path):
    tiny_encoder(labels=labels).save_pretrained(old := tmp_path / "old")
    plain = dict.fromkeys(
        ("page_size", "max_total_tokens", "chunked_prefill_size", "context_length")
    )
    engine, new = load(old, **plain), retrain(old, tmp_path / "new")
    assert not hold(engine, new)
    ours, theirs = (tensors_of(each.keeper._parts) for each in (engine, load(new, **plain)))
    stored = load_file(new / "model.safetensors")
    used = [each for name, each in stored.items() if labels or "pooler" not in name]
    unique = {id(each): each for each in ours.values()}.values()
    assert sum(map(torch.numel, unique)) == sum(map(torch.numel, used))
    assert all(ours[path].equal(theirs[path]) for path in theirs)


def test_some_tensors_are_replaced_by_their_names(llama, tmp_path):
    folder, model = llama
    engine = load(folder)
    names = [QUERIES, "model.layers.0.mlp.up_proj.weight", "model.norm.weight"]
    for number, chosen in enumerate([names[:2], names[1:], names[:1]]):
        changed = {name: model.get_parameter(name).mul_(-1.5) for name in chosen}
        save_file(changed, path := tmp_path / f"{number}.safetensors")
        assert not hold(engine, patches=[path])
        assert logprob_error(model, short_trial(engine)) < 5e-4
    assert len(engine.info.holding.weights.patches) == 2
    save_file({name: model.get_parameter(name) for name in names}, path := tmp_path / "all")
    assert not hold(engine, patches=[path])
    assert [each.path for each in engine.info.holding.weights.patches] == [str(path)]


def test_tensors_replace_random_weights(llama, tmp_path):
    folder, model = llama
    engine = load(folder, load_format="dummy")
    assert not hold(engine, patches=[folder / "model.safetensors"])
    assert logprob_error(model, short_trial(engine)) < 5e-4


def edit_tensors(folder, **changes):
    tensors = load_file(path := folder / "model.safetensors") | changes
    path.unlink()
    save_file({name: each for name, each in tensors.items() if each is not None}, path)


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def test_a_failed_update_changes_nothing(llama, tmp_path):
    folder, _ = llama
    engine = load(folder)
    before, first_id = logprobs(engine), engine.info.weights_id
    for complaint, spoil in {
        "truncated": truncate,
        "no tensor lm_head": lambda at: edit_tensors(at, **{"lm_head.weight": None}),
        "has shape (3,)": lambda at: edit_tensors(at, **{QUERIES: torch.ones(3)}),
        "has NaN": lambda at: edit_tensors(at, **{"model.norm.weight": torch.ones(72) / 0}),
        "no place": lambda at: edit_tensors(at, stray=torch.ones(3)),
        "vocab_size is 300": lambda at: edit_config(at, vocab_size=300),
        "eps is 0.5": lambda at: edit_config(at, rms_norm_eps=0.5),
    }.items():
        spoil(new := retrain(folder, tmp_path / "new"))
        assert complaint in hold(engine, new)
    assert "there is no folder" in hold(engine, tmp_path / "nowhere")
    for complaint, tensors in {
        "no place": {"model.layers.9.mlp.up_proj.weight": torch.ones(3)},
        "has shape (3,)": {QUERIES: torch.ones(3)},
        "torch.int8": {"model.norm.weight": torch.ones(72, dtype=torch.int8)},
    }.items():
        save_file(tensors, path := tmp_path / "patch.safetensors")
        assert complaint in hold(engine, patches=[path])
    assert (logprobs(engine), engine.info.weights_id) == (same(before), first_id)


@pytest.mark.parametrize(
    ("settings", "number"),
    [
        ({}, torch.nan),
        ({"dtype": "float16"}, -1e5),
        ({"quantization": "fp8"}, torch.nan),
        ({"torchao_config": "int4wo-32", "dtype": "bfloat16"}, torch.nan),
    ],
)
def test_one_number_that_is_not_finite_is_refused(llama, tmp_path, settings, number):
    folder, model = llama
    before = logprobs(engine := load(folder, **settings))
    model.get_parameter(QUERIES)[17, 5] = number
    save_file({QUERIES: model.get_parameter(QUERIES)}, path := tmp_path / "patch.safetensors")
    error = hold(engine, patches=[path])
    assert (error.startswith("layers.1."), "has NaN" in error) == (True, True), error
    assert logprobs(engine) == same(before)


@needs_gpu
@pytest.mark.parametrize("rooms", [(True, False), (False,)], ids=["in the pool", "on the host"])
def test_a_full_gpu_stages_elsewhere(llama, rooms, tmp_path, monkeypatch):
    engine, answers = load(llama[0]), iter(rooms)
    monkeypatch.setattr(keeper.Keeper, "_have_room", lambda *_: next(answers, True))
    assert not hold(engine, new := retrain(llama[0], tmp_path / "new"))
    assert logprobs(engine) == same(logprobs(load(new)))


@needs_gpu
def test_released_memory_goes_back_to_the_gpu(llama):
    gc.collect()
    others, engine = torch.cuda.memory_reserved(), load(llama[0], max_total_tokens=1 << 20)
    before, reserved = logprobs(engine), []
    for released in [], BOTH, [], BOTH, []:
        assert not hold(engine, released=released)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[0] - reserved[1] > 600e6
    assert reserved[1] < others + 30e6
    assert reserved[3:] == pytest.approx(reserved[1:3], abs=8e6)
    assert logprobs(engine) == same(before)
