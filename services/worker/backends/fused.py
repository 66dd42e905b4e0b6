"""Steps as Triton kernels in CUDA graphs: the path of a GPU.

The host describes a step in one array of int32 and copies it to a fixed place on the device. Then
the model's trunk runs, and after it the head, which samples. Steps are padded to a few sizes, and
each size is a graph.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from triton.runtime.errors import OutOfResources

from radixmesh.arrays import Ints
from radixmesh.errors import StartupError
from radixmesh.kernels import attention, sampling
from radixmesh.kernels.attention import ITEM_WORDS
from radixmesh.kernels.draws import DRAW, DRAW_WORDS, UNMASKED
from radixmesh.kernels.launch import PROCESSORS
from radixmesh.kernels.masks import mask
from radixmesh.mesh.v1.common_pb2 import Capacity
from radixmesh.services.worker.backends import Edit, Masks, Pool, Sampled, Scores, States, Wrap
from radixmesh.services.worker.backends.description import Description, Layout, Size, blank
from radixmesh.services.worker.backends.fused_ops import FusedOps, apply
from radixmesh.services.worker.backends.items import Divider
from radixmesh.services.worker.layers import Model, Ops
from radixmesh.services.worker.slots import Step
from radixmesh.services.worker.transfers import stage, upload

_CASCADE_BYTES = 32 << 20
"""The wide kernel's launch and its parts cost about as much as reading this, in each layer."""

_DIVIDE_EVERY = 32
"""A streak's items grow unevenly, so its attention is divided anew after this many steps."""

_TOP_P_WORD = DRAW.fields["top_p"][1] // 4  # type: ignore[index]

_Head = tuple[int, bool]
"""A head's rows, and whether it applies masks."""


