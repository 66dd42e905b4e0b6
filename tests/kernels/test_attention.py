import numpy as np
import pytest
import torch

from radixmesh.kernels import attention, attention_hopper, reference
from radixmesh.kernels.attention_narrow import attend_narrow
from radixmesh.kernels.rotary import rotate_and_store
from radixmesh.services.worker.backends.items import Divider
from radixmesh.services.worker.layers import Sight
from tests.support.steps import step_of

# (tokens of the common prefix, start, count): prompts, long single rows, and nested groups.
PROMPTS = [(0, 0, 70), (0, 100, 45), (0, 0, 1), (0, 330, 1), (0, 7, 2)]
SHORT = [(0, 0, 3), (0, 317, 9), (0, 60, 1), (0, 20, 12)]
SHARING = [(420, 430 + 9 * i, 1) for i in range(4)] + [(150, 170 + i, 1) for i in range(4)]
DECODING = [(0, 11 * i, 1) for i in range(17)] + [(0, 600, 1)]


@pytest.mark.parametrize(
    ("size", "group", "page_size", "spans", "exact", "options"),
    [
        (16, 1, 1, PROMPTS, True, {}),
        (64, 3, 16, PROMPTS + SHARING, False, {}),
        (80, 7, 4, PROMPTS, False, {}),
        (128, 2, 64, [*PROMPTS, *SHARING, (0, 190, 400)], False, {}),
        (128, 4, 256, PROMPTS, False, {}),
        (128, 4, 256, [*PROMPTS, *SHARING, (0, 9, 3)], False, {}),
        (256, 2, 32, [*SHARING, (0, 50, 90)], False, {"cap": 2.0}),
        (64, 4, 16, PROMPTS + SHARING, False, {"cap": 3.0, "sinks": True}),
        (64, 1, 16, [*PROMPTS, (0, 500, 140)], False, {"window": 300, "sinks": True}),
        (16, 2, 4, [*PROMPTS, (0, 500, 140)], True, {"window": 5}),
        (128, 5, 64, [*PROMPTS, (0, 500, 140)], False, {"window": 192, "chunked": True}),
        (128, 4, 64, SHORT, False, {}),
        (128, 4, 64, DECODING, False, {}),
        (64, 8, 16, DECODING, False, {"window": 128, "sinks": True}),
        (128, 2, 64, [*PROMPTS, *SHARING[:4]], False, {"fp8": True}),
        (16, 3, 4, SHORT, True, {"window": 160, "chunked": True, "sinks": True}),
    ],
)
@pytest.mark.parametrize("wide", [attention, attention_hopper], ids=["triton", "gluon"])
def test_attention(
    monkeypatch, device, half, close, wide, size, group, page_size, spans, exact, options
):
    monkeypatch.setattr(wide, "PROCESSORS", 3)  # So that each program does several items.
    dtype, heads = torch.float32 if exact else half, 2 * group
    step = step_of(spans, page_size)
    shape = step.page_table.max() + 1, 2, 2, page_size, size
    cache = torch.randn(shape, device=device).to(dtype)
    options = dict(options)
    if options.pop("fp8", False):
        cache = cache.to(torch.float8_e4m3fn)
    if wide is attention_hopper and not wide.suits(cache):
        pytest.skip("needs a Hopper GPU, and sizes that its kernel takes")
    qkv = (2 * torch.randn(len(step.tokens), heads + 4, size, device=device)).to(dtype)
    rule = attention.Rule(0.8 * size**-0.5, **options)
    if rule.sinks:
        rule = rule._replace(sinks=4 + torch.randn(heads, device=device))
    sight = Sight(heads, 2, size, rule.window, rule.chunked)
    divider = Divider(
        page_size,
        attention.tile_rows(size, dtype.itemsize) // group,
        3,
        12,
        1,
        sight,
        32 // group,
        64,
    )
    items = divider.divide(step)
    positions = [np.arange(step.counts[span]) + step.starts[span] for span in items.order]
    parts = divider.most_parts(len(step.tokens))

    def ints(values):
        return torch.tensor(np.ascontiguousarray(values), dtype=torch.int32, device=device)

    work = attention.Work(
        *map(ints, (step.page_table, np.concatenate(positions), items.first_parts)),
        *map(ints, (items.narrow, items.wide, [len(items.wide)])),
        parts=torch.full((parts, heads, size), torch.nan, device=device, dtype=dtype),
        weights=torch.full((parts, heads), torch.nan, device=device),
        arrivals=ints(np.zeros((parts, 2))),
        cells=None,
        has_wide=len(items.wide) > 0,
        narrow_rows=divider.narrow_rows if items.short else 1,
    )
    out = torch.full_like(qkv[:, :heads], torch.nan).contiguous()
    assert items.short == (spans is SHORT)
    if work.has_wide:
        wide.attend_wide(out.flatten(1), qkv.flatten(1), cache, work, rule)
    attend_narrow(out.flatten(1), qkv.flatten(1), cache, work, rule)

    expected = []
    queries = qkv[:, :heads].float().split(step.counts[items.order].tolist())
    for span, own, at in zip(items.order, queries, positions, strict=True):
        kv = cache.float()[ints(step.page_table[span])].permute(1, 0, 3, 2, 4).flatten(1, 2)
        keys = np.arange(kv.shape[1])
        visible = ints((keys <= at[:, None]) & (keys >= sight.first_keys(at)[:, None])).bool()
        expected.append(reference.attention(own * rule.scale, *kv, visible, rule.cap, rule.sinks))
    close(out, torch.cat(expected))
    assert not work.arrivals.any()


