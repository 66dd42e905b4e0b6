"""Every family against its reference: in plain torch, and on a GPU through kernels and graphs."""

import pytest
import torch

from tests.families import CASES
from tests.families.trial import full_trial, load
from tests.support.driving import logprob_error
from tests.support.gpu import needs_gpu


@pytest.mark.parametrize("name", CASES)
def test_logprobs_match_the_reference(tmp_path, name):
    reference = CASES[name](tmp_path)
    assert logprob_error(reference, full_trial(load(tmp_path))) < 5e-4


@needs_gpu
@pytest.mark.parametrize("name", CASES)
@torch.inference_mode()
def test_bfloat16_errs_no_more_than_twice_the_reference(tmp_path, name):
    """By the median, since a rounding may send a token to another expert."""
    reference = CASES[name](tmp_path)
    jobs = full_trial(load(tmp_path, dtype="bfloat16"))

    def logprobs():
        for job in jobs:
            ids = torch.tensor([job.prompt + job.tokens[:-1]])
            rows = reference(ids, logits_to_keep=job.steps).logits[0].float().log_softmax(-1)
            yield rows.gather(1, torch.tensor([entry.top_ids for entry in job.logprobs]))

    exact = torch.cat([*logprobs()])
    ours = torch.tensor([entry.top_logprobs for job in jobs for entry in job.logprobs])
    for module in reference.modules():
        if hasattr(module, "config"):  # transformers' grouped product takes no awkward size.
            module.config._experts_implementation = "eager"
    for parameter in reference.parameters():
        parameter.data = parameter.data.bfloat16()
    assert (ours - exact).abs().median() < 2 * (torch.cat([*logprobs()]) - exact).abs().median()
