"""`InvariantOps` gives a row the same bits among any number of others, and the right numbers."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import linear

from radixmesh.kernels import reference
from radixmesh.kernels.factors import Factors
from radixmesh.kernels.gates import Gate
from radixmesh.kernels.mixtures import Activation, Choice
from radixmesh.services.worker.backends import fused_packed, plain_experts
from radixmesh.services.worker.backends.fused_adapters import AdapterLane
from radixmesh.services.worker.backends.fused_invariant import InvariantOps
from radixmesh.services.worker.backends.fused_ops import FusedOps
from radixmesh.services.worker.layers import Linear, Norm, Residual, Stack
from radixmesh.services.worker.parts.experts import Experts, Router
from tests.families import CASES
from tests.families.trial import load
from tests.kernels.test_packed import packed
from tests.lora import mixing
from tests.support.driving import Job, logprob_error
from tests.support.gpu import ON_GPU
from tests.support.lora import run_adapted

pytestmark = pytest.mark.usefixtures("ordered_dots")

COUNTS = (1, 5, 16, 40, 90, 150, 180, 250, 600, 2100) if ON_GPU else (1, 5, 34)


@pytest.fixture
def rand(device, half):
    return lambda *shape: torch.randn(shape, device=device).to(half)


def ops_for(x, kind=InvariantOps):
    ops = kind.__new__(kind)
    ops.work = {None: SimpleNamespace(cells=x.new_zeros(len(x), dtype=torch.int32))}
    return ops


def differing(compute, *inputs, counts=COUNTS):
    """The counts of rows at which the last rows change."""
    whole = compute(*(each.clone() for each in inputs))
    assert whole.isfinite().all()
    return [
        count
        for count in counts[:-1]
        if not torch.equal(compute(*(each[-count:].clone() for each in inputs)), whole[-count:])
    ]


def block(up, down, norm, kind=InvariantOps):
    def compute(x):
        ops, stream = ops_for(x, kind), Residual(x)
        inner = ops.project(stream, norm, up)
        ops.accumulate(stream, inner, down)
        return torch.cat([inner, ops.norm(stream, norm), stream.value], 1)

    return compute


@pytest.mark.parametrize(
    ("hidden", "width", "gate", "biased"),
    [(200, 136, Gate.GELU_TANH, True), (50, 35, Gate.SILU, True), (328, 72, Gate.NONE, False)]
    + [(1024, 3072, Gate.SILU, False), (4096, 14336, Gate.SILU, False)] * ON_GPU
    + [(896, 1152, Gate.GELU, True)] * ON_GPU,
)
def test_dense_layers(rand, close, hidden, width, gate, biased):
    up, down = rand(width * (2 if gate else 1), hidden) / hidden**0.5, rand(hidden, width)
    up, down = Linear(up, rand(len(up)) if biased else None, gate), Linear(down / width**0.5)
    down.bias = rand(hidden) if biased else None
    x, norm = rand(COUNTS[-1], hidden), Norm(rand(hidden), 0.1)
    assert differing(block(up, down, norm), x) == []
    inner = reference.rms_norm(x.float(), norm.weight.float(), 0.1) @ up.weight.float().T
    inner = inner + up.bias if biased else inner
    inner = reference.gate(inner, gate) if gate else inner
    added = x + linear(inner, down.weight.float(), down.bias.float() if biased else None)
    expected = inner, reference.rms_norm(added, norm.weight.float(), 0.1), added
    close(block(up, down, norm)(x), torch.cat(expected, 1))


def test_the_default_operations_differ(rand):
    up, down = Linear(rand(272, 200) / 14, gate=Gate.SILU), Linear(rand(200, 136) / 12)
    compute = block(up, down, Norm(rand(200), 0.1), FusedOps)
    assert differing(compute, rand(5, 200), counts=(1, 5)) == [1]


def test_float32(device):
    up, down, gains = (torch.randn(n, 72, device=device) for n in (72, 72, 1))
    compute = block(Linear(up), Linear(down), Norm(gains[0], 0.1))
    assert differing(compute, torch.randn(COUNTS[-1], 72, device=device)) == []


FORMS = [("fp8", True), ("int4 zeros", False)]
FORMS += [("fp8 blocks", True), ("int8", True), ("fp8", False), ("mxfp4", False)] * ON_GPU


@pytest.mark.parametrize(("form", "rounds"), FORMS)
def test_packed_weights(rand, device, monkeypatch, form, rounds):
    monkeypatch.setattr(fused_packed, "EXPANDED_ROWS", 512 if ON_GPU else 20)
    size, counts = (2048, (1, 40, 600, 2100)) if ON_GPU else (256, (1, 34))
    up, down = (
        replace(packed(form, n, size, device=device), rounds_inputs=rounds)
        for n in (2 * size, size)
    )
    layers = Linear(up, rand(2 * size), Gate.SILU), Linear(down, rand(size)), Norm(rand(size), 0.1)
    x = rand(counts[-1], size)
    assert differing(block(*layers), x, counts=counts) == []
    got, usual = (block(*layers, kind)(x.clone()).float() for kind in (InvariantOps, FusedOps))
    assert (got - usual).norm() < 0.02 * usual.norm()


@pytest.mark.skipif(not ON_GPU, reason="a race with the tensor cores")
def test_unpacking_leaves_a_running_product_alone(rand, device):
    layer, x = Linear(packed("fp8", 4096, 2048, device=device), rand(4096), 1), rand(2100, 2048)
    first, *others = (InvariantOps.apply(torch.empty_like(x), x, layer) for _ in range(200))
    assert all(map(first.equal, others))


@pytest.mark.parametrize(("form", "rounds"), [(None, False), *FORMS[: 3 if ON_GPU else 0]])
def test_experts(rand, close, device, form, rounds):
    size, counts = (512, (1, 40, 150, 600)) if ON_GPU else (32, (1, 5, 20))

    def stack(n):
        weight = rand(4, n, size) / size**0.5
        if form:
            weight = replace(packed(form, 4, n, size, device=device), rounds_inputs=rounds)
        return Stack(weight, rand(4, n))

    experts = Experts(stack(2 * size), stack(size), Activation(Gate.SILU), 0, 4)
    router = Router(Linear(rand(4, size) / size**0.5, rand(4)), Choice(2), None)
    x, norm = rand(counts[-1], size), Norm(rand(size), 0.1)

    def compute(x):
        ops = ops_for(x)
        routes = ops.route(Residual(x), norm, router)
        return torch.cat([ops.mix(x, routes, experts), routes.weights], 1)

    assert differing(compute, x, counts=counts) == []
    routes = ops_for(x).route(Residual(x), norm, router)
    close(routes.weights, plain_experts.route(routes.x, router).weights, x.dtype)


def test_adapters_of_the_head(rand, close, device):
    n, k, counts = (1000, 4200, COUNTS) if ON_GPU else (40, 72, (1, 20))
    memory = rand(2, 2, 16 * (k + n)) / 8
    a, b = memory[..., : 16 * k].view(2, 2, 1, 16, k), memory[..., 16 * k :].view(2, 2, n, 16)
    used = torch.tensor([[0], [1], [1]], dtype=torch.int32, device=device)
    factors = {"head": Factors(a, b, used.new_zeros(n, dtype=torch.int16), used)}
    sites = SimpleNamespace(slots=2, memory=memory, head="head", factors=factors)
    lane = AdapterLane(sites, [1], invariant=True)

    def compute(logits, x, slots):
        lane.add_to_logits(logits, x, slots.numpy().astype(np.int32))
        return logits

    logits, x, slots = rand(counts[-1], n), rand(counts[-1], k), torch.randint(3, (counts[-1],))
    slots[-1] = 2
    assert differing(compute, logits, x, slots, counts=counts) == []
    change = x[-1].float() @ a[1, 0, 0].float().T @ b[1, 0].float().T
    expected = logits[-1] + change
    close(compute(logits, x, slots)[-1], expected)


@pytest.mark.skipif(not ON_GPU, reason="takes minutes in the interpreter")
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_model_with_adapters(tmp_path, half, family):
    write = mixing.write_three if family == "llama" else mixing.write_for_experts
    models = write(CASES[family](tmp_path), tmp_path)
    flags = mixing.LORA if family == "llama" else mixing.EXPERTS
    flags = flags | {"attention_backend": "triton", "dtype": str(half).removeprefix("torch.")}
    engine = load(tmp_path, enable_deterministic_inference=True, **flags)
    for job, slot in zip(mixing.mixed_trial(tmp_path, engine), mixing.SLOTS, strict=True):
        (alone,) = run_adapted(engine, [Job(job.prompt, job.steps)], [slot])
        assert alone.logprobs == job.logprobs
        assert family != "llama" or logprob_error(models[slot], [job]) < 0.4
