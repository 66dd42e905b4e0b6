"""Each kernel's operation in plain torch. Tests compare, and the torch backend runs some."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from radixmesh.kernels.draws import GREEDY_BELOW, UNMASKED, gumbel


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps)


def gate(x: Tensor) -> Tensor:
    return functional.silu(x[:, 0::2]) * x[:, 1::2]


def rotate(heads: Tensor, rope: Tensor) -> Tensor:
    """`heads` is [rows, heads, size], and `rope` the rows' entries of the RoPE table."""
    cos, sin = rope[:, None].chunk(2, dim=-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(heads.dtype)


def paged_attention(queries: Tensor, cache: Tensor, pages: Tensor, visible: Tensor) -> Tensor:
    """Attention of several spans with equally many rows.

    queries: [spans, rows, heads, size]; cache: [2, KV heads, pages, page size, size];
    pages: [spans, pages]; visible: [spans, 1, rows, pages * page size].
    """
    spans, _, _, size = queries.shape
    gathered = cache.index_select(2, pages.flatten()).view(2, cache.shape[1], spans, -1, size)
    keys, values = gathered.transpose(1, 2)
    mixed = functional.scaled_dot_product_attention(
        queries.transpose(1, 2), keys, values, visible, enable_gqa=True
    )
    return mixed.transpose(1, 2)


def mask(logits: Tensor, codes: NDArray[np.int32], bits: NDArray[np.int32]) -> None:
    rows, forced = np.flatnonzero(codes > UNMASKED), np.flatnonzero(codes < UNMASKED)
    banned = np.zeros(logits.shape, np.uint8)
    packed = ~bits[codes[rows]].view(np.uint8)
    banned[rows] = np.unpackbits(packed, axis=1, count=logits.shape[1], bitorder="little")
    banned[forced] = 1
    logits.masked_fill_(torch.from_numpy(banned.view(np.bool_)).to(logits.device), -torch.inf)
    logits[forced.tolist(), (UNMASKED - 1 - codes[forced]).tolist()] = 0


def sample(logits: Tensor, draws: NDArray[np.void]) -> Tensor:
    scores = logits.float().nan_to_num(-torch.inf).cpu().numpy()
    tokens = scores.argmax(axis=1)
    for row, (key, temperature, top_p, top_k, _) in enumerate(draws.tolist()):
        if temperature < GREEDY_BELOW:
            continue
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = (scores[row] - scores[row, tokens[row]]) / temperature
        allowed = np.flatnonzero(scaled >= _least_allowed(scaled, top_p, top_k))
        if len(allowed):  # A row of NaNs has none.
            noise = gumbel(key, allowed.astype(np.uint32))
            tokens[row] = allowed[(scaled[allowed] + noise).argmax()]
    return torch.from_numpy(tokens).to(logits.device, torch.int32)


def _least_allowed(scaled: NDArray[np.float32], top_p: float, top_k: int) -> float:
    """The lowest score that top-k and top-p let through. The highest of `scaled` is 0."""
    least = float(np.partition(scaled, -top_k)[-top_k]) if top_k < len(scaled) else -np.inf
    if top_p < 1:
        total = np.exp(scaled).sum()
        # The tokens below this weigh less than 1 - top_p together, so they need no sorting.
        floor = np.log((1 - top_p) * total / len(scaled) / 2)
        ranked = np.sort(scaled[scaled >= max(least, floor)])[::-1]
        last = np.searchsorted(np.exp(ranked).cumsum(dtype=np.float64), top_p * total)
        if last < len(ranked):
            least = float(ranked[last])
    return least
