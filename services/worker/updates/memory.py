"""Tensors whose memory can go back to the device. They and their views stay the same objects."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Memory:
    """They come back at other addresses, so no CUDA graph survives a release."""

    def __init__(self, tensors: Iterable[Tensor], kept: bool, zeroed: bool = False) -> None:
        """If `kept`, the host has their contents meanwhile."""
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors}
        self._sizes = [(storage, storage.nbytes()) for storage in storages.values()]
        self._kept, self._zeroed = kept, zeroed
        self._copies: list[UntypedStorage] = []
        self.released = False

    @property
    def nbytes(self) -> int:
        return sum(size for _, size in self._sizes)

    def release(self) -> None:
        """Each of these two does all or nothing."""
        if not self.released:
            self._copies = [storage.cpu() for storage, _ in self._sizes if self._kept]
            self._shrink()
            self.released = True

    def resume(self) -> None:
        if not self.released:
            return
        try:
            for storage, size in self._sizes:
                storage.resize_(size)
        except BaseException:
            self._shrink()
            raise
        for index, (storage, _) in enumerate(self._sizes):
            if self._kept:
                storage.copy_(self._copies[index])
            elif self._zeroed:
                storage.fill_(0)
        self._copies, self.released = [], False

    def _shrink(self) -> None:
        for storage, _ in self._sizes:
            storage.resize_(0)
        torch.cuda.empty_cache()
