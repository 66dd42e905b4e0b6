"""Real layers on window pages and snapshots that change hands all the time."""

import numpy as np
import pytest
import torch

from radixmesh.services.worker.dump import feed_file
from tests.families import CASES
from tests.families.tiny import VOCABULARY
from tests.families.trial import load
from tests.support.driving import Job, logprob_error, shared_prefix_jobs
from tests.support.scheduled import Scheduled


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("mixtral", {"max_total_tokens": 96}),
        ("gpt_oss", {"max_total_tokens": 400, "swa_full_tokens_ratio": 0.12}),
        ("llama4", {"max_total_tokens": 400, "swa_full_tokens_ratio": 0.12}),
    ],
)
def test_contexts_outgrow_the_window_pool(tmp_path, name, sizes):
    reference = CASES[name](tmp_path)
    engine = load(tmp_path, **sizes)
    assert engine.capacity.num_window_pages * engine.capacity.page_size < 110
    Scheduled(engine).run(jobs := shared_prefix_jobs(VOCABULARY, [(20, 90), (20, 3), (0, 2)], 45))
    assert logprob_error(reference, jobs) < 5e-4


def test_states_may_be_few_and_have_16_bits(tmp_path):
    reference = CASES["falcon_h1"](tmp_path)
    sizes = {"max_running_requests": 2, "max_mamba_cache_size": 4}
    driver = Scheduled(load(tmp_path, mamba_ssm_dtype="float16", **sizes))
    driver.run(jobs := shared_prefix_jobs(VOCABULARY, [(0, 30), (0, 9), (0, 21)], 14))
    again = Job([*jobs[-1].prompt, *jobs[-1].tokens], 3)
    assert driver.run([again]).cached_tokens == 32
    assert 5e-5 < logprob_error(reference, [*jobs, again]) < 2e-2


def test_a_dumped_prompt_may_be_longer_than_the_window_pool(tmp_path):
    CASES["mixtral"](tmp_path)
    np.save(tmp_path / "ids.npy", np.arange(90))
    logits = []
    for tokens in 40, 200:
        folder = tmp_path / str(tokens)
        engine = load(
            tmp_path, max_total_tokens=tokens, debug_tensor_dump_output_folder=str(folder)
        )
        feed_file(engine, tmp_path / "ids.npy")
        logits.append(torch.load(max(folder.glob("*/*.pt")))["lm_head"])
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
