"""A step's operations with a way in and a way out: input embeddings, and every row's state."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from radixmesh.arrays import Ints
from radixmesh.services.worker.backends import States
from radixmesh.services.worker.layers import Embedding, Norm, Ops, Residual
from radixmesh.services.worker.slots import Step
from radixmesh.services.worker.transfers import upload


class Tap:
    states: States
    """After the forward pass: all rows, so that a span's earlier tokens come before its last."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def wrap(self, ops: Ops, places: Ints) -> Ops:
        self._ops = ops
        self._row_ends: Ints = self._step.counts[places.argsort()].cumsum(dtype=np.int32)[places]
        return cast(Ops, self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, embedding: Embedding) -> Residual:
        stream, step = self._ops.embed(embedding), self._step
        first_rows = dict(zip(step.slots, self._row_ends - step.counts, strict=True))
        for given in step.embeddings:
            values = np.frombuffer(given.values, "<f4").reshape(-1, stream.value.shape[1])
            rows = stream.value[int(first_rows[given.slot]) :][: len(values)]
            rows.copy_(upload(values, rows.device, torch.float32))
        return stream

    def last_rows(self, x: Tensor) -> Tensor:
        """The other rows stay until `finish` has seen them."""
        return x

    def finish(self, stream: Residual, norm: Norm | None) -> Tensor:
        hidden = self._ops.norm(stream, norm) if norm else stream.value
        self.states = States(hidden, self._row_ends - 1)
        return self._ops.finish(Residual(self._ops.last_rows(stream.value)), norm)
