"""A step's operations with a way in and a way out: input embeddings, and every row's state."""

import numpy as np
import torch
from torch import Tensor

from radixmesh.arrays import Ints
from radixmesh.kernels import reference
from radixmesh.services.worker.backends import States
from radixmesh.services.worker.layers import Attention, Linear, Norm, Ops, Residual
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
        return self

    def embed(self, table: Tensor) -> Residual:
        stream, step = self._ops.embed(table), self._step
        first_rows = dict(zip(step.slots, self._row_ends - step.counts, strict=True))
        for given in step.embeddings:
            values = np.frombuffer(given.values, "<f4").reshape(-1, table.shape[1])
            rows = stream.value[int(first_rows[given.slot]) :][: len(values)]
            rows.copy_(upload(values, table.device, torch.float32))
        return stream

    def project(self, stream: Residual, norm: Norm, linear: Linear) -> Tensor:
        return self._ops.project(stream, norm, linear)

    def accumulate(self, stream: Residual, x: Tensor, linear: Linear) -> None:
        self._ops.accumulate(stream, x, linear)

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        return self._ops.attend(qkv, attention)

    def last_rows(self, x: Tensor) -> Tensor:
        """The other rows stay until `normalize` has seen them."""
        return x

    def normalize(self, stream: Residual, norm: Norm) -> Tensor:
        value = stream.value
        if stream.pending is not None:
            value = (value + stream.pending.sum(0)).to(value.dtype)
        self.states = States(reference.rms_norm(value, norm.weight, norm.eps), self._row_ends - 1)
        return self._ops.normalize(Residual(self._ops.last_rows(value)), norm)
