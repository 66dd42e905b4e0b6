import pytest
from safetensors.torch import load_file, save_file

from radixmesh.errors import StartupError
from radixmesh.mesh.v1.common_pb2 import Sampling
from radixmesh.services.worker.loading import load_engine
from radixmesh.settings import Settings
from tests.families.tiny import edit_config
from tests.support.checkpoints import tiny_model
from tests.support.driving import logprob_error, run_jobs, shared_prefix_jobs

LENGTHS = [(40, 3), (40, 30), (20, 1), (0, 1), (0, 75)]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 64}


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **values}}


def save(folder, family="llama", **config):
    model = tiny_model(family, vocab_size=300, **config)
    model.save_pretrained(folder)
    return model


def load(folder, **settings):
    defaults = {"dtype": "float32", "max_total_tokens": 1024, "chunked_prefill_size": 24}
    return load_engine(Settings(model_path=str(folder), device="cpu", **(defaults | settings)))


def error_of(model, folder, **settings):
    jobs = run_jobs(load(folder, **settings), shared_prefix_jobs(300, LENGTHS, 4))
    return logprob_error(model, jobs)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True}),
        ("llama", rope("linear", factor=4.0)),
        ("llama", rope("dynamic", factor=2.0)),
        ("llama", rope("llama3", **LLAMA3, **ORIGINAL)),
        ("llama", rope("yarn", factor=32.0, **ORIGINAL)),
        ("llama", rope("yarn", factor=32.0, truncate=False, beta_fast=4.0, **ORIGINAL)),
        ("llama", rope("yarn", factor=32.0, mscale=1.0, mscale_all_dim=0.5, **ORIGINAL)),
        ("qwen2", {"num_key_value_heads": 1}),
        ("qwen3", {"head_dim": 32, "num_key_value_heads": 4}),
    ],
)
def test_logprobs_match_transformers(tmp_path, family, config):
    assert error_of(save(tmp_path, family, **config), tmp_path) < 1e-4


def test_a_wrong_rope_base_shows(tmp_path):
    model = save(tmp_path)
    edit_config(tmp_path, **rope("default"))
    assert error_of(model, tmp_path) > 0.1


def test_the_older_spelling_of_rope_is_read(tmp_path):
    model = save(tmp_path, **rope("linear", factor=4.0))
    scaling = {"type": "linear", "factor": 4.0}
    edit_config(tmp_path, rope_parameters=None, rope_theta=500.0, rope_scaling=scaling)
    assert error_of(model, tmp_path) < 1e-4


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.3), ("float16", 0.04)])
def test_half_precision_is_close(tmp_path, dtype, tolerance):
    assert 1e-4 < error_of(save(tmp_path), tmp_path, dtype=dtype) < tolerance


@pytest.mark.parametrize(("page_size", "chunk"), [(1, 7), (4, 1), (64, 512)])
def test_any_page_and_chunk_size_works(tmp_path, page_size, chunk):
    model = save(tmp_path)
    assert error_of(model, tmp_path, page_size=page_size, chunked_prefill_size=chunk) < 1e-4


def test_shards_are_read(tmp_path):
    model = tiny_model(vocab_size=300)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert error_of(model, tmp_path) < 1e-4


def test_end_tokens_come_from_both_files(tmp_path):
    save(tmp_path)
    edit_config(tmp_path, "generation_config.json", eos_token_id=[7, 9], temperature=0.5)
    info = load(tmp_path).info
    assert (info.end_token_ids, info.default_sampling.temperature) == ([2, 7, 9], 0.5)


def test_sampling_defaults_come_from_the_model(tmp_path):
    save(tmp_path)
    assert load(tmp_path).info.default_sampling == Sampling(
        temperature=1, top_p=1, repetition_penalty=1
    )
    given = {"temperature": 0, "top_p": 0.8, "top_k": 20, "min_p": 0.05}
    given |= {"repetition_penalty": 1.05, "presence_penalty": 1.5, "frequency_penalty": -1}
    edit_config(tmp_path, "generation_config.json", **given)
    assert load(tmp_path).info.default_sampling == Sampling(**given)


@pytest.mark.parametrize("changes", [{"top_p": "0.9"}, {"min_p": 2}, {"temperature": float("nan")}])
def test_a_default_that_no_request_could_use_is_refused(tmp_path, changes):
    save(tmp_path)
    edit_config(tmp_path, "generation_config.json", **changes)
    with pytest.raises(StartupError, match=f"generation_config.json: {next(iter(changes))}"):
        load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_are_read_as_windows_saves_them(tmp_path, encoding):
    model = tiny_model(vocab_size=300)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    paths = list(tmp_path.glob("*.json"))
    for path in paths:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert len(paths) == 3
    assert error_of(model, tmp_path) < 1e-4


def test_dummy_weights_need_only_a_config_and_follow_the_seed(tmp_path):
    save(tmp_path)
    (tmp_path / "model.safetensors").unlink()

    def logprobs(seed):
        engine = load(tmp_path, load_format="dummy", random_seed=seed)
        return run_jobs(engine, shared_prefix_jobs(300, [(0, 9)], 3))[0].logprobs

    assert logprobs(1) == logprobs(1) != logprobs(2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["OtherModel"]}, "OtherModel is not supported"),
        (rope("spiral"), "'spiral' is not supported"),
        (rope("llama3"), "needs 'low_freq_factor'"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2."),
        ({"num_hidden_layers": 1}, "such as model.layers.1."),
        ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
        ({"intermediate_size": 32}, r"has shape \(96, 64\)"),
        ({"hidden_size": "64"}, "hidden_size must be a positive integer"),
        ({"hidden_act": "mish"}, "'mish' is not supported"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
def test_a_checkpoint_that_would_run_wrongly_is_refused(tmp_path, changes, cause):
    save(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"context_length": 2049}, "more than the model's 2048"),
        ({"max_total_tokens": 10**12}, "there is memory for"),
        ({"max_total_tokens": 15}, "less than one page"),
    ],
)
def test_impossible_sizes_are_refused(tmp_path, settings, cause):
    save(tmp_path)
    with pytest.raises(StartupError, match=cause):
        load(tmp_path, **settings)


def test_a_cut_off_file_is_named(tmp_path):
    save(tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"cannot read .*model\.safetensors"):
        load(tmp_path)


def test_a_request_that_overflows_harms_no_later_one(tmp_path):
    model = save(tmp_path, tie_word_embeddings=False)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.embed_tokens.weight"][299] = float("nan")
    save_file(tensors, tmp_path / "model.safetensors")
    engine = load(tmp_path, max_total_tokens=64)
    [poisoned] = shared_prefix_jobs(299, [(0, 60)], 2)
    poisoned.prompt[0] = 299
    run_jobs(engine, [poisoned])
    assert logprob_error(model, run_jobs(engine, shared_prefix_jobs(299, [(0, 3)], 3))) < 1e-4
