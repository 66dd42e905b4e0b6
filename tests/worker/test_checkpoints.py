"""The real SmolLM2, stored in the ways that people store it."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from radixmesh.errors import StartupError
from tests.support.replica import Replica, check, order

WEEK = "Monday, Tuesday, Wednesday,"
REST = " Thursday, Friday, Saturday, Sunday, Monday, Tuesday, Wednesday,"
LOGPROBS = [-3.108, -4.731, -0.719, -1.236, -0.210]


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    return transformers.AutoTokenizer.from_pretrained(smollm2)


@pytest.fixture
def copy(smollm2, tmp_path):
    """A folder with the same weights, and changes to config.json. None takes a key out."""

    def write(**changes):
        (tmp_path / "model.safetensors").symlink_to(smollm2 / "model.safetensors")
        config = json.loads((smollm2 / "config.json").read_text()) | changes
        config = {key: value for key, value in config.items() if value is not None}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return write


def start(folder, **flags):
    return Replica(folder, device="cpu", dtype="float32", max_total_tokens=512, **flags)


def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_knows_the_week(folder, tokenizer):
    [answer] = start(folder).run(order(tokenizer.encode(WEEK), 14, prompt_logprobs_start=1))
    assert tokenizer.decode(answer.tokens) == REST
    assert [one.logprob for one in answer.prompt_logprobs] == pytest.approx(LOGPROBS, abs=0.002)


def test_as_published_with_no_output_weights(smollm2, tokenizer):
    assert_knows_the_week(smollm2, tokenizer)


def test_tied_output_weights_that_are_stored_anyway(copy, tokenizer):
    path = (folder := copy()) / "model.safetensors"
    tensors = load_file(path)
    path.unlink()
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, path)
    assert_knows_the_week(folder, tokenizer)


def test_a_config_that_transformers_has_saved_again(copy, tokenizer):
    transformers.AutoConfig.from_pretrained(folder := copy()).save_pretrained(folder)
    assert "rope_theta" not in json.loads((folder / "config.json").read_text())
    assert_knows_the_week(folder, tokenizer)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
        {
            "rope_theta": None,
            "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100_000},
        },
    ],
)
def test_linear_rope_scaling_in_either_spelling(copy, tokenizer, changes):
    [answer] = start(folder := copy(**changes)).run(
        order(tokenizer.encode(WEEK), prompt_logprobs_start=1)
    )
    assert [one.logprob for one in answer.prompt_logprobs] != pytest.approx(LOGPROBS, abs=0.1)
    check(reference(folder), answer)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
        ({"rope_scaling": {"type": "spiral"}}, "'spiral' is not supported"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "'spiral' is not supported"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(copy, changes, cause):
    with pytest.raises(StartupError, match=cause):
        start(copy(**changes))


def test_logprobs_keep_their_places_through_preemption(tiny, tokenizer):
    prompts = [tokenizer.encode(f"Story {number}. " + WEEK * number) for number in range(8)]
    answers = start(tiny).run(*(order(prompt, 100, top_logprobs=1) for prompt in prompts))
    assert any(answer.ended.preemptions for answer in answers)
    model = reference(tiny)
    for answer in answers:
        assert len(answer.tokens) == len(answer.logprobs) == 100
        check(model, answer)
