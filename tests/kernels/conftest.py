"""These tests run the kernels on the GPU if there is one, and else in Triton's interpreter."""

import pytest
import torch

ON_GPU = torch.cuda.is_available()
_TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


@pytest.fixture
def device():
    torch.manual_seed(0)
    return torch.device("cuda" if ON_GPU else "cpu")


@pytest.fixture
def half():
    """The interpreter has no bfloat16."""
    return torch.bfloat16 if ON_GPU else torch.float16


@pytest.fixture
def close():
    def check(got, expected, dtype=None):
        """By relative error in every row, so that one wrong row shows."""
        errors = (got.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.max() < _TOLERANCES[dtype or got.dtype]

    return check
