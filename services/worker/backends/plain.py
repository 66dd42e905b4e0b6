"""Steps in batched torch: the path of a CPU."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from radixmesh.arrays import Ints
from radixmesh.kernels import reference
from radixmesh.services.worker.backends import Pool, Sampled
from radixmesh.services.worker.layers import Attention, Linear, Model, Norm, Residual
from radixmesh.services.worker.slots import Step, ragged_range


class PlainBackend:
    asynchronous = False

    def __init__(self, model: Model, pool: Pool, num_slots: int) -> None:
        self._model, self._pool = model, pool
        self._last_tokens = np.zeros(num_slots, np.int32)

    def run(self, step: Step) -> Sampled:
        tokens = step.tokens.copy()
        tokens[tokens < 0] = self._last_tokens[~tokens[tokens < 0]]
        hidden = self._model.forward(PlainOps(step, tokens, self._pool))
        logits = _linear(hidden, self._model.head)
        sampled = reference.sample(logits, step.draws)
        self._last_tokens[step.slots] = sampled.cpu().numpy()
        return Sampled(logits, sampled, np.arange(len(step.slots), dtype=np.int32))


@dataclass
class _Bundle:
    """Spans that attend in one call: equally many rows, and contexts of similar length."""

    rows: Tensor
    pages: Tensor
    visible: Tensor


class PlainOps:
    def __init__(self, step: Step, tokens: Ints, pool: Pool) -> None:
        self._pool = pool
        page_size = pool.cache.shape[4]
        positions = ragged_range(step.starts, step.counts)
        pages = step.page_table[step.slots.repeat(step.counts), positions // page_size]
        row_ends = step.counts.cumsum()
        self._tokens = self._tensor(tokens)
        self._rope = pool.rope[self._tensor(positions)]
        self._cells = self._tensor(pages * page_size + positions % page_size)
        self._last_rows = self._tensor(row_ends - 1)

        num_pages = -(-(step.starts + step.counts) // page_size)
        kinds = step.counts * 64 + np.log2(num_pages).astype(np.int32)
        self._bundles = []
        for kind in np.unique(kinds):
            spans = np.flatnonzero(kinds == kind)
            rows = row_ends[spans, None] + np.arange(-step.counts[spans[0]], 0)
            width = num_pages[spans].max()
            visible = np.arange(width * page_size) <= positions[rows][:, None, :, None]
            self._bundles.append(
                _Bundle(
                    self._tensor(rows),
                    self._tensor(step.page_table[step.slots[spans], :width]),
                    torch.from_numpy(visible).to(pool.cache.device),
                )
            )

    def _tensor(self, indices: NDArray[np.integer]) -> Tensor:
        return torch.from_numpy(indices).to(self._pool.cache.device, torch.int64)

    def embed(self, table: Tensor) -> Residual:
        return Residual(table[self._tokens])

    def normalize(self, stream: Residual, norm: Norm) -> Tensor:
        return _norm(stream.value, norm)

    def project(self, stream: Residual, norm: Norm, linear: Linear) -> Tensor:
        return _linear(_norm(stream.value, norm), linear)

    def accumulate(self, stream: Residual, x: Tensor, linear: Linear) -> None:
        stream.value += _linear(x, linear)

    def last_rows(self, x: Tensor) -> Tensor:
        return x[self._last_rows]

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        cache = self._pool.cache[attention.index]
        _, kv_heads, _, _, size = cache.shape
        heads = qkv.view(len(qkv), -1, size)
        queries, keys, values = heads.split([self._pool.num_heads, kv_heads, kv_heads], dim=1)
        queries = reference.rotate(_norm(queries, attention.query_norm), self._rope)
        keys = reference.rotate(_norm(keys, attention.key_norm), self._rope)
        # Masked cells are still multiplied by zero, so a NaN would reach the page's next owner.
        stored = torch.stack([keys, values]).transpose(1, 2).nan_to_num_(0, 0, 0)
        cache.view(2, kv_heads, -1, size).index_copy_(2, self._cells, stored)
        mixed = torch.empty_like(queries)
        for bundle in self._bundles:
            mixed[bundle.rows] = reference.paged_attention(
                queries[bundle.rows], cache, bundle.pages, bundle.visible
            )
        return mixed.flatten(1)


def _norm(x: Tensor, norm: Norm | None) -> Tensor:
    return reference.rms_norm(x, norm.weight, norm.eps) if norm else x


def _linear(x: Tensor, linear: Linear) -> Tensor:
    y = functional.linear(x, linear.weight, linear.bias)
    return reference.gate(y) if linear.gated else y
