"""Routing and experts in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from radixmesh.kernels import reference
from radixmesh.kernels.mixtures import Activation, Routes
from radixmesh.services.worker.backends.plain_layers import apply
from radixmesh.services.worker.layers import Stack
from radixmesh.services.worker.parts.experts import Experts, Router
from radixmesh.services.worker.parts.origins import Origin

Amend = Callable[[Tensor, Tensor, Origin, Tensor], None]
"""Changes one expert's outputs. Also gets its inputs, and which of the step's rows they are."""


def route(x: Tensor, router: Router) -> Routes:
    return choose(x, apply(x, router.linear), router)


def choose(x: Tensor, logits: Tensor, router: Router) -> Routes:
    choice, logits = router.choice, logits.float()
    if choice.cap:
        logits = choice.cap * (logits / choice.cap).tanh()
    scores = logits.sigmoid() if choice.sigmoid else logits.softmax(1)
    ranks = scores if choice.by_two else logits  # Far from 0, scores round to the same number.
    if router.preferences is not None:
        ranks = scores + router.preferences
    if choice.best_groups < choice.groups:
        groups = ranks.view(len(x), choice.groups, -1)
        merits = groups.topk(1 + choice.by_two).values.sum(2)
        worst = merits.topk(choice.groups - choice.best_groups, largest=False).indices
        ranks = groups.scatter(1, worst[..., None].expand(-1, -1, groups.shape[2]), -torch.inf)
    experts = ranks.flatten(1).topk(choice.per_row).indices
    weights = scores.gather(1, experts)
    if choice.renormalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return Routes(x, experts.int(), weights * choice.scale)


def mix(
    onto: Tensor | None, routes: Routes, experts: Experts, amend: Amend | None = None
) -> Tensor:
    """A pair is a row and one of its choices. Sorted by expert, each expert's are one product."""
    x, choices = routes.x, routes.experts.shape[1]
    chosen, pairs = (routes.experts.flatten() - experts.first).sort(stable=True)
    held = (chosen >= 0) & (chosen < len(experts.up.weight))
    pairs, runs = pairs[held], chosen[held].unique_consecutive(return_counts=True)
    outputs = x.new_zeros(len(x) * choices, x.shape[1])
    if len(pairs):
        numbers, counts = (run.tolist() for run in runs)

        def products(rows: Tensor, stack: Stack) -> Tensor:
            parts = list(zip(rows.split(counts), numbers, strict=True))
            ys = [apply(part, stack.linear(number)) for part, number in parts]
            if amend:
                for y, (part, number), own in zip(ys, parts, pairs.split(counts), strict=True):
                    origin = experts.origins[experts.first + number][stack is experts.down]
                    amend(y, part, origin, own // choices)
            return torch.cat(ys)

        activation, weights = experts.activation, routes.weights.view(-1, 1)[pairs].to(x.dtype)
        y = x[pairs // choices]
        y = activate(products(y * weights if activation.weighted else y, experts.up), activation)
        y = products(y, experts.down)
        outputs[pairs] = y if activation.weighted else y * weights
    total = outputs.view(len(x), choices, -1).sum(1)
    return total if onto is None else onto.add_(total)


def activate(y: Tensor, activation: Activation) -> Tensor:
    if not activation.gate:
        return y.relu_().square_()
    if not (limit := activation.limit):
        return reference.gate(y, activation.gate)
    gates, values = y[:, 0::2].clamp(max=limit), y[:, 1::2].clamp(-limit, limit)
    return gates * (gates * activation.alpha).sigmoid() * (values + 1)
