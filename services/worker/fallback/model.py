"""Runs transformers' modules on a step's rows.

Each row goes in as a sequence of its own, one token long. So nothing but our attention can carry
anything from one row to another, whatever the modules do.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from radixmesh.services.worker.layers import Attention, Embedding, Linear, Ops, Residual, each

IMPLEMENTATION = "radixmesh"

attending: ContextVar[Callable[..., Tensor]] = ContextVar("attending")
"""What transformers' attention calls, since not every model passes arguments down to it."""


@dataclass(frozen=True)
class Mask:
    """What a model asked for. It is no tensor, so one that reads or changes its mask fails."""

    sees: Callable[..., Tensor]
    window: int

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError("its attention works on its mask, as with ALiBi or another bias")


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Mask:
    return Mask(mask_function, local_size or 0)


AttentionMaskInterface.register(IMPLEMENTATION, _mask)
AttentionInterface.register(
    IMPLEMENTATION, lambda *given, **named: (attending.get()(*given, **named), None)
)


class Borrowed:
    capturable = True

    def __init__(
        self, module: Any, attentions: list[Attention], head: Linear, logit_cap: float
    ) -> None:
        self.head, self.logit_cap, self._attentions = head, logit_cap, attentions
        table = module.get_input_embeddings()
        self._embedding = Embedding(table.weight, float(getattr(table, "embed_scale", 1)))
        self._run = module.forward
        self._states: list[Tensor] = []
        # The backend has input embeddings to put in, and knows which rows need logits.
        table.forward = lambda ids: self._states.pop()
        module.get_output_embeddings().forward = self._keep

    def _keep(self, states: Tensor) -> Tensor:
        self._states.append(states.flatten(1))
        return states[..., :0]

    def forward(self, ops: Ops) -> Tensor:
        rows = ops.embed(self._embedding).value
        attending.set(partial(_attend, ops, each(self._attentions), rows.dtype))
        self._states = [rows[:, None].to(self._embedding.weight.dtype)]
        self._run(
            input_ids=ops.token_ids()[:, None].long(),
            position_ids=ops.positions[:, None].long(),
            # Without a mask, transformers asks the device whether sequences are packed.
            attention_mask=rows.new_ones(len(rows), 1, dtype=torch.bool),
            use_cache=False,
        )
        states = self._states.pop().to(rows.dtype)
        return ops.finish(Residual(ops.last_rows(states)), None)


def _attend(
    ops: Ops,
    attentions: Iterator[Attention],
    dtype: torch.dtype,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask,
    **_: Any,
) -> Tensor:
    """From [rows, heads, 1, size] to [rows, 1, heads, size]. Narrow heads are filled with zeros."""
    attention = next(attentions)
    size = attention.sight.size
    heads = [
        x if x.shape[-1] == size else functional.pad(x, (0, size - x.shape[-1]))
        for x in (query, key, value)
    ]
    mixed = ops.attend(torch.cat(heads, dim=1).flatten(1).to(dtype), attention)
    mixed = mixed.view(len(query), 1, -1, size)[..., : value.shape[-1]]
    # A model may attend twice before it uses either result.
    return mixed.to(query.dtype, copy=True).contiguous()
