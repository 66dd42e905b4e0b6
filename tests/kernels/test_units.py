"""Units of caches as rows of bytes, by the kernel and by torch, against plain indexing."""

import numpy as np
import pytest
import torch

from radixmesh.services.worker.layers import Cache
from radixmesh.services.worker.moving import packing
from radixmesh.services.worker.moving.host import host_buffer
from tests.support.gpu import ON_GPU

DEVICE = "cuda" if ON_GPU else "cpu"


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize("uses_kernels", [True, False])
@pytest.mark.parametrize("shapes", [[(4200,), (8,), (4200,)], [(3,), (5, 1)]])
def test_units_go_out_and_come_back_to_other_places(monkeypatch, shapes, uses_kernels, on_host):
    monkeypatch.setattr(packing, "_STAGING_BYTES", 70_000)
    caches = [Cache(shape) for shape in shapes]
    for cache, dtype in zip(caches, [torch.float16, torch.uint8, torch.float16], strict=False):
        cache.tensor = (255 * torch.rand(9, 2, *cache.shape, device=DEVICE)).to(dtype)
    packer = packing.Packer(caches, uses_kernels)
    buffer = host_buffer(7, packer.unit_bytes, DEVICE == "cuda")
    buffer = buffer if on_host else buffer.to(DEVICE)
    sources, targets, rows = np.array([[8, 0, 3, 2], [1, 7, 4, 5], [6, 1, 2, 3]], np.int32)
    expected = [cache.tensor.clone() for cache in caches]
    for tensor in expected:
        tensor[targets] = tensor[sources]
    packer.move(sources, buffer, rows, inward=False)
    packer.move(targets, buffer, rows, inward=True)
    assert all(map(torch.equal, (cache.tensor for cache in caches), expected))
    packed = torch.cat([tensor[sources].flatten(1).view(torch.uint8) for tensor in expected], 1)
    assert torch.equal(buffer[rows].cpu(), packed.cpu())
    assert not buffer[[0, 4, 5]].any()
