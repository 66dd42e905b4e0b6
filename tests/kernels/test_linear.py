import pytest
import torch
from torch.nn.functional import linear

from radixmesh.kernels import reference, rowwise
from radixmesh.kernels.gates import Gate
from radixmesh.kernels.matmul import TALL, Tiling, choose_tiling, choose_whole_tiling, matmul
from radixmesh.kernels.matvec import matvec


@pytest.fixture
def rand(device, half):
    return lambda *shape: torch.randn(shape, device=device).to(half)


def test_embed_takes_a_negative_token_from_its_slot(rand, device):
    table = rand(50, 72)
    tokens, last = (torch.tensor(ids, device=device).int() for ids in ([7, ~1, 0], [3, 49]))
    assert torch.equal(rowwise.embed(table, tokens, last), table[[7, 49, 0]])


@pytest.mark.parametrize("parts", [0, 3])
def test_add_norm(rand, close, parts):
    stream, gains, pending = rand(5, 200), rand(200), rand(parts, 5, 200).float()
    added = stream + pending.sum(0)
    out = rowwise.add_norm(rand(5, 200), stream, pending if parts else None, gains, 1e-5)
    close(stream, added)
    close(out, reference.rms_norm(added, gains.float(), 1e-5))


@pytest.mark.parametrize("gate", reference.ACTIVATIONS)
def test_gate(rand, close, gate):
    x = rand(7, 400)
    close(rowwise.gate(rand(7, 200), x, gate), reference.gate(x.float(), gate))


@pytest.mark.parametrize("gate", [Gate.NONE, Gate.SILU])
def test_matvec_with_a_norm(rand, close, gate):
    x, weight, bias, gains = rand(1, 200), rand(70, 200), rand(70), rand(200)
    normed = reference.rms_norm(x.float(), gains.float(), 1e-5)
    expected = linear(normed, weight.float(), bias.float())
    expected = reference.gate(expected, gate) if gate else expected
    out = matvec(rand(*expected.shape), x, weight, bias, norm=(gains, 1e-5), gate=gate)
    close(out, expected)


def test_matvec_adds_to_the_stream(rand, close):
    x, weight, stream = rand(1, 200), rand(71, 200) / 10, rand(1, 71)
    expected = stream + linear(x.float(), weight.float())
    close(matvec(stream, x, weight, None, add=True), expected)


@pytest.mark.parametrize(
    ("rows", "tiling"),
    [(3, Tiling(16, 64, 64, 4, 3)), (170, Tiling(64, 64, 64, 4, 3, more=32)), (2200, TALL)],
)
@pytest.mark.parametrize("gate", [Gate.NONE, Gate.SILU])
def test_matmul(rand, close, rows, tiling, gate):
    x, weight, bias = rand(rows, 208), rand(304, 208), rand(304)
    expected = linear(x.float(), weight.float(), bias.float())
    expected = reference.gate(expected, gate) if gate else expected
    out = matmul(rand(*expected.shape), x, weight, bias, tiling, gate)
    close(out, expected)


@pytest.mark.parametrize("rows", [16, 208, 1030])
@pytest.mark.parametrize(("outputs", "gate"), [(6144, Gate.NONE), (28672, Gate.SILU)])
def test_the_tilings_of_a_large_model(monkeypatch, rand, close, half, rows, outputs, gate):
    monkeypatch.setattr("radixmesh.kernels.matmul.PROCESSORS", 132)
    large = torch.empty(outputs, 4096, dtype=half, device="meta")
    x, weight = rand(rows, 208), rand(304, 208)
    expected = linear(x.float(), weight.float())
    expected = reference.gate(expected, gate) if gate else expected
    usual = choose_tiling(rows, large, gated=bool(gate), in_parts=False)
    for tiling in {usual, choose_whole_tiling(rows, large, x, gated=bool(gate))} - {None}:
        close(matmul(rand(*expected.shape), x, weight, None, tiling, gate), expected)


def test_matmul_parts_add_up_even_if_one_is_empty(rand, close, half):
    x, weight, bias = rand(20, 320), rand(80, 320), rand(80)
    parts = matmul(rand(4, 20, 80).float(), x, weight, bias, Tiling(32, 32, 64, 4, 3, parts=4))
    close(parts.sum(0), linear(x.float(), weight.float(), bias.float()), half)
