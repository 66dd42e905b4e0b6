"""Each kernel's operation in plain torch. The torch backend runs these, and tests compare."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from radixmesh.kernels.draws import GREEDY_BELOW, gumbel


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


def sample(logits: Tensor, draws: NDArray[np.void]) -> Tensor:
    scores = logits.float().nan_to_num(-torch.inf).cpu()
    tokens = scores.argmax(dim=1)
    vocabulary = np.arange(scores.shape[1], dtype=np.uint32)
    for row, (key, temperature, top_p, top_k, _) in enumerate(draws.tolist()):
        if temperature < GREEDY_BELOW:
            continue
        scaled = (scores[row] - scores[row].max()) / temperature
        if top_k < len(scaled) or top_p < 1:
            ranked = scaled.sort(descending=True).values
            nucleus = int((ranked.softmax(0).cumsum(0) < top_p).sum()) + 1
            kept = min(top_k, nucleus if top_p < 1 else top_k, len(ranked))
            scaled[scaled < ranked[kept - 1]] = -torch.inf
        tokens[row] = (scaled + torch.from_numpy(gumbel(key, vocabulary))).argmax()
    return tokens.to(logits.device, torch.int32)
