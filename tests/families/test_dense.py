"""The dense families as they are published, and with all that a request may read from them."""

import logging
import random

import pytest
import torch
import transformers
from safetensors.torch import save_file

from radixmesh.errors import StartupError
from tests.families import CASES
from tests.families.dense import GEMMA3, LONGROPE, PHI3, drop_keys, edit_tensors, renamed
from tests.families.tiny import AWKWARD, VOCABULARY, case, edit_config
from tests.families.trial import SIZES, load, short_trial
from tests.support.checkpoints import tiny_model
from tests.support.driving import logprob_error
from tests.support.gpu import needs_gpu
from tests.support.replica import Replica, floats, order
from tests.updates.support import hold
from tests.weights.helpers import read, refusal
from tests.weights.test_shards import assert_round_trip

PROMPT = random.Random(0).choices(range(VOCABULARY), k=40)


def start(folder, **flags):
    return Replica(folder, dtype="float32", **SIZES | flags)


def assert_close(ours, expected):
    torch.testing.assert_close(torch.as_tensor(ours), expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "minicpm", "phi3", "gpt2", "cohere2"])
@torch.inference_mode()
def test_prompt_logprobs_hidden_states_and_embeddings_in_and_out(tmp_path, name):
    model, ids = CASES[name](tmp_path), torch.tensor([PROMPT])
    model.set_attn_implementation("eager")
    outputs = model(ids, output_hidden_states=True)
    logprobs, states = outputs.logits[0].log_softmax(-1), outputs.hidden_states[-1][0]
    inputs = model.get_input_embeddings()(ids) * getattr(model.config, "embedding_multiplier", 1)
    whole, given = start(tmp_path).run(
        order(PROMPT, prompt_logprobs_start=1, hidden_states_start=0),
        order([0] * 40, 1, prompt_embeddings=inputs.numpy().tobytes(), top_logprobs=0),
    )
    assert_close([one.logprob for one in whole.prompt_logprobs], logprobs[range(39), PROMPT[1:]])
    assert_close(floats(whole.hidden_states), states.flatten())
    assert_close(given.logprobs[0].logprob, logprobs[-1, given.tokens[0]])
    [embedded] = start(tmp_path, is_embedding=True).run(order(PROMPT))
    assert_close(floats(embedded.pooled), states[-1] / states[-1].norm())


@pytest.mark.parametrize(("context", "factors"), [(32, "short_factor"), (200, "long_factor")])
@pytest.mark.parametrize("impl", ["native", "transformers"])
def test_longrope_follows_the_context_length(tmp_path, caplog, context, factors, impl):
    """transformers follows each sequence's length, so the prompt is on the context's side."""
    model = case("phi3", **PHI3, original_max_position_embeddings=32)(tmp_path)
    old = {"type": "su", **{key: LONGROPE[key] for key in ("short_factor", "long_factor")}}
    drop_keys(tmp_path, "rope_parameters")
    edit_config(tmp_path, rope_scaling=old, rope_theta=500.0, partial_rotary_factor=0.75)
    with caplog.at_level(logging.INFO):
        replica = start(tmp_path, context_length=context, model_impl=impl)
    assert f"LongRoPE uses {factors}" in caplog.text
    prompt = PROMPT[:context]
    [answer] = replica.run(order(prompt, prompt_logprobs_start=1))
    logprobs = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
    expected = logprobs[range(len(prompt) - 1), prompt[1:]]
    assert_close([one.logprob for one in answer.prompt_logprobs], expected)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma3_beside_a_vision_tower_with_a_config_of_transformers_4(tmp_path, prefix):
    text = {
        "hidden_size": 72,
        "intermediate_size": 104,
        "num_hidden_layers": 6,
        "sliding_window": 13,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "vocab_size": VOCABULARY,
    }
    config = transformers.Gemma3TextConfig(**text).to_dict()
    (model := tiny_model(config.pop("model_type"), **config)).save_pretrained(tmp_path)
    tower = {name: torch.zeros(1) for name in ("vision_tower.a", "multi_modal_projector.b")}
    edit_tensors(tmp_path, lambda tensors: renamed(tensors, ("model.", prefix)) | tower)
    (tmp_path / "config.json").write_text("{}")
    edit_config(tmp_path, architectures=["Gemma3ForConditionalGeneration"], model_type="gemma3")
    edit_config(tmp_path, text_config=text | {"model_type": "gemma3_text"}, eos_token_id=[1, 106])
    engine = load(tmp_path, context_length=None)
    assert engine.info.context_length == 131_072
    assert {1, 106} <= set(engine.info.end_token_ids)
    assert logprob_error(model, short_trial(engine)) < 5e-4


