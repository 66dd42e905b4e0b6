import numpy as np
import pytest
import torch

from radixmesh.kernels import masks, reference
from radixmesh.kernels.draws import UNMASKED


@pytest.mark.parametrize("vocabulary", [33, 4096, 9001])
def test_masks_change_only_what_they_ban(device, half, vocabulary):
    rng = np.random.default_rng(vocabulary)
    bits = rng.integers(-(2**31), 2**31, (2, -(-vocabulary // 32)), dtype=np.int32)
    codes = np.array([1, UNMASKED, UNMASKED - 1, 0, UNMASKED - vocabulary], np.int32)
    logits = torch.randn(len(codes), vocabulary, device=device).to(half)
    expected, by_hand = logits.clone(), logits.clone()
    reference.mask(expected, codes, bits)
    masks.mask(logits, torch.tensor(codes, device=device), torch.tensor(bits, device=device))
    assert torch.equal(logits, expected)

    by_hand[0, [t for t in range(vocabulary) if not bits[1, t // 32] >> t % 32 & 1]] = -torch.inf
    assert torch.equal(logits[:2], by_hand[:2])
    assert logits[[2, 4]].isfinite().nonzero().tolist() == [[0, 0], [1, vocabulary - 1]]
