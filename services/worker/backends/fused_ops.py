"""A model's operations as Triton kernels, or as cuBLAS where that is faster."""

from dataclasses import dataclass

import torch
from torch import Tensor

from radixmesh.kernels import attention as paged
from radixmesh.kernels import attention_hopper, rowwise
from radixmesh.kernels.matmul import choose_tiling, matmul
from radixmesh.kernels.matvec import matvec
from radixmesh.kernels.rotary import rotate_and_store
from radixmesh.services.worker.backends import Pool
from radixmesh.services.worker.layers import Attention, Linear, Norm, Residual


@dataclass
class FusedOps:
    """Reads the step only from device memory, so one CUDA graph serves every step of its size."""

    pool: Pool
    last_tokens: Tensor
    tokens: Tensor
    cells: Tensor
    span_ends: Tensor | None
    """The last row of each span, or None if there are no wide items and so all rows are."""
    work: paged.Work
    hidden: Tensor
    """Where the head finds the final hidden states."""

    def embed(self, table: Tensor) -> Residual:
        return Residual(rowwise.embed(table, self.tokens, self.last_tokens))

    def normalize(self, stream: Residual, norm: Norm) -> Tensor:
        return _normalize(self.hidden, stream, norm)

    def project(self, stream: Residual, norm: Norm, linear: Linear) -> Tensor:
        x = stream.value
        out = x.new_empty(len(x), len(linear.weight) // (2 if linear.gated else 1))
        if len(x) > 1:
            return apply(out, _normalize(torch.empty_like(x), stream, norm), linear)
        fused = norm.weight, norm.eps
        return matvec(out, x, linear.weight, linear.bias, norm=fused, gated=linear.gated)

    def accumulate(self, stream: Residual, x: Tensor, linear: Linear) -> None:
        if len(x) == 1:
            matvec(stream.value, x, linear.weight, linear.bias, add=True)
        elif tiling := choose_tiling(len(x), linear.weight, gated=False, in_parts=True):
            parts = x.new_empty(tiling.parts, *stream.value.shape, dtype=torch.float32)
            stream.pending = matmul(parts, x, linear.weight, linear.bias, tiling)
        else:
            stream.value.addmm_(x, linear.weight.T)
            if linear.bias is not None:
                stream.value += linear.bias

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        _, _, kv_heads, _, *page = self.pool.cache.shape
        cache, work = self.pool.cache[attention.index].view(-1, 2, kv_heads, *page), self.work
        query, key = attention.query_norm, attention.key_norm
        norms = (query.weight, key.weight, key.eps) if query and key else None
        rotate_and_store(qkv, cache, self.pool.rope, work.positions, self.cells, norms)
        mixed = qkv.new_empty(len(qkv), self.pool.num_heads * cache.shape[-1])
        if wide := self.span_ends is not None:
            kernels = attention_hopper if attention_hopper.suits(cache) else paged
            kernels.attend_wide(mixed, qkv, cache, work)
        paged.attend_narrow(mixed, qkv, cache, work, after_wide=wide)
        return mixed

    def last_rows(self, x: Tensor) -> Tensor:
        return x if self.span_ends is None else torch.index_select(x, 0, self.span_ends)


def _normalize(out: Tensor, stream: Residual, norm: Norm) -> Tensor:
    pending, stream.pending = stream.pending, None
    return rowwise.add_norm(out, stream.value, pending, norm.weight, norm.eps)


def apply(out: Tensor, x: Tensor, linear: Linear) -> Tensor:
    weight, bias, gated = linear.weight, linear.bias, linear.gated
    if len(x) == 1:
        return matvec(out, x, weight, bias, gated=gated)
    if tiling := choose_tiling(len(x), weight, gated=gated, in_parts=False):
        return matmul(out, x, weight, bias, tiling, gated)
    y = x.new_empty(len(x), len(weight)) if gated else out
    if bias is None:
        torch.mm(x, weight.T, out=y)
    else:
        torch.addmm(bias, x, weight.T, out=y)
    return rowwise.gate(out, y) if gated else out
