"""The adapters' kernels against each row's own product."""

import numpy as np
import pytest
import torch

from radixmesh.kernels import reference
from radixmesh.kernels.adapters import HIGH, LOW, expand, shrink
from radixmesh.kernels.factors import Factors
from radixmesh.kernels.gates import Gate
from radixmesh.services.worker.backends.fused_adapters import tile

USED = [[0, 0, 0], [1, 1, 1], [2, 0, 1], [0, 0, 0]]


def make(device, dtype, n, k, tiling, gate=Gate.NONE, most_blocks=2):
    """Slot 1 has several tiles. What a slot does not use holds NaN."""
    slots = np.random.default_rng(0).permutation([0, 0, 2, 2, 2, 3] + [1] * (tiling.height + 1))
    memory = torch.randn(3, most_blocks, 16 * (3 * k + n), device=device).to(dtype) / 8
    a, b = (
        memory[..., : 48 * k].unflatten(2, (3, 16, k)),
        memory[..., 48 * k :].unflatten(2, (n, 16)),
    )
    memory[0, 1:] = memory[2] = a[1, :, 1] = a[1, 1:, 2] = torch.nan
    owners = torch.randint(3, (n,), device=device)
    used = torch.tensor(USED, device=device).clamp(max=most_blocks)
    owners = torch.arange(n, device=device) % 2 * 2 if gate else owners
    factors = Factors(a, b, owners.to(torch.int16), used.int())
    x, y = (torch.randn(len(slots), width, device=device).to(dtype) for width in (k, n))
    expected = y.to(torch.float32, copy=True)
    for row, slot in enumerate(slots):
        for module, blocks in enumerate(used[slot].tolist()):
            for block in range(blocks):
                shrunk = a[slot - 1, block, module].float() @ x[row].float()
                expected[row] += b[slot - 1, block].float() @ shrunk * (owners == module)
    tiles = torch.from_numpy(tile(slots, 6, 1 + tiling.height)).to(device)
    return x, y, (factors, tiles, tiling), expected, torch.from_numpy(slots).to(device)


@pytest.mark.parametrize("gate", [Gate.NONE, Gate.SILU])
@pytest.mark.parametrize("tiling", [LOW, HIGH])
def test_each_row_gets_its_own_adapter(device, half, close, tiling, gate):
    x, y, how, expected, _ = make(device, half, tiling.n + 10, tiling.chunk + 24, tiling, gate)
    got = expand(y, shrink(x, *how), *how, gate)
    close(got, reference.gate(expected, gate) if gate else expected)


def test_slots_of_one_block_are_told_apart(device, half, close):
    x, y, how, expected, _ = make(device, half, 50, 70, LOW, most_blocks=1)
    close(expand(y, shrink(x, *how), *how), expected)


def test_an_overflow_leaves_finite_numbers_and_other_rows_as_they_are(device, close):
    x, y, how, expected, slots = make(device, torch.float32, 50, 70, LOW)
    how[0].a[1] *= 1e38
    y[slots == 3] = torch.nan
    got = expand(y, shrink(x, *how), *how, finite=True)
    assert got.isfinite().all()
    close(got[slots < 2], expected[slots < 2])


def test_tiles_hold_each_row_once_under_its_slot():
    rng = np.random.default_rng(0)
    for _ in range(200):
        kinds, height = rng.integers(1, 9, 2).tolist()
        slots = rng.integers(kinds, size=rng.integers(kinds, 40))
        tiles = tile(slots, kinds + (len(slots) - kinds) // height, 1 + height)
        found = sorted((row, own[0]) for own in tiles for row in own[1:] if row >= 0)
        assert found == list(enumerate(slots))
        assert all(own[1] >= 0 or (own[0], own[1:].max()) == (0, -1) for own in tiles)
