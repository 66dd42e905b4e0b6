"""Tensors whose memory can go back to the device. They and their views stay the same objects."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, UntypedStorage


def sizes_of(tensors: Iterable[Tensor]) -> dict[UntypedStorage, int]:
    """Views give the same storage object."""
    return {each.untyped_storage(): each.untyped_storage().nbytes() for each in tensors}


class Memory:
    """They come back at other addresses, so no CUDA graph survives a release."""

    def __init__(
        self, tensors: Callable[[], Iterable[Tensor]], kept: bool, zeroed: bool = False
    ) -> None:
        """If `kept`, the host has their contents meanwhile."""
        self._tensors, self._kept, self._zeroed = tensors, kept, zeroed
        self._sizes: dict[UntypedStorage, int] = {}
        self._copies: dict[UntypedStorage, UntypedStorage] = {}
        self.released = False

    def release(self) -> None:
        """Each of these two does all or nothing."""
        if not self.released:
            self._sizes = sizes_of(self._tensors())
            self._copies = {storage: storage.cpu() for storage in self._sizes if self._kept}
            self._shrink()
            self.released = True

    def resume(self) -> None:
        if not self.released:
            return
        try:
            for storage, size in self._sizes.items():
                storage.resize_(size)
        except BaseException:
            self._shrink()
            raise
        for storage in self._sizes:
            if self._kept:
                storage.copy_(self._copies.pop(storage))
            elif self._zeroed:
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).zero_()
        self._sizes, self.released = {}, False

    def _shrink(self) -> None:
        for storage in self._sizes:
            storage.resize_(0)
        torch.cuda.empty_cache()
