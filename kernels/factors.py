"""How the adapters of one linear layer lie in memory, for the kernels and for plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor

BLOCK_RANK = 16
"""Ranks come in blocks of this many, so that a small adapter reads little of a large slot."""


class Factors(NamedTuple):
    """A layer may join several of a checkpoint's modules. Each output belongs to one."""

    a: Tensor
    """[slots, blocks, modules, ranks, inputs]. Slot 1 is the first."""
    b: Tensor
    """[slots, blocks, outputs, ranks], with every scale in it."""
    owners: Tensor
    """[outputs]: the module of each."""
    used: Tensor
    """[1 + slots, modules]: how many blocks each has. The others hold anything."""
    expert_size: int | None = None
    """If this is an expert, the next one's numbers follow so far on, and its `used` at once."""


def finite_limit(dtype: torch.dtype) -> float:
    """In an adapter's rows, an output beyond this, or NaN, becomes zero.

    Keys and values must be finite even after RoPE: attention multiplies what a page's last owner
    left there by zero. So an adapter that overflows spoils only its own requests.
    """
    return 2.0**15 if dtype == torch.float16 else 2.0**40
