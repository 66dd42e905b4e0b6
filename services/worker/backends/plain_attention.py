"""Paged attention in plain torch, which reads a decoding sequence's KV where it lies.

Both of attention's products are weighted sums of rows of the pool, which `embedding_bag` forms
without gathering the rows first. For that a page of keys is stored transposed, as [head size, page
size]: its scores are the sum of its rows, weighted by the query.

No result depends on a cell past its sequence's end, so such cells may hold anything, even NaN.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from radixmesh.arrays import Ints
from radixmesh.services.worker.backends import Pool
from radixmesh.services.worker.backends.plain_layers import normalize
from radixmesh.services.worker.layers import Attention
from radixmesh.services.worker.slots import Step, ragged_range


def on_device(array: NDArray[np.generic], pool: Pool) -> Tensor:
    return torch.from_numpy(array).to(pool.cache.device)


class PagedAttention:
    """One step's attention. All indices are worked out once, and serve every layer."""

    def __init__(self, step: Step, pool: Pool) -> None:
        self._pool = pool
        _, _, kv_heads, num_pages, page_size, size = pool.cache.shape
        positions = ragged_range(step.starts, step.counts)
        cos, sin = pool.rope[on_device(positions, pool), None].chunk(2, dim=-1)
        self._cos, self._sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

        pages = step.page_table[step.slots.repeat(step.counts), positions // page_size]
        corners = (pages[:, None] + np.arange(2 * kv_heads) * num_pages) * page_size * size
        keys, values = np.split(corners[..., None], 2, axis=1)
        offsets, dims = (positions % page_size)[:, None, None], np.arange(size)
        cells = np.hstack([keys + dims * page_size + offsets, values + offsets * size + dims])
        self._cells = on_device(cells, pool)

        ends, first_rows = step.starts + step.counts, step.counts.cumsum() - step.counts
        widths = -(-ends // page_size)
        self._parts: list[tuple[slice | Tensor, _Chunk | _Bundle]] = []
        for span in np.flatnonzero(step.counts > 1):
            rows = slice(first_rows[span], first_rows[span] + step.counts[span])
            table = step.page_table[step.slots[span], : widths[span]]
            self._parts.append((rows, _Chunk(table, step.starts[span], ends[span], pool)))
        kinds = np.where(step.counts == 1, np.log2(widths).astype(np.int32), -1)
        for kind in np.unique(kinds[kinds >= 0]):
            spans = np.flatnonzero(kinds == kind)
            tables = step.page_table[step.slots[spans], : widths[spans].max()]
            bundle = _Bundle(tables, ends[spans], pool)
            self._parts.append((on_device(first_rows[spans], pool), bundle))

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        cache, num_heads = self._pool.cache[attention.index], self._pool.num_heads
        _, kv_heads, _, _, size = cache.shape
        heads = qkv.view(qkv.shape[0], -1, size)
        queries, turned = heads[:, :num_heads], heads[:, :-kv_heads]
        if attention.query_norm and attention.key_norm:
            queries.copy_(normalize(queries, attention.query_norm))
            turned[:, num_heads:] = normalize(turned[:, num_heads:], attention.key_norm)
        torch.addcmul(turned * self._cos, turned.roll(size // 2, 2), self._sin, out=turned)
        cache.put_(self._cells, heads[:, num_heads:])
        if len(self._parts) == 1:
            return self._parts[0][1].attend(queries, cache)
        mixed = qkv.new_empty(qkv.shape[0], num_heads * size)
        for rows, part in self._parts:
            mixed[rows] = part.attend(queries[rows], cache)
        return mixed


class _Chunk:
    """A span of several rows, which share the cost of gathering its KV."""

    def __init__(self, pages: Ints, start: int, end: int, pool: Pool) -> None:
        self._pages, self._end = on_device(pages, pool), end
        self._mask = None
        if start:
            self._mask = pool.cache.new_full((end - start, end), -torch.inf).triu_(start + 1)

    def attend(self, queries: Tensor, cache: Tensor) -> Tensor:
        _, kv_heads, _, page_size, size = cache.shape
        keys, values = cache.index_select(2, self._pages)
        keys = keys.view(kv_heads, -1, size, page_size).mT.contiguous()
        mixed = functional.scaled_dot_product_attention(
            queries.transpose(0, 1)[None],
            keys.view(1, kv_heads, -1, size)[:, :, : self._end],
            values.view(1, kv_heads, -1, size)[:, :, : self._end],
            self._mask,
            is_causal=self._mask is None,
            enable_gqa=True,
        )
        return mixed[0].transpose(0, 1).flatten(1)


class _Bundle:
    """Spans of one row each, with contexts of similar length, padded to the longest."""

    def __init__(self, tables: Ints, ends: Ints, pool: Pool) -> None:
        _, _, kv_heads, num_pages, page_size, size = pool.cache.shape
        spans, width = tables.shape
        self._shape = spans, pool.num_heads, width, size
        positions = np.arange(width * page_size)
        beyond = positions >= ends[:, None]
        self._beyond = on_device(beyond[:, None], pool)
        # Padding reads the sequence's own first cell, with a weight of zero.
        positions = np.where(beyond, 0, positions)
        pages = np.take_along_axis(tables, positions // page_size, axis=1)
        firsts = np.arange(pool.num_heads)[:, None] * kv_heads // pool.num_heads * num_pages
        key_pages = pages[:, None, ::page_size] + firsts
        cells = pages * page_size + positions % page_size
        self._keys = _Bags(key_pages[..., None] * size + np.arange(size), pool)
        self._values = _Bags(cells[:, None] + (firsts + kv_heads * num_pages) * page_size, pool)

    def attend(self, queries: Tensor, cache: Tensor) -> Tensor:
        spans, heads, _, size = self._shape
        weights = queries.unsqueeze(2).expand(self._shape) * size**-0.5
        scores = self._keys.sum(cache.view(-1, cache.shape[3]), weights).view(spans, heads, -1)
        weights = scores.masked_fill_(self._beyond, -torch.inf).softmax(2)
        return self._values.sum(cache.view(-1, size), weights).view(spans, -1)


class _Bags:
    """Sets of a table's rows. The last axis of `rows` runs through one set."""

    def __init__(self, rows: NDArray[np.int64], pool: Pool) -> None:
        self._rows = on_device(rows.ravel(), pool)
        self._bounds = on_device(np.arange(0, rows.size + 1, rows.shape[-1]), pool)

    def sum(self, table: Tensor, weights: Tensor) -> Tensor:
        return torch.embedding_bag(
            table, self._rows, self._bounds, False, 0, False, weights.reshape(-1), True
        )[0]
