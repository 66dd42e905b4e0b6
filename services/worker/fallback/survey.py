"""Finds out what a model's attention and head do, and whether ours do the same.

One prompt runs twice: as a sequence through the model's own attention, and then row by row, as
steps will. Each layer of the second run must agree with the first and then goes on from the
first's result, so that rounding does not add up and half precision hides no fault.
"""

import logging
import sys
import warnings
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from radixmesh.errors import StartupError
from radixmesh.services.worker.fallback.model import IMPLEMENTATION, Borrowed, Mask, attending
from radixmesh.services.worker.layers import (
    Attention,
    Cache,
    Embedding,
    Linear,
    Ops,
    Residual,
    Sight,
)
from radixmesh.services.worker.parts.scope import Scope

log = logging.getLogger(__name__)

_PROMPT_TOKENS = 24
_HARMLESS = "position_ids", "cache_position"


def survey(module: Any, scope: Scope) -> Borrowed:
    config, weights = scope.config, scope.weights
    output, shape = module.get_output_embeddings(), (config.vocab_size, config.hidden_size)
    for layer in output, module.get_input_embeddings():
        if not hasattr(layer, "weight") or layer.weight.shape != shape:
            raise StartupError(f"its embeddings and its output layer are not both of shape {shape}")
    seeded = torch.Generator().manual_seed(0)
    tokens = torch.randint(shape[0], [min(_PROMPT_TOKENS, scope.context)], generator=seeded)
    tokens = tokens.to(weights.device)

    module.set_attn_implementation(IMPLEMENTATION)
    attending.set(own := _OwnAttention(scope))
    expected = module(tokens[None], use_cache=False).logits[0]
    if not own.layers:
        raise StartupError("it has no attention that ours can replace")
    attending.set(_OwnAttention(replace(scope, caches=[])))
    scale, cap = _after_head(module, tokens)
    weight, bias = (
        x if x is None or scale == 1 else x * scale for x in (output.weight, output.bias)
    )
    model = Borrowed(module, own.layers, Linear(weight, bias), cap)

    logits = functional.linear(model.forward(cast(Ops, _Rows(tokens, own.results))), weight, bias)
    logits = (logits.float() / cap).tanh() * cap if cap else logits
    _compare(logits, expected, "its logits")
    log.warning(
        "%s runs as the modules of transformers %s over our attention, not as a family of ours",
        *(config.architecture, transformers.__version__),
    )
    if weights.device.type == "cuda" and not _never_waits(model, weights.device):
        model.capturable = False
        log.warning("its modules wait for the GPU within a step, so they run in no CUDA graph")
    return model


