import numpy as np
import pytest

from radixmesh.kernels.latent import PART_BITS
from radixmesh.services.worker.backends.latent_items import LatentDivider
from radixmesh.services.worker.layers import Sight
from tests.support.steps import step_of


@pytest.mark.parametrize("seed", range(40))
def test_each_row_sees_each_of_its_keys_once_within_the_bounds(seed):
    rng = np.random.default_rng(seed)
    spans, chosen = [], int(rng.choice([0, 0, 300]))
    for _ in range(rng.integers(1, 30)):
        shared, count = rng.choice([0, 130, 700]), rng.choice([1, 1, 1, 1, rng.integers(2, 9), 600])
        spans.append((shared, shared + rng.integers(rng.choice([2, 300, 5000])), count))
    step, at_once = step_of(spans, 16), int(rng.integers(1, 133))
    divider = LatentDivider(
        *(16, 1 if chosen else int(rng.integers(1, 9)), at_once, at_once, 100),
        Sight(4, 1, 24, latent=16, chosen=chosen),
        short_rows=32,
        max_splits=at_once,
        room=int(rng.integers(8000)),
        expanded_tile=128,
    )
    items = divider.divide(step)
    slots = step.slots[items.order].repeat(step.counts[items.order])
    ends = np.concatenate([step.starts[i] + 1 + np.arange(step.counts[i]) for i in items.order])
    counts = items.wide[0, :4] if len(items.wide) else np.array([0, 0, 0, len(slots)])
    wide, tiles, blocks, _ = np.split(items.wide[1:], counts[:3].cumsum())

    ranges, parts = [[] for _ in slots], [[] for _ in slots]
    for first_row, slot, first, end, rows, part, _, _ in [*wide, *items.narrow]:
        pages = slice(first // 16, -(-end // 16))
        for row in range(first_row, first_row + rows):
            if chosen:
                assert slot == row
            else:
                assert (step.page_table[slot] == step.page_table[slots[row]])[pages].all()
            assert row < counts[3]
            ranges[row].append((first, min(end, ends[row])))
            parts[row].append(part)
    owners = np.full(divider.room, -1)
    for place, slot, first, end in blocks[:, :4]:
        own = np.arange(first, min(first + 128, end)) + place
        assert (owners[own] < 0).all()
        owners[own] = slot
    for first_row, place, _, end, rows in tiles[:, :5]:
        assert (owners[place : place + end] == slots[first_row]).all()
        assert first_row >= counts[3]
        for row in range(first_row, first_row + rows):
            ranges[row].append((0, end - rows + row - first_row + 1))
            parts[row].append(-1)

    entries = np.pad(items.first_parts, (0, len(slots) - len(items.first_parts)))
    firsts, numbers = np.divmod(entries, 1 << PART_BITS)
    for row, end in enumerate(ends):
        starts, stops = zip(*sorted(ranges[row]), strict=True)
        assert (*starts, min(end, chosen or end)) == (0, *stops)
        assert sorted(parts[row]) == (list(range(numbers[row])) if numbers[row] > 1 else [-1])
    assert (firsts == numbers.cumsum() - numbers)[numbers > 0].all()
    most_spans = min(len(slots), 32)
    assert len(items.first_parts) <= most_spans
    assert numbers.sum() <= divider.most_parts(most_spans)
    assert len(items.narrow) <= divider.most_narrow(most_spans)
    assert len(items.wide) <= divider.most_wide(len(slots), most_spans)
    assert items.short == (not len(items.wide) and len(slots) > len(spans))
