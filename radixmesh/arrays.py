"""Arrays as they cross links: little-endian int32 in a `bytes` field."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]

ADVANCE = -1
"""The start of a span that continues from the token its slot sampled last."""


def pack(values: Iterable[int]) -> bytes:
    return np.fromiter(values, dtype="<i4").tobytes()


def unpack(data: bytes) -> Ints:
    """A read-only view of `data`."""
    return np.frombuffer(data, dtype="<i4")
