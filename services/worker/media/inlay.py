"""What media change in a step: some rows' embeddings, RoPE's angles, and what some rows see.

The first two are read from one array on the device, so they are part of every CUDA graph.
"""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from radixmesh.arrays import Ints, unpack
from radixmesh.media import runs
from radixmesh.mesh.v1.common_pb2 import Capacity
from radixmesh.mesh.v1.worker_pb2 import Admission, Plan
from radixmesh.services.worker.feature import Feature
from radixmesh.services.worker.layers import Attention, Embedding, Ops, Residual, Sight
from radixmesh.services.worker.media.store import Store
from radixmesh.services.worker.slots import Step, most_draws
from radixmesh.services.worker.transfers import Delivery, copy_into, upload

_WORDS = 4
"""For each row: its row of the store or -1, and what M-RoPE adds to its position on each axis."""


class _Run(NamedTuple):
    """Positions that see each other, of which the step feeds the last `fed` from `row` on."""

    slot: int
    start: int
    end: int
    row: int
    fed: int


class Inlay(Feature):
    def __init__(self, store: Store, rope: tuple[Tensor, float] | None, capacity: Capacity) -> None:
        """With M-RoPE, `rope` has each pair's frequency, and the scale of the rotation."""
        self.store, self.rope, self.page_size = store, rope, capacity.page_size
        self._runs: list[_Run] = []
        self._tower, self._inlays = store.tower, list[list[int]]()
        axes = np.arange(1, _WORDS).repeat(store.tower.sections or 0)
        self.axes = torch.tensor(axes, device=store.table.device)
        self._offsets: dict[int, Ints] = {}
        """By slot, [positions, 3]. The last one holds from there on."""
        rows = 2 * (capacity.max_feed_tokens + most_draws(capacity)) + 16  # With any padding.
        self.words = self.axes.new_zeros(rows, _WORDS, dtype=torch.int32)
        self.counting = torch.arange(rows, dtype=torch.int32, device=self.axes.device)
        self._last_offsets = np.zeros((capacity.num_slots, 3), np.int32)

    def load(self, plan: Plan, step: Step) -> Delivery | None:
        if self.rope:
            for admission in plan.admissions:
                self._admit(admission)
        self._inlays = unpack(plan.inlays).reshape(-1, 5).tolist() if plan.inlays else []
        if failures := self.store.apply(plan):
            return lambda result: result.failed_encodings.extend(failures)
        return None

    def describe(self, step: Step, order: NDArray[np.integer]) -> bool:
        """`order` lists the spans as their rows are laid out. A streak needs this only once.

        Returns whether the step must run outside the graphs.
        """
        slots, counts = step.slots[order], step.counts[order]
        words = np.full((len(step.tokens), _WORDS), -1, np.int32)
        words[:, 1:] = self._last_offsets[slots].repeat(counts, axis=0)
        self.step, self._runs = step, []
        # A span that advances begins with a token that only the device knows.
        if (feeds := step.tokens[step.counts.cumsum() - step.counts] >= 0).any():
            spans = np.array([slots, step.starts[order], counts, counts.cumsum() - counts]).T
            self._describe_prompts(words, spans[feeds[order]].tolist())
        copy_into(self.words.view(-1), words.ravel())
        return bool(self._runs)

    def wrap(self, ops: Ops) -> Ops:
        inlaid = _Inlaid(ops, self, self._runs)
        self._runs = []
        return cast(Ops, inlaid)

    def _describe_prompts(self, words: Ints, spans: list[list[int]]) -> None:
        zero_rows = {}
        for slot, start, count, row in spans:
            zero_rows[slot] = row - start
            if slot in self._offsets:
                offsets = self._offsets[slot][start : start + count]
                words[row : row + len(offsets), 1:] = offsets
        for slot, start, count, id, skipped in self._inlays:
            row = zero_rows[slot] + start
            words[row : row + count, 0] = self.store.rows[id][skipped : skipped + count]
            if self._tower.bidirectional:
                self._runs.append(_Run(slot, start - skipped, start + count, row, count))

    def _admit(self, admission: Admission) -> None:
        parts, reached, shift = [], 0, 0
        for media in admission.media:
            ((start, count),), (grid, after) = runs(media), self._tower.positions(media)
            parts += [np.full((start - reached, 3), shift), (grid - np.arange(count)).T + shift]
            reached, shift = start + count, shift + after - count
        self._last_offsets[admission.slot] = shift
        self._offsets.pop(admission.slot, None)
        if parts:
            self._offsets[admission.slot] = np.concatenate(parts, dtype=np.int32)


class _Inlaid:
    def __init__(self, ops: Ops, inlay: Inlay, runs: list[_Run]) -> None:
        self._ops, self._inlay, self._runs = ops, inlay, runs
        self._views: dict[tuple[_Run, Sight], tuple[Tensor, slice, Tensor]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, embedding: Embedding) -> Residual:
        inlay, positions = self._inlay, self._ops.positions
        words = inlay.words[: len(positions)]
        if inlay.rope:
            frequencies, scale = inlay.rope
            angles = (words.index_select(1, inlay.axes) + positions[:, None]) * frequencies
            self._turns = torch.cat([angles.cos(), angles.sin()], dim=1)
            if scale != 1:
                self._turns *= scale
        stream, rows = self._ops.embed(embedding), words[:, :1]
        given = inlay.store.table.index_select(0, rows[:, 0].clamp(min=0))
        return Residual(torch.where(rows < 0, stream.value, given))

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        if self._inlay.rope:
            attention = replace(attention, rope=self._turns, rope_rows=self._inlay.counting)
        mixed = self._ops.attend(qkv, attention)
        for run in self._runs:
            mixed[run.row : run.row + run.fed] = self._attend_again(qkv, attention, run)
        return mixed

    def _attend_again(self, qkv: Tensor, attention: Attention, run: _Run) -> Tensor:
        """Always as a whole run, so that a prefix hit inside it changes no rounding."""
        if (key := (run, attention.sight)) not in self._views:
            self._views[key] = self._view(*key)
        pages, cells, mask = self._views[key]
        queries, keys, values, scale = self._ops.recall(qkv, attention, pages)
        hit = run.end - run.start - run.fed
        queries = functional.pad(queries[run.row : run.row + run.fed], (0, 0, 0, 0, hit, 0))
        mixed = functional.scaled_dot_product_attention(
            *(queries.transpose(0, 1)[None], keys[None, :, cells], values[None, :, cells], mask),
            scale=scale,
            enable_gqa=True,
        )
        return mixed[0, :, hit:].transpose(0, 1).flatten(1)

    def _view(self, run: _Run, sight: Sight) -> tuple[Tensor, slice, Tensor]:
        """The pages that hold its keys, where in them those are, and which ones each row sees."""
        size, device = self._inlay.page_size, self._inlay.words.device
        firsts = sight.first_keys(np.arange(run.start, run.end, dtype=np.int32))
        first, table = int(firsts[0]), self._inlay.step.pages(sight.window)[0][run.slot]
        # Before the window of the first row that is fed, the table's entries are stale.
        kept = int(firsts[-run.fed]) // size
        pages = table[np.arange(first // size, -(-run.end // size)).clip(kept)]
        mask = torch.arange(first, run.end, device=device) >= upload(firsts, device)[:, None]
        return upload(pages, device), slice(first % size, first % size + run.end - first), mask