class _OwnAttention:
    """Runs the model's own plain attention in float32, and declares a layer of ours for it."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.layers: list[Attention] = []
        self.results: list[Tensor] = []

    def __call__(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: object,
        **options: Any,
    ) -> Tensor:
        if not isinstance(mask := attention_mask, Mask):
            raise StartupError("its attention has a mask of its own making, or none")
        self.layers.append(self._declare(query, key, value, mask, dict(options)))
        positions = torch.arange(query.shape[2], device=query.device)
        hidden = torch.where(_seen(mask, positions, positions), 0, -torch.inf)[None, None]
        eager = sys.modules[type(module).__module__].eager_attention_forward
        result, _ = eager(module, query.float(), key.float(), value.float(), hidden, **options)
        self.results.append(result[0].to(query.dtype))
        return self.results[-1][None].clone()

    def _declare(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Mask, options: dict[str, Any]
    ) -> Attention:
        scope, sinks = self._scope, options.pop("s_aux", None)
        for name, given in options.items():
            if isinstance(given, Tensor) and name not in _HARMLESS:
                raise StartupError(f"its attention takes {name}, which ours does not")
        size = max(query.shape[-1], value.shape[-1])
        sight = _sight(Sight(query.shape[1], key.shape[1], size + size % 2), mask, scope)
        return Attention(
            sight,
            scope.keep(Cache((2, sight.kv_heads, sight.size), sight)),
            float(options.get("scaling") or query.shape[-1] ** -0.5),
            cap=options.get("softcap") or 0,
            sinks=None if sinks is None else sinks.float(),
        )


def _seen(mask: Mask, queries: Tensor, keys: Tensor) -> Tensor:
    zero = queries.new_zeros(1, 1)
    return mask.sees(zero, zero, queries[:, None], keys[None]).expand(len(queries), len(keys))


def _allowed(sight: Sight, queries: Tensor, keys: Tensor) -> Tensor:
    firsts = torch.from_numpy(sight.first_keys(queries.cpu().numpy())).to(keys.device)
    return (firsts[:, None] <= keys) & (keys <= queries[:, None])


def _sight(plain: Sight, mask: Mask, scope: Scope) -> Sight:
    """The one that has the same mask, at positions from all over the context."""
    keys = torch.arange(scope.context, device=scope.weights.device)
    queries = keys[np.geomspace(1, scope.context, 32).astype(int) - 1]
    seen, window = _seen(mask, queries, keys), mask.window if mask.window < scope.context else 0
    for chunked in False, True:
        sight = plain._replace(window=window, chunked=chunked)
        if torch.equal(seen, _allowed(sight, queries, keys)):
            return sight
    raise StartupError("its mask is neither causal nor a causal window")


def _after_head(module: Any, tokens: Tensor) -> tuple[float, float]:
    """The scale and the cap, or 0, that the model applies to what its output layer gives."""
    probe = torch.tensor([2.0**-20, 2.0**40], device=tokens.device)
    hook = module.get_output_embeddings().register_forward_hook(
        lambda _, __, logits: probe.repeat(logits.shape[-1])[: logits.shape[-1]][None, None]
    )
    small, large = module(tokens[None, :1], use_cache=False).logits[0, 0, :2].tolist()
    hook.remove()
    scale = small * 2**20
    return 1 if abs(scale - 1) < 1e-6 else scale, large if large < scale * 2**39 else 0


class _Rows:
    """The operations of one prompt, by their definitions and with no cache."""

    def __init__(self, tokens: Tensor, results: list[Tensor] | None) -> None:
        """With no `results` to compare, attention gives back its queries."""
        self._tokens, self._results = tokens, results and enumerate(results)
        self.positions = torch.arange(len(tokens), device=tokens.device)

    def token_ids(self) -> Tensor:
        return self._tokens

    def embed(self, embedding: Embedding) -> Residual:
        return Residual(embedding.weight[self._tokens] * embedding.scale)

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        heads, kv_heads, size = attention.sight[:3]
        if not self._results:
            return qkv[:, : heads * size].contiguous()
        query, key, value = qkv.float().unflatten(1, (-1, size)).split([heads, *[kv_heads] * 2], 1)
        key, value = (x.repeat_interleave(heads // kv_heads, 1) for x in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query, key) * attention.scale
        if attention.cap:
            scores = (scores / attention.cap).tanh() * attention.cap
        scores[:, ~_allowed(attention.sight, self.positions, self.positions)] = -torch.inf
        total = scores.logsumexp(-1, keepdim=True)
        if attention.sinks is not None:
            total = total.logaddexp(attention.sinks[:, None, None])
        mixed = torch.einsum("hqk,khd->qhd", (scores - total).exp(), value)
        index, expected = next(self._results)
        _compare(mixed[..., : expected.shape[-1]], expected, f"its attention in layer {index}")
        return functional.pad(expected, (0, size - expected.shape[-1])).flatten(1)

    def last_rows(self, x: Tensor) -> Tensor:
        return x

    def finish(self, stream: Residual, norm: None) -> Tensor:
        return stream.value


def _compare(ours: Tensor, theirs: Tensor, what: str) -> None:
    if not theirs.isfinite().all():
        raise StartupError(f"{what} overflowed: try another --dtype")
    tolerance = max(4 * torch.finfo(theirs.dtype).eps, 1e-3)
    if not (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm():
        raise StartupError(
            f"{what} came out otherwise than in transformers, "
            "so it mixes or counts tokens in a way that ours does not"
        )


def _never_waits(model: Borrowed, device: torch.device) -> bool:
    """Modules may take other paths for other numbers of rows."""
    steps = [_Rows(torch.zeros(rows, device=device).long(), None) for rows in (1, 16, 1024)]
    for step in steps:
        step.positions.zero_()
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        for step in steps:
            model.forward(cast(Ops, step))
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        return False
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return True
