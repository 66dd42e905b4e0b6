"""Routing and mixing by the kernels against plain torch, which the families' tests hold."""

import pytest
import torch

from radixmesh.kernels import routing
from radixmesh.kernels.gates import Gate
from radixmesh.kernels.mixtures import Activation, Choice, Routes
from radixmesh.services.worker.backends import fused_experts, plain_experts
from radixmesh.services.worker.backends.plain_layers import normalize
from radixmesh.services.worker.layers import Linear, Norm, Stack
from radixmesh.services.worker.parts.experts import Experts, Router

CHOICES = [
    Choice(5),
    Choice(3, renormalize=True),
    Choice(2, cap=3.0, scale=0.7),
    Choice(1, sigmoid=True),
    Choice(4, scale=2.5, groups=5, best_groups=2),
    Choice(6, sigmoid=True, renormalize=True, scale=2.5, groups=5, best_groups=3, by_two=True),
]


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("rows", [1, 7])
def test_route(device, half, close, choice, rows):
    def rand(*shape):
        return torch.randn(shape, device=device).to(half)

    x, weight, bias, norm = rand(rows, 72), rand(30, 72) / 4, rand(30), Norm(rand(72), 0.1)
    preferences = torch.randn(30, device=device) / 4 if choice.by_two else None
    cells = 4 - torch.arange(rows, device=device).int()
    router = Router(Linear(weight, bias), choice, preferences)
    got = fused_experts.route(x, norm if rows == 1 else None, router, cells)
    x = normalize(x.float(), Norm(norm.weight.float(), 0.1)) if rows == 1 else x.float()
    router.linear = Linear(weight.float(), bias.float())
    expected = plain_experts.route(x, router)
    close(got.x, x)
    assert torch.equal(got.experts[:5], expected.experts[:5])
    assert (got.experts[5:] == -1).all()
    close(got.weights[:5], expected.weights[:5])


@pytest.mark.parametrize("value", [0, torch.nan, -torch.nan, -torch.inf])
def test_any_logits_choose_distinct_experts(device, value):
    logits, cells = torch.full((1, 1, 30), float(value), device=device), torch.zeros(1).int()
    for choice in CHOICES[0], CHOICES[-1]:
        chosen = set(routing.choose(logits, choice, None, cells.to(device))[0][0].tolist())
        assert len(chosen & set(range(30))) == choice.per_row


SILU, RELU2 = Activation(Gate.SILU), Activation(Gate.NONE)
CLAMPED, WEIGHTED = Activation(Gate.SILU, 0.8, 1.7), Activation(Gate.GELU, weighted=True)


@pytest.mark.parametrize(
    ("rows", "activation"),
    [(rows, each) for rows in (1, 13) for each in (SILU, RELU2, CLAMPED, WEIGHTED)]
    + [(40, CLAMPED), (70, RELU2), (110, WEIGHTED), (530, SILU)],
)
def test_mix_with_some_of_the_experts_and_padding(device, half, close, rows, activation):
    def rand(*shape):
        return torch.randn(shape, device=device).to(half)

    def experts(dtype):
        stacks = (Stack(*(each.to(dtype) for each in pair)) for pair in (up, down))
        return Experts(*stacks, activation, first=2, total=7)

    width = 136 if rows == 110 else 40
    outputs = 2 * width if activation.gate else width
    up, down = (
        (rand(4, outputs, 72) / 8, rand(4, outputs)),
        (rand(4, 72, width) / 8, rand(4, 72) / 8),
    )
    chosen = torch.rand(rows, 7, device=device).argsort()[:, :3].int()
    chosen[0], chosen[5::6] = torch.tensor([5, 6, 2]), -1
    routes = Routes(rand(rows, 72), chosen, torch.rand(rows, 3, device=device))
    routes.x[5::6] = torch.nan
    onto = rand(rows, 72) / 8
    exact = routes._replace(x=routes.x.float())
    expected = plain_experts.mix(None, exact, experts(torch.float32))
    close(fused_experts.mix(onto.clone(), routes, experts(half)), onto + expected)
    if activation == RELU2:
        close(fused_experts.mix(None, exact, experts(torch.float32)) + onto, onto + expected)