def _buckets(most: int) -> list[int]:
    """Padding costs little while the weights' reading takes the time, and later up to an eighth."""
    sizes = [1, 2, 4, 8, 16]
    while sizes[-1] < most:
        eighth = 1 << sizes[-1].bit_length() - 4
        sizes.append(sizes[-1] + max(16, min(eighth, 256), eighth // 4))
    return sizes[: bisect_left(sizes, most) + 1]


class FusedBackend:
    def __init__(self, model: Model, pool: Pool, capacity: Capacity, graph_rows: float) -> None:
        cache, slots = pool.cache, capacity.num_slots
        _, _, kv_heads, _, page_size, head_size = cache.shape
        tile = attention.tile_rows(cache) * kv_heads // pool.num_heads
        if not tile or head_size > 256 or head_size % 2:
            raise StartupError("the kernels cannot run these heads: use --attention-backend torch")
        self.asynchronous = cache.is_cuda
        self._model, self._pool, self._num_slots = model, pool, slots
        self._divider = Divider(
            page_size,
            tile,
            wide_at_once=max(PROCESSORS // kv_heads, 1),
            narrow_at_once=max(4 * PROCESSORS // kv_heads, 1),
            least_saving=_CASCADE_BYTES // (2 * kv_heads * head_size * cache.itemsize),
        )
        self._span_buckets = _buckets(slots)
        self._row_buckets = _buckets(capacity.max_feed_tokens + slots)
        spans, rows = self._span_buckets[-1], self._row_buckets[-1]
        words = Layout.of(Size(rows, spans, self._divider.most_narrow(spans), True)).wide
        parts = self._divider.most_parts(spans)

        ints = partial(torch.zeros, dtype=torch.int32, device=cache.device)
        self._description = ints(words + self._divider.most_wide(rows, spans) * ITEM_WORDS)
        self._page_table = ints(slots, -(-len(pool.rope) // page_size))
        self._last_tokens = ints(slots + 1)  # Padding samples into the last one.
        self._tokens, self._arrivals = ints(spans), ints(parts, kv_heads)
        self._parts = cache.new_empty(parts, pool.num_heads, head_size)
        self._weights = cache.new_empty(parts, pool.num_heads, dtype=torch.float32)
        self._hidden = cache.new_zeros(spans, model.head.weight.shape[1])
        self._logits = cache.new_empty(spans, len(model.head.weight))
        self._mask_codes = ints(spans).fill_(UNMASKED)
        self._mask_bits = ints(slots, -(-len(model.head.weight) // 32))
        self._last: Description | None = None
        self._graphs: dict[Size | _Head, torch.cuda.CUDAGraph] = {}
        try:
            if cache.is_cuda:
                self._warm_up(graph_rows)
        except OutOfResources as error:
            cause = "this GPU cannot run the kernels for this model"
            raise StartupError(f"{cause}: use --attention-backend torch") from error
        except torch.OutOfMemoryError as error:
            advice = "lower --mem-fraction-static or --chunked-prefill-size"
            raise StartupError(f"the GPU has no memory left for a step: {advice}") from error

    def forward(self, step: Step, wrap: Wrap | None = None) -> States:
        if len(step.page_writes):
            slots, indices, _ = step.page_writes.T
            at = slots * step.page_table.shape[1] + indices
            pages = step.page_table[slots, indices]
            writes = upload(np.array([at, pages]), self._page_table.device, torch.int32)
            self._page_table.view(-1)[writes[0]] = writes[1]
        if self._last and step.streak % _DIVIDE_EVERY:
            self._last.advance(step)
        else:
            items = self._divider.divide(step)
            padded = self._size(len(step.tokens), len(items.wide) > 0)
            self._last = Description(step, items, padded, self._divider.page_size)
        size, rows = self._last.size, self._last.rows
        _copy_into(self._description, self._last.words)
        if wrap:
            self._trunk(size, lambda ops: wrap(ops, rows))
        elif graph := self._graphs.get(size):
            graph.replay()
        else:
            self._trunk(size)
        return States(self._hidden, rows)

    def sample(
        self, step: Step, states: States, edit: Edit | None = None, masks: Masks | None = None
    ) -> Sampled:
        spans = _round_up(len(step.slots), self._span_buckets)
        if masked := masks is not None:
            self._upload_masks(masks, spans)
        if not edit and (graph := self._graphs.get((spans, masked))):
            graph.replay()
        else:
            self._head(spans, masked, edit)
        return Sampled(self._logits, self._tokens)

    def mask(self, scores: torch.Tensor, masks: Masks) -> None:
        self._upload_masks(masks, len(scores))
        mask(scores, self._mask_codes, self._mask_bits)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(hidden, self._model.head.weight, self._model.head.bias)

    def _size(self, rows: int, wide: bool) -> Size:
        rows = _round_up(rows, self._row_buckets)
        spans = min(rows, self._span_buckets[-1])
        return Size(rows, spans, self._divider.most_narrow(spans), wide)

    def _upload_masks(self, masks: Masks, rows: int) -> None:
        codes = np.full(rows, UNMASKED, np.int32)
        codes[: len(masks.codes)] = masks.codes
        _copy_into(self._mask_codes, codes)
        self._mask_bits[: len(masks.bits)].copy_(masks.bits, non_blocking=True)

    def _trunk(self, size: Size, wrap: Callable[[Ops], Ops] = lambda ops: ops) -> None:
        at, words = Layout.of(size), self._description
        work = attention.Work(
            self._page_table,
            positions=words[at.positions :],
            first_parts=words[at.first_parts :],
            narrow=words[at.narrow : at.wide].view(size.narrow, ITEM_WORDS),
            wide=words[at.wide :],
            num_wide=words,
            parts=self._parts,
            weights=self._weights,
            arrivals=self._arrivals,
        )
        tokens, cells = words[at.tokens :][: size.rows], words[at.cells :]
        span_ends = words[at.span_ends :][: size.spans] if size.wide else None
        ops = FusedOps(self._pool, self._last_tokens, tokens, cells, span_ends, work, self._hidden)
        self._model.forward(wrap(ops))

    def _head(self, spans: int, masked: bool, edit: Edit | None = None) -> None:
        logits = apply(self._logits[:spans], self._hidden[:spans], self._model.head)
        if masked:
            mask(logits, self._mask_codes, self._mask_bits)
        draws = self._description[Layout.of(Size(1, 1, 0, False)).draws :]
        scores = edit(logits) if edit else Scores(logits)
        if scores.kept is not None:
            draws.view(torch.float32)[_TOP_P_WORD::DRAW_WORDS][:spans].div_(scores.kept)
        sampling.sample(self._tokens, self._last_tokens, scores.values, draws)

    def _warm_up(self, graph_rows: float) -> None:
        """Run every size on padding alone, so that no request waits for a kernel to compile."""
        sizes = [self._size(rows, True) for rows in self._row_buckets]
        sizes += [self._size(rows, False) for rows in self._span_buckets]
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

        def prepare(key: Size | _Head, rows: int, launch: Callable[[], None]) -> None:
            if rows > graph_rows or not self._graphs:
                launch()
                torch.cuda.empty_cache()
            if rows <= graph_rows:
                self._graphs[key] = graph = torch.cuda.CUDAGraph()
                graph.capture_begin(memory, capture_error_mode="relaxed")
                launch()
                graph.capture_end()
                graph.replay()

        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            mask(self._logits[:1], self._mask_codes, self._mask_bits)
            # cuBLAS sets itself up in its first call, which cannot be captured.
            square = self._hidden.new_zeros(64, 64)
            torch.addmm(square[0], square @ square, square)
            for size in sorted(sizes, reverse=True):
                _copy_into(self._description, blank(size, self._num_slots))
                prepare(size, size.rows, partial(self._trunk, size))
                for head in () if size.wide else [(size.spans, False), (size.spans, True)]:
                    prepare(head, size.rows, partial(self._head, *head))
            self._head(1, False, lambda logits: Scores(logits.float()))
            mask(self._logits[:1].float(), self._mask_codes, self._mask_bits)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def _copy_into(fixed: torch.Tensor, words: Ints) -> None:
    fixed[: len(words)].copy_(stage(words, fixed.device, torch.int32), non_blocking=True)


def _round_up(count: int, buckets: list[int]) -> int:
    return buckets[bisect_left(buckets, count)]
