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
    """One step's attention.

    Indices, buffers and views are made once and serve every layer, since at a few rows a torch
    call costs more than its arithmetic.
    """

    def __init__(self, step: Step, pool: Pool) -> None:
        _, _, kv_heads, _, page_size, size = pool.cache.shape
        self._pool, self._layers = pool, pool.cache.unbind()
        positions = ragged_range(step.starts, step.counts)
        self._cells = _cells(step, positions, pool)
        self._cos, self._sin = _rotation(positions, pool)
        self._halves = self._cos.new_empty(self._cos.shape, dtype=pool.cache.dtype)
        heads = self._halves.flatten(2)
        queries, self._stored = heads.split([pool.num_heads, 2 * kv_heads], dim=1)
        self._mixed = heads.new_empty(len(heads), pool.num_heads * size)

        ends, first_rows = step.starts + step.counts, step.counts.cumsum() - step.counts
        widths = -(-ends // page_size)
        self._parts: list[tuple[slice | Tensor, _Chunk | _Bundle]] = []
        for span in np.flatnonzero(step.counts > 1):
            rows = slice(first_rows[span], first_rows[span] + step.counts[span])
            table = step.page_table[step.slots[span], : widths[span]]
            self._parts.append((rows, _Chunk(queries[rows], table, int(ends[span]), pool)))
        kinds = np.where(step.counts == 1, np.log2(widths).astype(np.int32), -1)
        for kind in np.unique(kinds[kinds >= 0]):
            spans = np.flatnonzero(kinds == kind)
            tables = step.page_table[step.slots[spans], : widths[spans].max()]
            bundle = _Bundle(heads, first_rows[spans], tables, ends[spans], pool)
            self._parts.append((on_device(first_rows[spans], pool), bundle))

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        """The result is valid until the next layer attends."""
        if attention.query_norm and attention.key_norm:
            _, _, kv_heads, _, _, size = self._pool.cache.shape
            counts = [self._pool.num_heads, kv_heads, kv_heads]
            queries, keys, _ = qkv.unflatten(1, (-1, size)).split(counts, dim=1)
            queries.copy_(normalize(queries, attention.query_norm))
            keys.copy_(normalize(keys, attention.key_norm))
        halves = qkv.view_as(self._halves)
        torch.addcmul(halves.mul(self._cos), halves.flip(2), self._sin, out=self._halves)
        self._layers[attention.index].put_(self._cells, self._stored)
        if len(self._parts) == 1:
            return self._parts[0][1].attend(attention.index)
        for rows, part in self._parts:
            self._mixed[rows] = part.attend(attention.index)
        return self._mixed


def _cells(step: Step, positions: Ints, pool: Pool) -> Tensor:
    """Where in a layer each number of the rows' keys and values goes: [rows, 2 * heads, size]."""
    _, _, kv_heads, num_pages, page_size, size = pool.cache.shape
    pages = step.page_table[step.slots.repeat(step.counts), positions // page_size]
    corners = (pages[:, None] + np.arange(2 * kv_heads) * num_pages) * page_size * size
    keys, values = corners[:, :kv_heads, None], corners[:, kv_heads:, None]
    offsets, dims = (positions % page_size)[:, None, None], np.arange(size)
    cells = keys + offsets + dims * page_size, values + offsets * size + dims
    return on_device(np.concatenate(cells, axis=1), pool)


def _rotation(positions: Ints, pool: Pool) -> tuple[Tensor, Tensor]:
    """RoPE's factors for all heads, each [rows, heads, 2, size / 2].

    They also scale the queries, and leave the values as they are.
    """
    _, _, kv_heads, _, _, size = pool.cache.shape
    gains = np.repeat(
        np.array([size**-0.5, 1, 0], np.float32), [pool.num_heads, kv_heads, kv_heads]
    )
    table = pool.rope[on_device(positions, pool)].view(-1, 1, 2, size // 2)
    cos, sin = (table * on_device(gains[:, None, None], pool)).unbind(2)
    cos[:, -kv_heads:] = 1
    return torch.stack([cos, cos], 2), torch.stack([-sin, sin], 2)


class _Chunk:
    """A span of several rows, which share the cost of gathering its KV."""

    def __init__(self, queries: Tensor, pages: Ints, end: int, pool: Pool) -> None:
        self._cache, self._queries = pool.cache, queries.transpose(0, 1)[None]
        self._pages, self._end = on_device(pages, pool), end
        self._mask = None
        if start := end - len(queries):
            self._mask = queries.new_full((len(queries), end), -torch.inf).triu_(start + 1)

    def attend(self, layer: int) -> Tensor:
        _, _, kv_heads, _, page_size, size = self._cache.shape
        keys, values = self._cache[layer].index_select(2, self._pages)
        keys = keys.view(kv_heads, -1, size, page_size).mT.contiguous()
        mixed = functional.scaled_dot_product_attention(
            self._queries,
            keys.view(1, kv_heads, -1, size)[:, :, : self._end],
            values.view(1, kv_heads, -1, size)[:, :, : self._end],
            self._mask,
            is_causal=self._mask is None,
            scale=1,
            enable_gqa=True,
        )
        return mixed[0].transpose(0, 1).flatten(1)


class _Bundle:
    """Spans of one row each, with contexts of similar length, padded to the longest."""

    def __init__(self, heads: Tensor, rows: Ints, tables: Ints, ends: Ints, pool: Pool) -> None:
        _, _, kv_heads, num_pages, page_size, size = pool.cache.shape
        self._spans, width = tables.shape
        own_heads = np.arange(pool.num_heads)
        self._heads = heads.view(-1, size)
        self._queries = on_device((rows[:, None] * heads.shape[1] + own_heads).repeat(width), pool)
        positions = np.arange(width * page_size)
        beyond = positions >= ends[:, None]
        self._beyond = on_device(beyond[:, None], pool)
        self._shape = self._spans, pool.num_heads, len(positions)
        # Padding reads the sequence's own first cell, with a weight of zero.
        positions = np.where(beyond, 0, positions)
        pages = np.take_along_axis(tables, positions // page_size, axis=1)
        firsts = own_heads[:, None] * kv_heads // pool.num_heads * num_pages
        key_pages = pages[:, None, ::page_size] + firsts
        cells = (pages * page_size + positions % page_size)[:, None]
        self._keys = _Bags(key_pages[..., None] * size + np.arange(size), page_size, pool)
        self._values = _Bags(cells + (firsts + kv_heads * num_pages) * page_size, size, pool)

    def attend(self, layer: int) -> Tensor:
        scores = self._keys.sum(layer, self._heads.index_select(0, self._queries))
        weights = scores.view(self._shape).masked_fill_(self._beyond, -torch.inf).softmax(2)
        return self._values.sum(layer, weights).view(self._spans, -1)


class _Bags:
    """Sets of a layer's rows of `length` numbers. The last axis of `rows` runs through one set."""

    def __init__(self, rows: NDArray[np.integer], length: int, pool: Pool) -> None:
        self._layers = pool.cache.view(len(pool.cache), -1, length).unbind()
        self._rows = on_device(rows.ravel(), pool)
        self._bounds = on_device(np.arange(0, rows.size + 1, rows.shape[-1]), pool)

    def sum(self, layer: int, weights: Tensor) -> Tensor:
        table, flat = self._layers[layer], weights.view(-1)
        return torch.embedding_bag(table, self._rows, self._bounds, False, 0, False, flat, True)[0]
