"""Steps in batched torch: the path of a CPU."""

import numpy as np
import torch
from torch import Tensor

from radixmesh.arrays import Ints
from radixmesh.kernels import reference
from radixmesh.services.worker.backends import Edit, Masks, Pool, Sampled, Scores, States, Wrap
from radixmesh.services.worker.backends.plain_attention import PagedAttention, on_device
from radixmesh.services.worker.backends.plain_layers import apply, normalize, prepare
from radixmesh.services.worker.layers import Attention, Linear, Model, Norm, Ops, Residual
from radixmesh.services.worker.slots import Step


class PlainBackend:
    asynchronous = False

    def __init__(self, model: Model, pool: Pool, num_slots: int) -> None:
        if pool.cache.is_cpu:
            prepare(model)
        self._model, self._pool = model, pool
        self._last_tokens = np.zeros(num_slots, np.int32)

    def forward(self, step: Step, wrap: Wrap | None = None) -> States:
        tokens = step.tokens.copy()
        tokens[tokens < 0] = self._last_tokens[~tokens[tokens < 0]]
        rows = np.arange(len(step.slots), dtype=np.int32)
        # Else torch searches each packed weight for overrides, which takes as long as a product.
        with torch._C.DisableTorchFunction():
            ops: Ops = PlainOps(step, tokens, self._pool)
            return States(self._model.forward(wrap(ops, rows) if wrap else ops), rows)

    def sample(
        self, step: Step, states: States, edit: Edit | None = None, masks: Masks | None = None
    ) -> Sampled:
        logits = self.logits(states.hidden)
        if masks:
            self.mask(logits, masks)
        scores, draws = edit(logits) if edit else Scores(logits), step.draws
        if scores.kept is not None:
            draws = draws.copy()
            draws["top_p"] /= scores.kept.cpu().numpy()
        tokens = reference.sample(scores.values, draws)
        self._last_tokens[step.slots] = tokens.cpu().numpy()
        return Sampled(logits, tokens)

    def mask(self, scores: Tensor, masks: Masks) -> None:
        reference.mask(scores, masks.codes, masks.bits.numpy())

    def logits(self, hidden: Tensor) -> Tensor:
        return apply(hidden, self._model.head)


class PlainOps:
    """Activations have the pool's dtype, which on a CPU is float32 whatever the weights' is."""

    def __init__(self, step: Step, tokens: Ints, pool: Pool) -> None:
        self._dtype = pool.cache.dtype
        self._tokens = on_device(tokens, pool)
        self._last_rows = on_device(step.counts.cumsum() - 1, pool)
        self._attention = PagedAttention(step, pool)

    def embed(self, table: Tensor) -> Residual:
        return Residual(table[self._tokens].to(self._dtype))

    def normalize(self, stream: Residual, norm: Norm) -> Tensor:
        return normalize(stream.value, norm)

    def project(self, stream: Residual, norm: Norm, linear: Linear) -> Tensor:
        return apply(normalize(stream.value, norm), linear)

    def accumulate(self, stream: Residual, x: Tensor, linear: Linear) -> None:
        stream.value.add_(apply(x, linear))

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        return self._attention.attend(qkv, attention)

    def last_rows(self, x: Tensor) -> Tensor:
        return x[self._last_rows]
