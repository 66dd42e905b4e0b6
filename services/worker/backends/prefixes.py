"""Finding the prefixes that rows share, from their page numbers alone."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from radixmesh.arrays import Ints

MAX_NESTING = 4
MIN_ROWS = 4
"""A tile of fewer rows costs more than the reads that it saves."""


class Group(NamedTuple):
    """Rows `first` to `end` have the same keys `first_key` to `end_key`."""

    first: int
    end: int
    first_key: int
    end_key: int


def find_groups(
    page_table: Ints, slots: Ints, positions: Ints, page_size: int, unit: int
) -> tuple[NDArray[np.intp], list[Group]]:
    """An order of the rows that makes each group a range, and the groups, outer ones first.

    A group's keys are multiples of `unit`, and end before each of its rows' positions.
    """
    if len(slots) < MIN_ROWS or len(np.unique(page_table[slots, 0])) > len(slots) - MIN_ROWS + 1:
        return np.arange(len(slots)), []
    # A shared page stands for all before it, so the last page of each unit is enough to compare.
    stride = max(unit // page_size, 1)
    full = positions // (stride * page_size)
    width = np.partition(full, -MIN_ROWS)[-MIN_ROWS]
    last_pages = page_table[slots, stride - 1 : width * stride : stride]
    pages = np.repeat(~slots[:, None], width + 1, axis=1)
    np.copyto(pages[:, :width], last_pages, where=np.arange(width) < full[:, None])
    order = pages.view(f"V{pages.strides[0]}").ravel().argsort()
    pages = pages[order]
    with_next = (pages[1:] != pages[:-1]).argmax(axis=1) * stride * page_size

    groups = []
    ranges = [(0, len(slots), 0, 0, 0)]
    while ranges:
        first, end, covered, nesting, left_out = ranges.pop()
        common = int(with_next[first : end - 1].min())
        edges = np.flatnonzero(with_next[first : end - 1] == common) + first + 1
        edges = np.concatenate([[first], edges, [end]])
        sizes = np.diff(edges)
        # Where a few rows branch off early, the others do better to go on as one longer group.
        left_out += end - first - sizes.max() if common > covered else 0
        if common > covered and (left_out >= MIN_ROWS or sizes.max() < MIN_ROWS):
            groups.append(Group(first, end, covered, common))
            covered, nesting, left_out = common, nesting + 1, 0
        if nesting < MAX_NESTING:
            for index in np.flatnonzero(sizes >= MIN_ROWS):
                low, high = edges[index : index + 2].tolist()
                ranges.append((low, high, covered, nesting, left_out))
    return order, groups
