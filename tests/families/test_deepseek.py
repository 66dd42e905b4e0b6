"""What DeepSeek's own files and code have, and transformers' lack."""

import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from radixmesh.errors import StartupError
from radixmesh.services.worker.backends import plain_latent
from tests.families.latent import CASES, deepseek
from tests.families.tiny import edit_config
from tests.families.trial import load, short_trial
from tests.support.driving import logprob_error

YARN = {"factor": 8.0, "original_max_position_embeddings": 256}


def error(reference, folder):
    return logprob_error(reference, short_trial(load(folder, device="cpu")))


def test_the_layer_for_further_tokens_is_spare_and_no_other(tmp_path):
    reference = deepseek("deepseek_v3", rope_interleave=False, n_group=1, topk_group=1)(tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    path.unlink()
    save_file(tensors | {"model.layers.3.eh_proj.weight": torch.zeros(72, 144)}, path)
    edit_config(
        tmp_path, num_nextn_predict_layers=1, scoring_func="sigmoid", topk_method="noaux_tc"
    )
    assert error(reference, tmp_path) < 5e-4
    edit_config(tmp_path, num_nextn_predict_layers=0)
    with pytest.raises(StartupError, match=r"layers\.3\.eh_proj"):
        load(tmp_path, device="cpu")


def test_mscale_counts_without_mscale_all_dim(tmp_path):
    gain = 1 + 0.1 * 0.4 * math.log(8)
    rope = YARN | {"rope_type": "yarn", "rope_theta": 500.0, "attention_factor": gain}
    reference = deepseek("deepseek_v2", rope_parameters=rope)(tmp_path)
    scaling = YARN | {"type": "yarn", "mscale": 0.4}
    edit_config(tmp_path, rope_parameters=None, rope_theta=500, rope_scaling=scaling)
    assert error(reference, tmp_path) < 5e-4


def test_v2_does_not_scale_weights_that_it_normalizes(tmp_path):
    reference = deepseek("deepseek_v2", norm_topk_prob=True)(tmp_path)
    for layer in reference.model.layers[1:]:
        layer.mlp.gate.register_forward_hook(
            lambda _, __, out: (out[0], out[1] / out[1].sum(-1, keepdim=True), out[2])
        )
    assert error(reference, tmp_path) < 5e-4


@pytest.mark.parametrize("chosen", [11, 200])
def test_rows_attend_in_slices_and_without_an_indexer_if_it_would_choose_all(
    monkeypatch, tmp_path, chosen
):
    monkeypatch.setattr(plain_latent, "_MOST_NUMBERS", 2000)
    sizes = {"index_topk": chosen, "index_n_heads": 28, "index_head_dim": 22}
    assert error(deepseek("deepseek_v32", **sizes)(tmp_path), tmp_path) < 5e-4


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek_v2", "topk_method", "noaux_tc"),
        ("deepseek_v2", "scoring_func", "sigmoid"),
        ("deepseek_v2", "mlp_bias", True),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v32", "indexer_rope_interleave", True),
        ("deepseek_v32", "index_head_dim", 10),
        ("deepseek_v32", "q_lora_rank", None),
    ],
)
def test_refusals(tmp_path, name, key, value):
    CASES[name](tmp_path)
    edit_config(tmp_path, **{key: value})
    with pytest.raises(StartupError, match=key):
        load(tmp_path, device="cpu")
