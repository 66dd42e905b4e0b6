"""The branch of ordinary attention, with grouped queries."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from radixmesh.errors import StartupError
from radixmesh.services.worker.layers import Attention, Cache, Norm, Ops, Residual, Sight
from radixmesh.services.worker.parts.decoder import Branch
from radixmesh.services.worker.parts.matrix import Indices, Matrix
from radixmesh.services.worker.parts.scope import Scope


class Projections(NamedTuple):
    query: Matrix
    key: Matrix
    value: Matrix
    output: Matrix

    @staticmethod
    def of(scope: Scope, bias: bool = False, output_bias: bool = False) -> "Projections":
        """Under their usual names."""
        config, hidden = scope.config, scope.config.hidden_size
        queries, keys = config.num_heads * config.head_size, config.num_kv_heads * config.head_size
        return Projections(
            scope.matrix("q_proj", queries, hidden, bias),
            scope.matrix("k_proj", keys, hidden, bias),
            scope.matrix("v_proj", keys, hidden, bias),
            scope.matrix("o_proj", hidden, queries, output_bias),
        )


class SelfAttention(Branch):
    mixes_tokens = True

    def __init__(
        self,
        scope: Scope,
        norm: Norm,
        projections: Projections,
        rope: Tensor | None,
        *,
        interleaved: bool = False,
        head_norms: tuple[Norm, Norm] | None = None,
        scale: float = 0,
        window: int = 0,
        chunked: bool = False,
        cap: float = 0,
        sinks: Tensor | None = None,
        query_gains: Tensor | None = None,
        post_norm: Norm | None = None,
    ) -> None:
        """`interleaved`: RoPE turns neighbours. `Sight` and `Attention` explain the rest."""
        query, key, value, output = projections
        size = scope.config.head_size
        heads, kv_heads = len(query) // size, len(key) // size
        if heads % kv_heads or size % 2:
            raise StartupError(f"{heads} heads of size {size} cannot share {kv_heads} KV heads")
        own = scope.group.share(heads, "attention heads", size)
        own_keys = scope.group.share(kv_heads, "KV heads", size, copies=True)
        query, key, value = query[own], key[own_keys], value[own_keys]
        if rope is not None and (interleaved or rope.shape[1] < size):
            order = _pairs_in_halves(size, rope.shape[1], interleaved)
            query, key = (m[np.arange(len(m)).reshape(-1, size)[:, order]] for m in (query, key))
            if head_norms:
                first, second = (replace(one, weight=one.weight[order]) for one in head_norms)
                head_norms = first, second
        if sinks is not None:
            sinks = scope.load(sinks[own.start // size : own.stop // size], torch.float32)
        window = window if window < scope.context else 0
        sight = Sight(len(query) // size, len(key) // size, size, window, chunked and window > 0)
        cache = scope.keep(Cache((2, sight.kv_heads, size), sight))
        query_norm, key_norm = head_norms or (None, None)
        self.norm, self.post_norm = norm, post_norm
        self.qkv = scope.linear(query, key, value)
        self.attention = Attention(
            sight, cache, scale or size**-0.5, rope, query_norm, key_norm, cap, sinks, query_gains
        )
        self.output = scope.summed(output, own)

    def begin(self, ops: Ops, stream: Residual) -> Tensor:
        return ops.attend(ops.project(stream, self.norm, self.qkv), self.attention)


def _pairs_in_halves(size: int, turned: int, interleaved: bool) -> Indices:
    """An order of a head's numbers in which each half starts with its side of the turned pairs.

    Scores are the same in any order, so the backends need to know only this one.
    """
    pairs = np.arange(turned).reshape(-1, 2).T if interleaved else np.arange(turned).reshape(2, -1)
    halves: Indices = np.concatenate([pairs, np.arange(turned, size).reshape(2, -1)], axis=1)
    return halves.ravel()
