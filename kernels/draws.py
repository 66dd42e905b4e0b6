"""How a token is drawn: what the sampling kernels and their reference must agree on.

The token is the one with the highest logit / temperature + Gumbel noise among those that top-k and
top-p allow. The noise is a hash of (seed, position, token id), so a draw depends on no other
request, and a sequence that continues elsewhere draws the same noise.
"""

import numpy as np
from numpy.typing import NDArray

DRAW = np.dtype(
    [("key", "<u8"), ("temperature", "<f4"), ("top_p", "<f4"), ("top_k", "<i4"), ("slot", "<i4")]
)
DRAW_WORDS = DRAW.itemsize // 4

GREEDY_BELOW = 1e-6
"""Colder draws are greedy, so that logit / temperature stays finite."""

UNMASKED = -1
"""A row's mask code. A higher one numbers a mask, in which bit t % 32 of word t // 32 allows token
t. A lower one forces the token UNMASKED - 1 - code."""

MULTIPLIERS = (0x9E3779B1, 0x7FEB352D, 0x846CA68B)


def noise_keys(seeds: NDArray[np.uint64], positions: NDArray[np.int32]) -> NDArray[np.uint64]:
    """SplitMix64, stepped to each position."""
    key = seeds * 0xD1342543DE82EF95 + positions.astype(np.uint64) * 0x9E3779B97F4A7C15
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9
    key = (key ^ key >> 27) * 0x94D049BB133111EB
    return (key ^ key >> 31).astype(np.uint64, copy=False)


def gumbel(key: int, tokens: NDArray[np.uint32]) -> NDArray[np.float32]:
    first, second, third = MULTIPLIERS
    bits = tokens * first + (key & 0xFFFFFFFF)
    bits = (bits ^ bits >> 16) * second + (key >> 32)
    bits = (bits ^ bits >> 15) * third
    bits ^= bits >> 16
    # Large noise comes from small values, where a float has the most precision.
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    noise: NDArray[np.float32] = -np.log(-np.log1p(-uniform))
    return noise
