"""Dividing a step's attention into the items that the kernels work through."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from radixmesh.arrays import Ints
from radixmesh.kernels.attention import ITEM_WORDS, KEY_BLOCK
from radixmesh.services.worker.backends.prefixes import MAX_NESTING, Group, find_groups
from radixmesh.services.worker.layers import Sight
from radixmesh.services.worker.slots import Step, ragged_range

_NARROW_BLOCK = 64
_MAX_SPLITS = 32
"""One program merges a row's parts, so more of them would take longer than they save."""

_NO_ITEMS = np.zeros((0, ITEM_WORDS), np.int32)
_Keys = TypeVar("_Keys", int, Ints)


@dataclass
class Items:
    order: NDArray[np.intp]
    """The spans as their rows are laid out: those of one row first."""
    first_parts: Ints
    """For each of those single rows."""
    narrow: Ints
    wide: Ints


@dataclass(frozen=True)
class Divider:
    page_size: int
    tile: int
    """Rows of a wide item."""
    wide_at_once: int
    narrow_at_once: int
    """How many items of each kind fill the device."""
    least_saving: int
    """Shared prefixes are read once only if that saves reading this many keys."""
    sight: Sight

    def most_narrow(self, rows: int) -> int:
        return min(rows + self.narrow_at_once, rows * _MAX_SPLITS)

    def most_wide(self, rows: int, spans: int) -> int:
        return (1 + MAX_NESTING) * (rows // self.tile + spans) + self.wide_at_once

    def most_parts(self, spans: int) -> int:
        return self.most_narrow(spans) + MAX_NESTING * spans + self.wide_at_once * self.tile

    def divide(self, step: Step, order: NDArray[np.intp] | None = None) -> Items:
        """Only the division that chooses the rows' `order` looks for shared prefixes."""
        (single,), (longer,) = (step.counts == 1).nonzero(), (step.counts > 1).nonzero()
        groups: list[Group] = []
        if order is not None:
            single = order[: len(single)]
        elif not self.sight.window and step.starts[single].sum() > self.least_saving:
            order, groups = find_groups(
                step.page_table, step.slots[single], step.starts[single], self.page_size, KEY_BLOCK
            )
            single = single[order]
            saving = sum((g.end - g.first - 1) * (g.end_key - g.first_key) for g in groups)
            if saving < self.least_saving:
                groups = []
        slots = step.slots[single]
        wide, covered, shared_parts = self._shared(groups, slots)
        if self.sight.window:
            covered = self._first_keys(step.starts[single], _NARROW_BLOCK)
        if len(longer):
            wide = np.concatenate([wide, self._prompts(step, longer, len(single))])
        if len(wide):
            wide = wide[(wide[:, 2] - wide[:, 3]).argsort(kind="stable")]
        narrow, first_parts = self._narrow(slots, covered, step.starts[single] + 1, shared_parts)
        return Items(np.concatenate([single, longer]), first_parts, narrow, wide)

    def _first_keys(self, positions: Ints, block: int) -> Ints:
        return self.sight.first_keys(positions) // block * block

    def _shared(self, groups: list[Group], slots: Ints) -> tuple[Ints, Ints, Ints]:
        """The groups' items; and for each row, the keys that they cover and in how many parts."""
        covered, parts = np.zeros((2, len(slots)), np.int32)
        if not groups:
            return _NO_ITEMS, covered, parts
        keys = sum(-((g.first - g.end) // self.tile) * (g.end_key - g.first_key) for g in groups)
        split = max(-(-keys // (self.wide_at_once * KEY_BLOCK)), 2) * KEY_BLOCK
        items = []
        for first, end, first_key, end_key in groups:
            for key in range(first_key, end_key, split):
                keys_of = slots[first], key, min(key + split, end_key)
                for row in range(first, end, self.tile):
                    items.append((row, *keys_of, min(self.tile, end - row), parts[first], 0, 0))
                parts[first:end] += 1
            covered[first:end] = end_key
        return np.array(items, np.int32), covered, parts

    def _prompts(self, step: Step, spans: NDArray[np.intp], first_row: int) -> Ints:
        counts = step.counts[spans]
        tiles = -(-counts // self.tile)
        offsets = ragged_range(np.zeros_like(tiles), tiles) * self.tile
        items = np.zeros((len(offsets), ITEM_WORDS), np.int32)
        items[:, 0] = (first_row + counts.cumsum() - counts).repeat(tiles) + offsets
        items[:, 1] = step.slots[spans].repeat(tiles)
        items[:, 4] = np.minimum(counts.repeat(tiles) - offsets, self.tile)
        items[:, 3] = step.starts[spans].repeat(tiles) + offsets + items[:, 4]
        items[:, 2] = self._first_keys(items[:, 3] - items[:, 4], KEY_BLOCK)
        items[:, 5] = -1
        return items

    def _narrow(self, slots: Ints, covered: Ints, ends: Ints, shared: Ints) -> tuple[Ints, Ints]:
        if not len(slots):
            return _NO_ITEMS, shared
        keys = ends - covered
        lengths = self._lengths(keys)
        splits = (keys - 1) // lengths + 1
        parts = shared + splits
        first_parts = parts.cumsum(dtype=np.int32) - parts
        rows = np.arange(len(slots), dtype=np.int32)
        own = first_parts + shared
        columns = rows, slots, covered, ends, own, first_parts, own, splits
        items = np.array(columns).repeat(splits, axis=1)
        if items.shape[1] > len(slots):
            index = ragged_range(np.zeros(len(slots), np.int32), splits)
            lengths = lengths.repeat(splits)
            items[2] += index * lengths
            items[3] = np.minimum(items[2] + lengths, items[3])
            items[4] += index
        # The longest go first, so that the last programs end together.
        return items.T[(items[2] - items[3]).argsort()], first_parts

    def _lengths(self, keys: Ints) -> Ints:
        """The most keys in an item, for each row."""
        rows, at_once = len(keys), self.narrow_at_once
        length = _whole_blocks(max(int(keys.sum()) // at_once, int(keys.max()) // _MAX_SPLITS))
        lengths = np.full(rows, length, np.int32)
        if rows > at_once and 0 < (spill := rows % at_once) <= at_once // 2:
            # The shortest rows run last, and so few could not keep the memory busy unless cut.
            room = self.most_narrow(rows) - rows - int(((keys - 1) // length).sum())
            pieces = min(at_once // spill, 1 + room // spill, 4)
            last = keys.argpartition(spill)[:spill]
            lengths[last] = _whole_blocks(keys[last] // pieces).clip(2 * _NARROW_BLOCK, length)
        return lengths


def _whole_blocks(keys: _Keys) -> _Keys:
    return (keys // _NARROW_BLOCK + 1) * _NARROW_BLOCK
