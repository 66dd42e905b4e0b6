"""Whatever is chosen, joined and cut, a packed weight holds the numbers of its parts."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from radixmesh.kernels.packed import TILE, Kind
from radixmesh.services.worker.backends.plain_packed import integer_product
from radixmesh.services.worker.parts.matrix import Codes, Coding, Matrix, places
from radixmesh.services.worker.quantization.packing import pack
from radixmesh.services.worker.quantization.recipes import RECIPES

CPU = torch.device("cpu")
_RANGES = {Kind.FP8: (-16, 16), Kind.INT8: (-128, 128), Kind.INT4: (0, 16), Kind.FP4: (0, 16)}


def coded(kind, outputs, groups, shifted):
    """A matrix of random codes, and its numbers."""
    codes = torch.randint(*_RANGES[kind], (outputs, len(groups))).to(kind.dtype)
    scales = torch.rand(outputs, groups.max() + 1).half()
    zeros = torch.randint(*_RANGES[kind], scales.shape, dtype=torch.int8) if shifted else None
    values = (kind.values(codes) - (zeros[:, groups] if shifted else kind.zero)) * scales[:, groups]

    def read(matrix, device):
        rows = matrix.row_index
        return Codes(
            codes[rows][:, matrix.column_slice], scales[rows], zeros[rows] if shifted else None
        )

    coding = Coding(kind, groups, read, scales.dtype, shifted)
    return replace(Matrix.of("m", values.to("meta")), coding=coding), values


@pytest.mark.parametrize("seed", range(4))
def test_random_parts(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(40):
        kinds = rng.choice([[Kind.FP8], [Kind.FP4], [Kind.INT4], [Kind.INT4, Kind.INT8]])
        inputs, gated, ordered = rng.randrange(64, 400), rng.random() < 0.5, rng.random() < 0.5
        first = rng.choice([0, 32, rng.randrange(inputs - 30)])
        cut = slice(first, rng.choice([inputs, rng.randrange(first + 30, inputs + 1)]))
        experts, expected = [], torch.empty(rng.randint(1, 3), 10, cut.stop - first)
        for whole in expected:
            order = np.array(rng.sample(range(inputs), inputs)) if ordered else np.arange(inputs)
            parts, numbers = [], []
            for _ in range(2):
                kind, factor = rng.choice(kinds), rng.choice([1, 1, 0.3])
                shifted = kind in (Kind.INT4, Kind.INT8) and rng.random() < 0.5
                part, values = coded(kind, 9, order // rng.choice([64, 128, 999]), shifted)
                rows = rng.choice([slice(2, 7), slice(0, 9, 2), np.array(rng.sample(range(9), 5))])
                parts.append(part[rows].inputs(cut) * factor)
                numbers.append(values[rows, cut] * factor)
            for rows, values in zip(places(parts, gated), numbers, strict=True):
                whole[rows] = values
            experts.append(parts)
        if (packed := pack(experts, gated, CPU)) is None:
            assert ordered
            assert cut.stop - first < inputs / 2
            continue
        assert packed.columns % TILE == packed.group % TILE == 0
        torch.testing.assert_close(packed.dequantize(), expected)
        torch.testing.assert_close(
            experts[0][0].values(CPU), expected[0, next(places(parts, gated))]
        )


def test_a_cut_between_groups_costs_nothing_and_one_within_halves_them():
    matrix, _ = coded(Kind.INT4, 4, np.arange(512) // 128, shifted=False)
    for first, group in (256, 128), (192, 64):
        packed = pack([[matrix.inputs(slice(first, 512))]], False, CPU)
        assert (packed.group, packed.order, packed.zeros) == (group, None, None)
        assert packed.nbytes == 4 * (512 - first) * (1 / 2 + 2 / group)


def test_parts_with_no_form_in_common_are_not_packed():
    groups = np.zeros(64, int)
    (floats, values), (integers, _) = (coded(k, 4, groups, False) for k in (Kind.FP8, Kind.INT8))
    assert pack([[floats, integers]], False, CPU) is None
    assert pack([[floats], [Matrix.of("plain", values)]], False, CPU) is None


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_rounds_to_the_nearest_code_whatever_the_cut(name):
    torch.manual_seed(0)
    recipe, weight = RECIPES[name], torch.randn(12, 300) * torch.rand(12, 1)
    weight[3], weight[4] = 0, weight[4].abs()
    matrix = recipe.apply(Matrix.of("m", weight))
    packed = pack([[matrix]], False, CPU)[0]
    steps = packed.scales.float().repeat_interleave(packed.group, 1)[:, :300]
    if recipe.kind is Kind.FP8:  # It has three bits after the point.
        assert packed.codes.float().abs().max() == 448
        steps = (weight.abs() / 8).maximum(steps / 2**9)
    # A scale in bfloat16 may be short of the range by 1 / 256.
    assert ((packed.dequantize() - weight).abs() <= 0.56 * steps).all()
    assert len(packed.scales[:, 0].unique()) == (1 if recipe.per_tensor else 12)
    part = pack([[matrix[5:9].inputs(slice(75, 225))]], False, CPU)[0]
    assert torch.equal(part.dequantize(), packed.dequantize()[5:9, 75:225])


@pytest.mark.parametrize(
    ("kind", "group", "shifted", "ordered"),
    [
        (Kind.INT8, 999, False, False),
        (Kind.INT4, 999, False, False),
        (Kind.INT4, 128, True, False),
        (Kind.INT4, 64, True, True),
    ],
)
def test_torchs_integer_products(kind, group, shifted, ordered):
    torch.manual_seed(0)
    order = torch.randperm(300).numpy() if ordered else np.arange(300)
    matrix, values = coded(kind, 80, order // group, shifted)
    rows, bias, x = torch.randperm(80), 20 * torch.randn(80), torch.randn(3, 300)
    expected = x @ values[rows].T + bias
    product = integer_product(pack([[matrix]], False, CPU)[0], rows, bias)
    assert (product(x) - expected).norm() < 0.01 * expected.norm()
