"""The products with packed weights, against `Packed.dequantize`."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import linear

from radixmesh.kernels import reference
from radixmesh.kernels.gates import Gate
from radixmesh.kernels.mixtures import Activation, Routes
from radixmesh.kernels.packed import Kind, Packed
from radixmesh.kernels.rounding import round_rows
from radixmesh.services.worker.backends import fused_experts, fused_packed, plain_experts
from radixmesh.services.worker.backends.fused_ops import FusedOps
from radixmesh.services.worker.layers import Linear, Norm, Residual, Stack
from radixmesh.services.worker.parts.experts import Experts
from tests.support.gpu import ON_GPU

FORMS = {
    "fp8": (Kind.FP8, 0, {}),
    "fp8 blocks": (Kind.FP8, 128, {}),
    "int8": (Kind.INT8, 0, {}),
    "int8 zeros": (Kind.INT8, 64, {"zeros": True}),
    "int4": (Kind.INT4, 0, {}),
    "int4 zeros": (Kind.INT4, 128, {"zeros": True}),
    "int4 order": (Kind.INT4, 32, {"order": True}),
    "mxfp4": (Kind.FP4, 32, {}),
}


def packed(form, *shape, device):
    """Every code occurs, and the numbers' deviation is about inputs ** -0.5."""
    (kind, group, extras), (*front, inputs) = FORMS[form], shape
    columns = -(-inputs // 32) * 32
    codes = torch.randint(256, (*front, columns // kind.per_byte), device=device).byte()
    if kind is Kind.FP8:
        codes[codes & 127 == 127] = 0
    scales = torch.rand(*front, -(-columns // (group or columns)), device=device) + 0.5
    scales *= inputs**-0.5 / [100, 70, 5, 3][kind]
    zeros = order = None
    if "zeros" in extras:
        zeros = torch.randint_like(scales, *((0, 16) if kind is Kind.INT4 else (-128, 128))).char()
    if "order" in extras:
        order = torch.randint(inputs, (*front[:-1], columns), device=device).int()
    scales = scales.bfloat16() if ON_GPU and kind.per_byte == 2 else scales
    return Packed(kind, codes.view(kind.dtype), scales, zeros, group or columns, inputs, order)


@pytest.fixture
def rand(device, half):
    return lambda *shape: torch.randn(shape, device=device).to(half)


def check_layer(rand, weight, rows, check):
    """A gated product after a norm, and one that adds to the stream."""
    ops, (outputs, inputs) = FusedOps.__new__(FusedOps), weight.shape
    x, gains, bias, exact = rand(rows, inputs), rand(inputs), rand(outputs), weight.dequantize()
    normed = reference.rms_norm(x.float(), gains.float(), 0.1)
    normed = normed if rows == 1 else normed.to(x.dtype).float()
    got = ops.project(Residual(x), Norm(gains, 0.1), Linear(weight, bias, Gate.SILU))
    check(got, reference.gate(linear(normed, exact, bias.float()), Gate.SILU))
    stream = Residual(rand(rows, outputs))
    expected = stream.value + linear(x.float(), exact, bias.float())
    ops.accumulate(stream, x, Linear(weight, bias))
    check(stream.total(), expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [1, 19, 40])
def test_linear(rand, close, device, monkeypatch, form, rows):
    monkeypatch.setattr(fused_packed, "EXPANDED_ROWS", 40)
    check_layer(rand, packed(form, 70 if rows > 1 else 22, 280, device=device), rows, close)


@pytest.mark.parametrize("form", ["fp8", "int4 zeros"])
def test_one_row_of_several_blocks(rand, close, device, form):
    check_layer(rand, packed(form, 24, 8320, device=device), 1, close)


def test_few_rows_split_their_inputs(rand, close, device):
    check_layer(rand, packed("int4 zeros", 24, 2100, device=device), 3, close)


@pytest.mark.skipif(not ON_GPU, reason="the interpreter has no PTX, and would take minutes")
@pytest.mark.parametrize("form", ["fp8", "int4 zeros", "mxfp4"])
@pytest.mark.parametrize(
    ("rows", "dtype"),
    [(1, torch.float32), (9, torch.float32), (9, torch.float16), (300, torch.bfloat16)],
)
def test_large_products_and_other_dtypes(close, device, form, rows, dtype):
    def rand(*shape):
        return torch.randn(shape, device=device).to(dtype)

    check_layer(rand, packed(form, 4096, 2048, device=device), rows, close)


def roughly(got, expected):
    """Rounding to e4m3 costs each factor 2.7%."""
    assert 1e-3 < ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.12


@pytest.mark.parametrize("form", ["fp8", "fp8 blocks", "int8"])
@pytest.mark.parametrize(("rows", "inputs"), [(33, 280), (300 if ON_GPU else 33, 288)])
def test_rounded_inputs(rand, close, device, form, rows, inputs):
    weight = replace(packed(form, 128, inputs, device=device), rounds_inputs=True)
    check_layer(rand, weight, rows, roughly)
    x = rand(rows, inputs) * torch.logspace(-2, 2, rows, device=device)[:, None].to(rand(1).dtype)
    codes, scales = round_rows(x, weight.kind.dtype)
    expected = linear(codes.float() * scales[:, None], weight.dequantize())
    close(FusedOps.__new__(FusedOps).linear(x, Linear(weight)), expected)


SILU, RELU2 = Activation(Gate.SILU), Activation(Gate.NONE)
CLAMPED, WEIGHTED = Activation(Gate.SILU, 0.8, 1.7), Activation(Gate.GELU, weighted=True)


@pytest.mark.parametrize(
    ("form", "activation", "rows"),
    [
        *(("fp8 blocks", SILU, rows) for rows in (1, 13, 90)),
        *(("int4 zeros", WEIGHTED, rows) for rows in (1, 13)),
        *(("int4 order", RELU2, rows) for rows in (1, 13)),
        *(("mxfp4", CLAMPED, rows) for rows in (1, 40)),
        ("fp8", SILU, 90),
    ],
)
def test_experts_some_of_which_are_held(rand, close, device, form, activation, rows):
    up = packed(form, 4, 80 if activation.gate else 40, 136, device=device)
    down = packed(form, 4, 136, 40, device=device)
    up.rounds_inputs = down.rounds_inputs = True
    stacks = Stack(up, rand(*up.shape[:2])), Stack(down, rand(4, 136) / 8)
    exact = [Stack(each.weight.dequantize(), each.bias.float()) for each in stacks]
    chosen = torch.rand(rows, 7, device=device).argsort()[:, :3].int()
    chosen[0], chosen[5::6] = torch.tensor([5, 6, 2]), -1
    routes = Routes(rand(rows, 136), chosen, torch.rand(rows, 3, device=device))
    routes.x[5::6] = torch.nan
    onto, held = rand(rows, 136) / 8, {"first": 2, "total": 7}
    wide = routes._replace(x=routes.x.float())
    expected = onto + plain_experts.mix(None, wide, Experts(*exact, activation, **held))
    got = fused_experts.mix(onto, routes, Experts(*stacks, activation, **held))
    (roughly if rows == 90 else close)(got, expected)
