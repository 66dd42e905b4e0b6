"""Copies between states."""

import pytest
import torch

from radixmesh.services.worker.caches import StatePool


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 4096 + 48), (torch.float16, 8201)])
def test_each_copy_sees_those_before_it(device, dtype, width):
    stack = torch.randn(3, 7, width, device=device).to(dtype)
    expected = stack.clone()
    pairs = [(0, 5), (5, 1), (6, 0), (2, 5), (5, 3), (0, 2)]
    StatePool([stack], uses_kernels=True).copy(pairs)
    StatePool([expected], uses_kernels=False).copy(pairs)
    assert torch.equal(stack, expected)
