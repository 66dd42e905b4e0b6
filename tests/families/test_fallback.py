"""Architectures that run as transformers' modules: right, or refused."""

import sys

import pytest
import transformers

from radixmesh.errors import StartupError
from radixmesh.services.worker import fallback
from radixmesh.services.worker.config import ModelConfig
from radixmesh.services.worker.group import Group, Team
from radixmesh.services.worker.parts.scope import Scope
from tests.families import CASES
from tests.families.tiny import case, edit_config
from tests.families.trial import full_trial, load, short_trial
from tests.support.driving import logprob_error
from tests.support.gpu import needs_gpu
from tests.support.mesh import ROOT
from tests.support.programs import output_of

PER_LAYER = {"vocab_size_per_layer_input": 301, "hidden_size_per_layer_input": 8}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}


@pytest.mark.parametrize(
    "write",
    [
        pytest.param(case("gpt_oss", num_local_experts=4, sliding_window=9), id="sinks"),
        pytest.param(
            case("gemma4_text", **PER_LAYER, sliding_window=9, global_head_dim=28),
            id="embeddings in each layer",
        ),
        pytest.param(case("diffllama"), id="two attentions in a layer"),
        pytest.param(
            case("minicpm3", **LATENT, head_dim=8, v_head_dim=10, num_key_value_heads=12),
            id="narrow values",
        ),
    ],
)
def test_what_attention_may_be_asked_for(tmp_path, write):
    (model := write(tmp_path)).set_attn_implementation("eager")
    assert logprob_error(model, full_trial(load(tmp_path, model_impl="transformers"))) < 5e-4


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.3), ("float16", 0.04)])
def test_half_precision_passes_the_comparison(tmp_path, dtype, tolerance):
    model = CASES["olmo2"](tmp_path)
    assert 1e-4 < logprob_error(model, short_trial(load(tmp_path, dtype=dtype))) < tolerance


def test_dummy_weights_follow_the_seed(tmp_path):
    CASES["olmo2"](tmp_path)
    (tmp_path / "model.safetensors").unlink()
    first, again, other = (
        short_trial(load(tmp_path, load_format="dummy", random_seed=seed)) for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("bloom", {}, "BloomForCausalLM .* attention of its own"),
        (
            "lfm2",
            {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
            "its conv layers",
        ),
        ("doge", {}, "DogeForCausalLM .* works on its mask"),
        ("falcon", {"alibi": True}, "FalconForCausalLM .* ALiBi"),
        ("bert", {}, "mask is neither causal nor"),
        ("roberta", {"is_decoder": True}, "layer 0 came out otherwise"),
    ],
)
def test_another_way_of_mixing_tokens_is_refused(tmp_path, family, config, cause):
    sizes = {"vocab_size": 301, "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, intermediate_size=96, **config)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=cause):
        load(tmp_path, dtype="bfloat16")


def test_a_module_that_looks_at_its_neighbours_is_found_out(tmp_path, monkeypatch):
    CASES["olmo2"](tmp_path)
    mlp = transformers.models.olmo2.modeling_olmo2.Olmo2MLP
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, (x + x.roll(1, 1)) / 2))
    with pytest.raises(StartupError, match="layer 1 came out otherwise"):
        load(tmp_path, dtype="bfloat16")


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({}, {"model_impl": "native"}, "--model-impl native: Olmo2ForCausalLM"),
        ({}, {"debug_tensor_dump_output_folder": "dumps"}, "--debug-tensor-dump-output-folder"),
        ({"architectures": ["Olmo2Model"]}, {}, "Olmo2Model is not supported"),
        ({"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}, {}, "never run"),
        ({"hidden_act": "wobble"}, {}, "wobble"),
    ],
)
def test_what_this_path_lacks_is_refused(tmp_path, changes, flags, cause):
    CASES["olmo2"](tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=cause):
        load(tmp_path, **flags)


def test_a_size_for_each_layer_counts_as_its_largest():
    stored = {"architectures": ["HunYuanMoEV1ForCausalLM"], "moe_intermediate_size": [48, 96]}
    assert fallback.adapt(ModelConfig(stored, {})).size("moe_intermediate_size") == 96


def test_ranks_are_refused():
    config = ModelConfig({"architectures": ["Olmo2ForCausalLM"]}, {})
    with pytest.raises(StartupError, match="--tp-size"):
        fallback.build(Scope(config, None, 64, team=Team(world=Group(0, 2))))


def test_a_worker_imports_transformers_only_for_this_path():
    program = "import sys, radixmesh.services.worker.loading; print('transformers' in sys.modules)"
    assert output_of(sys.executable, "-c", program, cwd=ROOT).strip() == "False"


@needs_gpu
@pytest.mark.parametrize("waits", [False, True])
def test_graphs_are_captured_unless_a_module_waits_for_the_gpu(
    tmp_path, monkeypatch, caplog, waits
):
    model = CASES["olmo2"](tmp_path)
    mlp = transformers.models.olmo2.modeling_olmo2.Olmo2MLP
    forward = mlp.forward
    if waits:
        monkeypatch.setattr(mlp, "forward", lambda self, x: (x.sum().item(), forward(self, x))[1])
    engine = load(tmp_path)
    assert ("no CUDA graph" in caplog.text) == waits != bool(engine.backend._graphs)
    assert logprob_error(model, short_trial(engine)) < 5e-4