@pytest.mark.parametrize(
    ("family", "config", "changes"),
    [
        ("gemma3_text", GEMMA3, {"rope_parameters": None, "layer_types": None}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}, {}),
        ("qwen2", {}, {"sliding_window": 9, "max_window_layers": 0}),
        ("mistral", {"sliding_window": None}, {}),
    ],
)
def test_configs_without_layer_types(tmp_path, family, config, changes):
    model = case(family, **config)(tmp_path)
    edit_config(tmp_path, **changes | {"layer_types": None})
    if family == "gemma3_text":
        scaling = {"type": "linear", "factor": 3.0}
        edit_config(tmp_path, rope_theta=900.0, rope_scaling=scaling, rope_local_base_freq=70.0)
        edit_config(tmp_path, sliding_window_pattern=3)
    assert logprob_error(model, short_trial(load(tmp_path))) < 5e-4


def test_a_tied_head_may_be_stored_but_not_differ(tmp_path):
    """transformers would use such a head, whatever the config says."""
    (folder := tmp_path / "model").mkdir()
    model = CASES["qwen2"](folder)
    head = model.lm_head.weight.detach().bfloat16()
    edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": head})
    assert_round_trip(folder, tmp_path / "shards", tp_size=2)
    save_file({"model.embed_tokens.weight": 2 * head}, patch := tmp_path / "patch.safetensors")
    assert not hold(load(folder), patches=[patch])
    head[-1] *= 2
    edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": head})
    assert "set tie_word_embeddings to false" in refusal(folder)
    assert read(folder, is_embedding=True).head


def test_a_tied_head_may_stand_for_the_embedding(tmp_path):
    (folder := tmp_path / "model").mkdir()
    model = CASES["qwen2"](folder)
    names = {"model.embed_tokens.weight": "lm_head.weight"}
    edit_tensors(folder, lambda tensors: {names.get(k, k): v for k, v in tensors.items()})
    assert logprob_error(model, short_trial(load(folder))) < 5e-4
    assert read(folder, is_embedding=True).head
    assert_round_trip(folder, tmp_path / "shards", tp_size=2)
    edit_config(folder, tie_word_embeddings=False)
    assert "model.embed_tokens.weight" in refusal(folder, is_embedding=True)


def test_contexts_end_where_dual_chunk_attention_would_begin(tmp_path):
    CASES["qwen2"](tmp_path)
    chunks = {"chunk_size": 256, "local_size": 8, "original_max_position_embeddings": 256}
    edit_config(tmp_path, dual_chunk_attention_config=chunks)
    assert load(tmp_path, context_length=None).info.context_length == 256


def test_llama_for_classification_gives_its_raw_scores(tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    (model := tiny_model(kind=kind, **AWKWARD, num_labels=3)).save_pretrained(tmp_path)
    unused = {"lm_head.weight": torch.zeros(VOCABULARY, 72)}
    edit_tensors(tmp_path, lambda old: renamed(old, ("score", "classification_head")) | unused)
    drop_keys(tmp_path, "id2label", "label2id")
    edit_config(tmp_path, architectures=["LlamaForClassification"], classification_out_size=3)
    [answer] = start(tmp_path, is_embedding=True).run(order(PROMPT))
    assert_close(floats(answer.pooled), model(torch.tensor([PROMPT])).logits[0])


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma3", {"text_config": "gemma"}, "text_config must be an object"),
        ("gemma2", {"layer_types": ["linear_attention"] * 2}, "'linear_attention' in layer_types"),
        ("mistral", {"sliding_window": -1}, "sliding_window"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": "4"}}, "factor must be a number"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 0}}, "factor must be above 0"),
        ("llama", {"rope_parameters": {"rope_theta": 0}}, "rope_theta must be above 0"),
        ("llama", {"partial_rotary_factor": "1"}, "partial_rotary_factor must be a number"),
        ("llama", {"rms_norm_eps": -1}, "epsilon must be at least 0"),
        ("llama", {"eos_token_id": "</s>"}, "eos_token_id must be an integer"),
        ("minicpm", {"sparse_config": {"topk": 64}}, "sparse_config"),
        ("phi3", {"rope_parameters": LONGROPE | {"short_factor": [1]}}, "short_factor must have 6"),
    ],
)
def test_a_value_that_cannot_be_honoured_is_named(tmp_path, name, changes, cause):
    CASES[name](tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=cause):
        load(tmp_path)


@needs_gpu
def test_gemma_never_computes_in_float16(tmp_path):
    CASES["gemma3"](tmp_path)
    edit_config(tmp_path, dtype="float16")
    assert load(tmp_path, dtype="auto").info.dtype == "bfloat16"
    with pytest.raises(StartupError, match="--dtype float16"):
        load(tmp_path, dtype="float16")
