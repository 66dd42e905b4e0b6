import pytest
import torch

from radixmesh.errors import StartupError
from radixmesh.services.worker.backends.plain_recurrence import Scan
from radixmesh.services.worker.config import ModelConfig
from radixmesh.services.worker.models import nemotron_h
from tests.families import CASES
from tests.families.tiny import VOCABULARY, edit_config
from tests.families.trial import load, short_trial
from tests.support.driving import logprob_error, shared_prefix_jobs
from tests.support.scheduled import Scheduled


@pytest.mark.parametrize("name", ["falcon_h1", "nemotron_h", "qwen3_next", "kimi_linear"])
def test_the_cases_would_show_a_state_that_was_lost_forty_tokens_ago(tmp_path, monkeypatch, name):
    """Only the last layer's is lost, so that no attention carries the harm forward."""
    begin = Scan.__init__

    def lose_a_state(scan, step, pool, *arguments):
        if 0 < step.starts[0] < 30:
            [cache for cache in pool.caches if cache.state][-1].tensor.zero_()
        begin(scan, step, pool, *arguments)

    monkeypatch.setattr(Scan, "__init__", lose_a_state)
    reference, jobs = CASES[name](tmp_path), shared_prefix_jobs(VOCABULARY, [(0, 63)], 2)
    Scheduled(load(tmp_path, device="cpu")).run(jobs)
    assert logprob_error(reference, jobs) > 0.01


def test_a_dump_has_both_of_two_branches_that_stand_side_by_side(tmp_path):
    CASES["falcon_h1"](tmp_path)
    short_trial(load(tmp_path, debug_tensor_dump_output_folder=str(tmp_path)))
    dump = torch.load(min(tmp_path.rglob("Pass*.pt")))
    for name in "mamba.recurrence", "mamba.output", "self_attn.attn", "self_attn.o_proj":
        assert dump[f"model.layers.0.{name}"].shape[0] == 23


@pytest.mark.parametrize(
    ("name", "faults"),
    [
        (
            "falcon_h1",
            [
                ({"time_step_limit": [0.01, torch.inf]}, "time_step_limit"),
                ({"time_step_limit": [0, 5]}, "time_step_limit"),
                ({"ssm_multipliers": [1, 2]}, "ssm_multipliers must be 5 numbers"),
                ({"mlp_multipliers": [1, "2"]}, "mlp_multipliers must be a number"),
                ({"mamba_n_groups": 5}, "12 state heads cannot share 5 keys"),
                ({"mamba_d_conv": 17}, "convolution over 17 tokens"),
                ({"mamba_use_mlp": False}, "mamba_use_mlp"),
            ],
        ),
        (
            "nemotron_h",
            [
                ({"hybrid_override_pattern": "M-*EG"}, "'G' in layers_block_type"),
                ({"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
                ({"sliding_window": 16}, "sliding_window"),
            ],
        ),
        ("qwen3_next", [({"layer_types": ["sliding_attention"] * 3}, "'sliding_attention'")]),
        (
            "kimi_linear",
            [
                ({"mla_use_nope": False}, "mla_use_nope"),
                ({"linear_attn_config": {"gate_lower_bound": -5}}, "gate_lower_bound"),
                ({"linear_attn_config": []}, "linear_attn_config must be an object"),
            ],
        ),
    ],
)
def test_config_values_that_are_not_honoured_are_refused(tmp_path, name, faults):
    CASES[name](tmp_path)
    saved = (tmp_path / "config.json").read_text()
    for changes, cause in faults:
        (tmp_path / "config.json").write_text(saved)
        edit_config(tmp_path, **changes)
        with pytest.raises(StartupError, match=cause):
            load(tmp_path)


@pytest.mark.parametrize("most", [torch.inf, 1e308, None, "Infinity", {"__float__": "Infinity"}])
def test_steps_have_no_limit_however_a_file_spells_that(most):
    config = ModelConfig({"time_step_limit": [0.0, most], "hybrid_override_pattern": "M*"}, {})
    assert nemotron_h.adapt(config).num_layers == 2
