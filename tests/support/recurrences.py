"""Recurrent layers and steps by themselves, with the formulas a token at a time as reference."""

import numpy as np
import torch
from torch.nn.functional import silu, softplus

from radixmesh.services.worker.layers import Cache
from radixmesh.services.worker.parts.recurrence import Recurrence

KINDS = "mamba", "delta", "columns"


def random_layer(kind, heads, states, dtype, state_dtype=torch.float32, width=4):
    """On the default device. Its heads remember for ten tokens to a thousand."""
    channels = sum(heads.channels)
    recent = Cache((width - 1, channels), state=True)
    state = Cache((heads.count, heads.size, heads.key_size), state=True)
    recent.tensor = torch.randn(states, *recent.shape, dtype=dtype)
    state.tensor = torch.randn(states, *state.shape, dtype=state_dtype)
    return Recurrence(
        torch.randn(width, channels) / 2,
        torch.randn(channels) / 2,
        recent,
        state,
        -torch.logspace(-3, -1, heads.count),
        torch.randn(heads.count, heads.key_size if kind == "columns" else 1),
        torch.randn(heads.count) if kind == "mamba" else None,
    )


def random_inputs(layer, rows):
    """qkv, a and b, as columns of one projection."""
    widths = [len(layer.bias), layer.shifts.numel(), len(layer.rates)]
    qkv, a, b = torch.randn(rows, sum(widths), dtype=layer.recent.tensor.dtype).split(widths, 1)
    return qkv, a, b if layer.skips is None else None


def describe(spans, entries, rows):
    """The table and the positions of spans given as (slot, start, count), with padding."""
    slots, starts, counts = np.array(spans).T
    table, positions = np.zeros((entries, 3), np.int32), np.zeros(rows, np.int32)
    table[: len(spans)] = np.array([counts.cumsum() - counts, counts, slots]).T
    positions[: counts.sum()] = np.concatenate([*map(np.arange, starts, starts + counts)])
    return torch.tensor(table), torch.tensor(positions)


def by_token(layer, spans, qkv, a, b):
    """The outputs, states and recent inputs that the step should leave, in float64."""
    states, recents = layer.state.tensor.double(), layer.recent.tensor.double()
    heads, size, key_size = layer.state.shape
    outputs = []
    for slot, position in (
        (s, p) for s, start, count in spans for p in range(start, start + count)
    ):
        row, state = len(outputs), states[slot]
        if position == 0:
            states[slot] = recents[slot] = 0
        seen = torch.cat([recents[slot], qkv[row, None]])
        recents[slot] = seen[1:]
        x = silu((seen * layer.taps).sum(0) + layer.bias)
        qk, v = x[: -heads * size].view(2, -1, key_size, 1), x[-heads * size :].view(heads, -1, 1)
        q, k = qk.repeat_interleave(heads // qk.shape[1], 1)
        step = softplus(a[row].double().view(heads, -1) + layer.shifts)[:, None]
        state *= (step * layer.rates[:, None, None]).exp()
        if b is None:
            state += step * v @ k.mT
            outputs.append(state @ q + layer.skips[:, None, None] * v)
        else:
            q, k = (each / (each.mT @ each + 1e-6).sqrt() for each in (q, k))
            state += b[row, :, None, None].double().sigmoid() * (v - state @ k) @ k.mT
            outputs.append(state @ q / key_size**0.5)
    return torch.stack(outputs).flatten(1), states, recents
