"""A layer of latent attention with random weights and cache, and a step described for it."""

from typing import NamedTuple

import numpy as np
import torch

from radixmesh.kernels.draws import DRAW
from radixmesh.mesh.v1.common_pb2 import Capacity
from radixmesh.services.worker.backends import Pool, fused_latent
from radixmesh.services.worker.backends.description import Size
from radixmesh.services.worker.layers import Cache, Norm, Sight
from radixmesh.services.worker.parts.latent import Indexer, Latent
from tests.support.steps import step_of


class Shape(NamedTuple):
    """By default DeepSeek's."""

    heads: int
    chosen: int = 0
    latent: int = 512
    turned: int = 64
    plain: int = 128
    value: int = 128
    index_heads: int = 64
    index_size: int = 128


class Bench:
    def __init__(self, shape, spans, page_size, dtype, device, context=0):
        """`step_of` explains the spans."""

        def random(*size, scale=1.0):
            return torch.randn(size, device=device, dtype=dtype).mul_(scale)

        def cache(size, sight=None):
            made = Cache((size,), sight)
            made.tensor = random(step.page_table.max() + 1, page_size, size)
            return made

        self.step = step = step_of(spans, page_size)
        context = max(context, step.page_table.shape[1] * page_size)
        pages = np.indices(step.page_table.shape).reshape(2, -1)
        step.page_writes = np.vstack([pages, step.page_table.ravel()]).T
        more = -(-context // page_size) - step.page_table.shape[1]
        step.page_table = np.pad(step.page_table, [(0, 0), (0, more)])
        step.draws = np.zeros(len(spans), DRAW)
        heads, chosen, latent, turned, plain, value, index_heads, index_size = shape
        sight = Sight(heads, 1, latent + turned, latent=latent, chosen=chosen)
        angles = 7 * torch.rand(context, turned // 2, device=device)
        indexer, widths = None, [heads * (plain + turned), sight.size]
        if chosen:
            norm = torch.randn(2, index_size, device=device)
            indexer = Indexer(index_heads, cache(index_size), *norm)
            widths = [widths[0] + index_heads * index_size, widths[1] + index_size + index_heads]
        rope = torch.cat([angles.cos(), angles.sin()], 1)
        self.layer = Latent(
            *(sight, cache(sight.size, sight), 1.5 * (plain + turned) ** -0.5, rope),
            Norm(random(latent), 0.01),
            *(random(heads, size, latent, scale=latent**-0.5) for size in (plain, value)),
            indexer,
        )
        self.pool = Pool(
            [], Capacity(page_size=page_size, num_slots=len(spans)), context, device, dtype
        )
        self.rows = -(-len(step.tokens) // 4) * 4 if len(step.tokens) > 1 else 1
        self.queries, self.keys = random(self.rows, sum(widths)).split(widths, 1)

    def describe(self, **changes):
        """With `changes` to the divider."""
        largest = Size(self.rows, min(self.rows, 512), True)
        self.lane = lane = fused_latent.LatentLane(self.layer.sight, self.pool, largest)
        for name, value in changes.items():
            assert hasattr(lane.divider, name)
            object.__setattr__(lane.divider, name, value)
        self.items = items = lane.divider.divide(self.step)
        size = largest._replace(wide=len(items.wide) > 0)
        lane.describe(self.step, items, size)
        self.work = lane.work(size)
        self.spans = lane.words[lane.layout(size).spans :][: 3 * size.spans].view(-1, 3)

    def attend(self):
        return fused_latent.attend(self.queries, self.keys, self.layer, self.work, self.spans)