@pytest.mark.parametrize(("size", "normed"), [(128, True), (80, False)])
def test_rotate_and_store(device, half, close, size, normed):
    qkv = torch.randn(3, 18 + 4, size, device=device).to(half)
    qkv[1, -1, 0] = torch.nan
    rope, gains = torch.randn(9, size, device=device), torch.randn(2, size, device=device).to(half)
    positions, cells = torch.tensor([[8, 0, 0, 0], [13, 2, -1, 0]], device=device).int()
    queries, keys, values = qkv[:2].float().nan_to_num().split([18, 2, 2], dim=1)
    if normed:
        queries = reference.rms_norm(queries, gains[0].float(), 1e-6)
        keys = reference.rms_norm(keys, gains[1].float(), 1e-6)
    cache = qkv.new_zeros(4, 2, 2, 4, size)
    norms = (*gains, 1e-6) if normed else None
    rotate_and_store(qkv.flatten(1), cache, rope, positions, cells, norms)

    stored = cache.permute(1, 0, 3, 2, 4).flatten(1, 2)
    close(qkv[:2, :18], reference.rotate(queries, rope[[8, 0]]))
    close(stored[0, [13, 2]], reference.rotate(keys, rope[[8, 0]]))
    assert torch.equal(stored[1, [13, 2]].float(), values)
    stored[:, [13, 2]] = 0
    assert not stored.any()


def test_fp8_keys_and_values_stop_at_its_largest_number(device, half):
    qkv = torch.randn(2, 3, 16, device=device).to(torch.float8_e4m3fn).to(half)
    qkv[0, :, :3] = torch.tensor([900, -900, torch.nan])
    expected = qkv.float().nan_to_num()
    cache = qkv.new_zeros(1, 2, 1, 2, 16).to(torch.float8_e4m3fn)
    cells = torch.arange(2, device=device).int()
    rotate_and_store(qkv.flatten(1), cache, None, cells, cells, None)
    assert torch.equal(qkv[1, 0].float(), expected[1, 0])
    assert qkv[0, 0, 0] == 900
    assert torch.equal(cache.float()[0, :, 0, 1], expected[1, 1:])
    assert cache.float()[0, 1, 0, 0, :3].tolist() == [448, -448, 0]
