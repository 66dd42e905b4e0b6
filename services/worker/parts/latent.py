"""Latent attention: a token keeps one short vector, from which all heads' keys and values follow.

A head's key is keys @ latent, followed by a few numbers that all heads share and RoPE turns. Its
value is values @ latent. With `keys` absorbed into the queries, and `values` applied after the
softmax, that is attention with one KV head, whose values are the start of its keys.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from radixmesh.errors import StartupError
from radixmesh.services.worker.layers import Cache, Norm, Ops, Residual, Sight
from radixmesh.services.worker.parts.decoder import Branch
from radixmesh.services.worker.parts.matrix import Matrix
from radixmesh.services.worker.parts.scope import Scope

_EPS = 1e-6
"""Of the inner norms, whatever the config says of the others."""

_MOST_EXPANDED_KEYS = 1 << 17
_MOST_SCORES = 1 << 26


@dataclass
class Indexer:
    """Chooses the keys that a row sees: those of highest sum(weight * relu(query . key)).

    The sum is over its own heads. They share a key, which has a layer norm. RoPE turns the first
    numbers of its queries and keys.
    """

    heads: int
    cache: Cache
    gains: Tensor
    bias: Tensor
    eps: float = _EPS


@dataclass
class Latent:
    """It takes two inputs, whose rows need not be contiguous.

    Queries: each head's plain and then turned numbers; then the indexer's queries.
    Keys: the latent and the turned numbers; then the indexer's key and its heads' weights.
    """

    sight: Sight
    cache: Cache
    scale: float
    rope: Tensor | None
    norm: Norm
    keys: Tensor
    values: Tensor
    """Both are [heads, a head's numbers, the latent's]."""
    indexer: Indexer | None

    @property
    def query_width(self) -> int:
        """Without the indexer's."""
        return self.sight.heads * (self.keys.shape[1] + self.sight.size - self.sight.latent)


def scratch_shape(sight: Sight, rows: int, context: int, itemsize: int) -> tuple[int, int]:
    """Of the kernels' buffer: keys, and numbers for each, which are a few heads' once expanded.

    An indexer uses it too, with 8 bytes for each key of as many rows as fit.
    """
    width = 256 * min(max(sight.heads, 4), 16) + sight.size - sight.latent
    keys = min((sight.chosen or context) + 2 * rows, _MOST_EXPANDED_KEYS)
    scores = 8 * context * min(rows, max(_MOST_SCORES // context, 1)) if sight.chosen else 0
    return max(keys, scores // (width * itemsize) + 1), width


def step_bytes(sight: Sight, rows: int, context: int, itemsize: int) -> int:
    """That buffer; and queries, outputs and choices, once in the graphs and once outside."""
    keys, width = scratch_shape(sight, rows, context, itemsize)
    row = sight.heads * 2 * sight.size * itemsize + 4 * sight.chosen
    return keys * width * itemsize + 2 * rows * row


class LatentAttention(Branch):
    mixes_tokens = True

    def __init__(
        self,
        scope: Scope,
        norm: Norm,
        rope: Tensor | None,
        *,
        interleaved: bool = True,
        gain: float = 1,
        sparse: bool = False,
    ) -> None:
        """`scope` is the module's own. Its config has DeepSeek's keys. `gain` scales the scores."""
        config, hidden, heads = scope.config, scope.config.hidden_size, scope.config.num_heads
        rank, value = config.size("kv_lora_rank"), config.size("v_head_dim")
        plain, turned = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
        if turned % 2 or (rope is not None and rope.shape[1] != turned):
            raise StartupError(f"qk_rope_head_dim: RoPE must turn all {turned} numbers, in pairs")
        query_rank = config.size("q_lora_rank", None if sparse else 0)
        biased, size = config.flag("attention_bias"), plain + turned
        query = scope.matrix(
            "q_b_proj" if query_rank else "q_proj", heads * size, query_rank or hidden
        )
        query = query[scope.group.share(heads, "attention heads", size)]
        key = scope.matrix("kv_a_proj_with_mqa", rank + turned, hidden, biased)
        if rope is not None and interleaved:
            query, key = _in_halves(query, plain, turned), _in_halves(key, rank, turned)
        queries, keys, indexer, chosen = [query], [key], None, 0
        if sparse:
            indexer, index_query, *index_keys = _indexer(scope / "indexer", query_rank, turned)
            if (most := config.size("index_topk")) < scope.context:
                queries, keys, chosen = [query, index_query], [key, *index_keys], most
                scope.keep(indexer.cache)

        self.norm, self.query = norm, None
        if query_rank:
            self.query_norm = replace(scope.norm("q_a_layernorm", query_rank), eps=_EPS)
            self.query = scope.linear(*queries)
            queries = [scope.matrix("q_a_proj", query_rank, hidden, biased)]
        self.compress, self._split = scope.linear(*queries, *keys), len(queries[0])
        up = scope.matrix("kv_b_proj", heads * (plain + value), rank)
        up = up[scope.group.share(heads, "attention heads", plain + value)]
        sight = Sight(len(query) // size, 1, rank + turned, latent=rank, chosen=chosen)
        up_keys, up_values = up.split(plain, value, groups=sight.heads)
        self.latent = Latent(
            sight,
            scope.keep(Cache((sight.size,), sight)),
            gain * size**-0.5,
            rope,
            replace(scope.norm("kv_a_layernorm", rank), eps=_EPS),
            _by_head(scope, up_keys, plain),
            _by_head(scope, up_values, value),
            indexer if chosen else None,
        )
        output = scope.matrix("o_proj", hidden, heads * value, biased)
        self.output = scope.summed(output, scope.group.share(heads, "attention heads", value))

    def begin(self, ops: Ops, stream: Residual) -> Tensor:
        both = ops.project(stream, self.norm, self.compress)
        queries, keys = both[:, : self._split], both[:, self._split :]
        if self.query:
            queries = ops.project(Residual(queries), self.query_norm, self.query)
        return ops.attend_latent(queries, keys, self.latent)


def _in_halves(matrix: Matrix, plain: int, turned: int) -> Matrix:
    """Neighbours that RoPE turns together move to the two halves. Scores stay the same."""
    order = np.append(np.arange(plain), plain + np.arange(turned).reshape(-1, 2).T)
    return matrix[np.arange(len(matrix)).reshape(-1, len(order))[:, order]]


def _by_head(scope: Scope, matrix: Matrix, size: int) -> Tensor:
    """A CPU multiplies these with activations as they are, which have float32."""
    device = scope.weights.device
    dtype = torch.float32 if device.type == "cpu" else scope.weights.dtype
    weight = torch.empty(len(matrix), len(matrix.columns), device=device, dtype=dtype)
    matrix.read(weight, None)
    return weight.view(-1, size, weight.shape[1])


def _indexer(scope: Scope, query_rank: int, turned: int) -> tuple[Indexer, Matrix, Matrix, Matrix]:
    """Every rank has all of it. Its scales are left out, since they change no order."""
    heads, size = (
        scope.config.size("index_n_heads"),
        scope.config.size("index_head_dim", least=turned),
    )
    gains, bias = (
        scope.load(scope.view(f"k_norm.{n}", size), torch.float32) for n in ("weight", "bias")
    )
    return (
        Indexer(heads, Cache((size,)), gains, bias),
        scope.matrix("wq_b", heads * size, query_rank),
        scope.matrix("wk", size, scope.config.hidden_size),
        scope.matrix("weights_proj", heads, scope.config.hidden_size),
    )
