"""The activations of gated layers, as numbers that the kernels and plain torch agree on."""

from enum import IntEnum


class Gate(IntEnum):
    NONE = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
