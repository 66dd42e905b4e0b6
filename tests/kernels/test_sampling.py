import itertools

import numpy as np
import pytest
import torch

from radixmesh.kernels import reference, sampling
from radixmesh.kernels.draws import DRAW, noise_keys

ALL = 2**31 - 1


def draws_of(settings, seeds=None, positions=None):
    rows = len(settings)
    draws = np.array([(0, *values, slot) for slot, values in enumerate(settings)], DRAW)
    seeds = np.arange(rows) if seeds is None else seeds
    positions = np.full(rows, 5) if positions is None else positions
    draws["key"] = noise_keys(seeds.astype(np.uint64), positions)
    return draws


def run_kernel(logits, draws):
    out, last = torch.zeros(2, 64, dtype=torch.int32, device=logits.device)
    sampling.sample(out, last, logits, torch.from_numpy(draws.view(np.int32)).to(logits.device))
    assert torch.equal(out, last)
    return out[: len(logits)]


@pytest.mark.parametrize("spread", [0.3, 4])
def test_the_kernel_draws_what_the_reference_draws(device, half, spread):
    settings = list(itertools.product([0, 1e-4, 0.7, 2], [1, 0.9, 1e-4], [ALL, 1, 20]))
    logits = (torch.randn(len(settings), 9000, device=device) * spread).to(half)
    draws = draws_of(settings)
    assert run_kernel(logits, draws).tolist() == reference.sample(logits, draws).tolist()


def test_broken_logits_still_give_a_token_of_the_vocabulary(device, half):
    logits = torch.tensor([torch.nan, torch.inf, -torch.inf], device=device, dtype=half)
    logits = logits[:, None].repeat(2, 9000)
    draws = draws_of([(0, 1, ALL)] * 3 + [(1, 0.5, 3)] * 3)
    for tokens in run_kernel(logits, draws), reference.sample(logits, draws):
        assert 0 <= tokens.min() <= tokens.max() < 9000


@pytest.mark.parametrize("varying", ["seeds", "positions"])
@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ((1, 1, ALL), [8, 4, 2, 1, 1]),
        ((0.5, 1, ALL), [64, 16, 4, 1, 1]),
        ((1, 1, 3), [8, 4, 2, 0, 0]),
        ((1, 0.7, ALL), [8, 4, 0, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(settings, weights, varying):
    count = 3000
    keys = {"seeds": np.zeros(count), varying: np.arange(count)}
    logits = torch.tensor([8.0, 4, 2, 1, 1]).log().expand(count, -1)
    seen = np.bincount(reference.sample(logits, draws_of([settings] * count, **keys)), minlength=5)
    expected = np.array(weights) / sum(weights) * count
    assert (abs(seen - expected) <= 4 * np.sqrt(expected)).all()
