"""The kernels of latent attention against the plain backend, which is held to transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from radixmesh.kernels import indexer, latent_hopper
from radixmesh.services.worker.backends import fused_latent
from radixmesh.services.worker.backends.plain_latent import PagedLatents
from radixmesh.services.worker.layers import Cache, Norm
from radixmesh.services.worker.slots import ragged_range
from tests.families.latent import deepseek
from tests.families.tiny import VOCABULARY
from tests.families.trial import load
from tests.support.driving import logprob_error, shared_prefix_jobs
from tests.support.gpu import ON_GPU, needs_gpu
from tests.support.latents import Bench, Shape
from tests.support.scheduled import Scheduled

# (tokens of the common prefix, start, count): rows, spans of each kind, and rows with one prefix.
ROWS = [(0, 0, 1), (0, 190, 1), (0, 66, 1)]
SPANS = [(0, 9, 35), (0, 270, 3), (0, 40, 7), (0, 0, 2)]
SHARING = [(130, 135 + 9 * i, 1) for i in range(4)]
LARGE = [(0, 0, 700), (0, 1500, 530), (0, 2600, 130), (0, 5000, 1), (0, 200, 150), (0, 9000, 20)]
LARGE += [(2100, 2200 + 70 * i, 1) for i in range(9)]
AWKWARD = Shape(3, 0, 40, 12, 14, 18, 28, 22)


def plain(bench):
    """In float32, on a copy of the caches. Its rows are in the kernels' order."""
    layer, step, order = bench.layer, bench.step, bench.items.order

    def copy(cache, dtype):
        made = Cache(cache.shape)
        made.tensor = cache.tensor.to(dtype, copy=True)
        return made

    layer = replace(
        layer,
        cache=copy(layer.cache, torch.float32),
        norm=Norm(layer.norm.weight.float(), layer.norm.eps),
        keys=layer.keys.float(),
        values=layer.values.float(),
    )
    if layer.indexer:
        layer.indexer = replace(layer.indexer, cache=copy(layer.indexer.cache, bench.pool.dtype))
    step = replace(
        step, **{key: getattr(step, key)[order] for key in ("slots", "starts", "counts")}
    )
    inputs = (x[: len(step.tokens)].float() for x in (bench.queries, bench.keys))
    return PagedLatents(step, bench.pool).attend(*inputs, layer), layer.cache.tensor


@pytest.mark.parametrize(
    ("shape", "spans", "page_size", "exact"),
    [
        (AWKWARD, ROWS + SPANS + SHARING, 4, True),
        (AWKWARD._replace(heads=34), [(0, 70, 1), (0, 5, 2)], 256, False),
        (AWKWARD._replace(chosen=70), [(0, 3, 1), (0, 260, 2), (0, 68, 4), (0, 0, 2)], 1, True),
        *(
            pytest.param(shape, spans, page_size, False, marks=needs_gpu)
            for shape, spans, page_size in [
                (Shape(1), ROWS + SPANS + SHARING, 1),
                (Shape(16), ROWS + SPANS + LARGE, 64),
                (Shape(20), ROWS + SPANS + LARGE, 16),
                (Shape(128), ROWS + SPANS + LARGE, 256),
                (Shape(16, 2048), ROWS + SPANS + LARGE, 64),
                (Shape(128, 2048), [*ROWS, (0, 40000, 1), (0, 2047, 1)], 64),
            ]
        ),
        pytest.param(Shape(16), ROWS + SPANS + LARGE, 64, True, marks=needs_gpu),
    ],
)
@pytest.mark.parametrize("gluon", [False, True], ids=["triton", "gluon"])
def test_attention(monkeypatch, device, half, close, gluon, shape, spans, page_size, exact):
    dtype = torch.float32 if exact else half
    if not gluon:
        monkeypatch.setattr(latent_hopper, "suits", lambda *sizes: False)
    elif not latent_hopper.suits(shape.latent, shape.latent + shape.turned, dtype.itemsize):
        pytest.skip("needs a Hopper GPU, and sizes that its kernel takes")
    monkeypatch.setattr(fused_latent, "CASCADE_BYTES", 0)
    bench = Bench(shape, spans, page_size, dtype, device)
    if shape.chosen and not exact:  # Quarter turns round nothing, so the same keys are chosen.
        cos, sin = bench.layer.rope.chunk(2, 1)
        sin.copy_(1 - cos.round_().abs())
    bench.describe()
    for buffer in bench.work.parts, bench.work.weights, bench.work.scratch:
        buffer.fill_(torch.nan)
    expected, cache = plain(bench)
    close(bench.attend()[: len(expected)], expected)
    close(bench.layer.cache.tensor, cache)


def test_expansion_takes_a_few_heads_at_a_time_and_what_has_room(device, close):
    bench = Bench(AWKWARD, [(0, 2, 5), (0, 0, 9), (0, 1, 3)], 4, torch.float32, device)
    bench.describe(room=11)
    bench.work.scratch = torch.empty(11, 2 * (14 + 18) + 12, device=device)
    assert bench.items.order.tolist() == [1, 0, 2]
    expected, _ = plain(bench)
    close(bench.attend()[: len(expected)], expected)


def test_a_streak_passes_the_number_of_chosen_keys(device, close):
    bench = Bench(AWKWARD._replace(chosen=9), [(0, 8, 1), (0, 13, 1)], 16, torch.float32, device)
    bench.describe()
    bench.step.starts += 1
    bench.lane.advance(bench.step)
    expected, _ = plain(bench)
    close(bench.attend()[:2], expected)


@pytest.mark.parametrize("levels", [0, 1, 4])
def test_the_indexer_chooses_the_best_keys(device, half, levels):
    """Scores are small integers, so that they are exact and many are equal."""
    count, length = (2048, 160_000) if ON_GPU else (20, 150)
    spans = [(0, count - 1, 4), (0, length, 1)]
    bench = Bench(AWKWARD._replace(chosen=count), spans, 8, half, device)
    bench.describe()
    step, cache = bench.step, bench.layer.indexer.cache.tensor
    queries, weights = (cache.new_empty(bench.rows, 28, size) for size in (22, 1))
    for x in cache, queries, weights:
        x.random_(-levels, levels + 1)
    three_rows = torch.empty(6 * step.page_table.shape[1] * 8, device=device)
    got = indexer.choose(count, cache, queries, weights, bench.work, bench.spans, three_rows)
    order = bench.items.order
    ends = ragged_range(step.starts[order] + 1, step.counts[order])
    for row, (slot, end) in enumerate(zip(order.repeat(step.counts[order]), ends, strict=True)):
        cells = (step.page_table[slot, :, None] * 8 + np.arange(8)).ravel()[:end]
        cells = torch.from_numpy(cells).to(device)
        products = queries[row].double() @ cache.flatten(0, 1)[cells].double().T
        scores = (products.relu() * weights[row]).sum(0)
        taken = scores[torch.isin(cells, got[row])]
        assert torch.equal(taken.sort(descending=True).values, scores.topk(count).values)


def test_a_model_through_the_fused_backend(tmp_path):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    index = {"index_topk": 3, "index_n_heads": 28, "index_head_dim": 22}
    reference = deepseek("deepseek_v32", **heads, **index)(tmp_path)
    jobs = shared_prefix_jobs(VOCABULARY, [(0, 2), (0, 5)], 2)
    Scheduled(load(tmp_path, attention_backend="triton", max_running_requests=2)).run(jobs)
    assert logprob_error(reference, jobs) < 5e-4
