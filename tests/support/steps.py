"""Steps made without a scheduler."""

import numpy as np

from radixmesh.services.worker.slots import Step


def step_of(spans, page_size, seed=0):
    """A span is (tokens of a common prefix, start, count); its slot is its index."""
    shared, starts, counts = np.array(spans, np.int32).T
    width = -(-(starts + counts).max() // page_size)
    table = np.random.default_rng(seed).permutation((len(spans) + 1) * width).astype(np.int32)
    table = table.reshape(-1, width)
    table = np.where(np.arange(width) < shared[:, None] // page_size, table[-1], table[:-1])
    slots = np.arange(len(spans), dtype=np.int32)
    return Step(slots, starts, counts, None, np.zeros(counts.sum()), None, None, table)
