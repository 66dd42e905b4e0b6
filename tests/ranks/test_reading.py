"""A rank reads only its own slices of a checkpoint."""

import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from radixmesh.services.worker.group import Group, Team
from radixmesh.services.worker.loading import load_engine
from radixmesh.settings import Settings
from tests.families.tiny import case
from tests.families.trial import SIZES


class Reads(TorchDispatchMode):
    """Counts the numbers that operations take from matrices in a file's mappings."""

    def __init__(self, path):
        super().__init__()
        self.count, self._path, self._mapped = 0, str(path), []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        if not self._mapped:
            maps = psutil.Process().memory_maps(grouped=False)
            ends = [one.addr.split("-") for one in maps if one.path == self._path]
            self._mapped = [range(int(low, 16), int(high, 16)) for low, high in ends]
        for given in () if self._is_mapped(tree_leaves(result)[0]) else tree_leaves(arguments):
            if self._is_mapped(given) and given.ndim > 1:
                self.count += (
                    result if operation is torch.ops.aten.index.Tensor else given
                ).numel()
        return result

    def _is_mapped(self, value):
        return torch.is_tensor(value) and any(value.data_ptr() in one for one in self._mapped)


@pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's list of mappings")
@pytest.mark.parametrize("expert_groups", [1, 4])
def test_four_ranks_each_read_a_quarter(tmp_path, expert_groups):
    model = case("mixtral", vocab_size=320, num_key_value_heads=4, num_local_experts=8)(tmp_path)
    sizes = {name: one.numel() for name, one in model.named_parameters() if one.ndim > 1}
    routers = sum(size for name, size in sizes.items() if name.endswith("gate.weight"))
    for rank in range(4):
        group = Group(rank, 4)
        with Reads(tmp_path / "model.safetensors") as reads:
            settings = Settings(str(tmp_path), device="cpu", dtype="float32", **SIZES)
            load_engine(settings, Team(group, group, expert_groups=expert_groups))
        assert reads.count == (sum(sizes.values()) - routers) // 4 + routers
