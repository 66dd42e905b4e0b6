"""Config values, defaults and spare tensors that a family's own case does not have."""

import pytest
import torch

from radixmesh.services.worker.config import ModelConfig
from radixmesh.services.worker.models import deepseek
from tests.families import CASES
from tests.families.dense import drop_keys, edit_tensors
from tests.families.experts import LLAMA4
from tests.families.tiny import case
from tests.families.trial import load, short_trial
from tests.support.driving import logprob_error

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
CHUNKS = {"layer_types": ["chunked_attention"] * 3 + ["full_attention"]}


@pytest.mark.parametrize(
    ("family", "config", "left_out"),
    [
        ("mixtral", EXPERTS, ["rope_parameters", "sliding_window"]),
        ("gpt_oss", EXPERTS | {"sliding_window": 9}, ["layer_types", "attention_bias"]),
        ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 12, "attention_bias": True}, []),
        ("llama4_text", LLAMA4 | CHUNKS | {"attn_temperature_tuning": False}, []),
    ],
)
def test_logprobs_match_the_reference(tmp_path, family, config, left_out):
    reference = case(family, **config)(tmp_path)
    drop_keys(tmp_path, *left_out)
    assert logprob_error(reference, short_trial(load(tmp_path, device="cpu"))) < 5e-4


@pytest.mark.parametrize("name", ["nemotron_h", "qwen3_next"])
def test_tensors_for_further_tokens_are_spare(tmp_path, name):
    CASES[name](tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors | {"mtp.norm.weight": torch.ones(3)})
    assert load(tmp_path, device="cpu").capacity.num_states


def test_deepseek_has_experts_in_every_so_many_layers():
    stored = {"num_hidden_layers": 5, "first_k_dense_replace": 1, "moe_layer_freq": 2}
    assert deepseek.have_experts(ModelConfig(stored, {})) == [False, False, True, False, True]


@pytest.mark.parametrize("count", [1, 2])
def test_deepseek_never_normalizes_a_single_weight(count):
    config = ModelConfig({"num_experts_per_tok": count, "norm_topk_prob": True}, {})
    assert deepseek.v3_choice(config).renormalize == (count > 1)
