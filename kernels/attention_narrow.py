"""Narrow attention in Triton. `attention.py` explains the items."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixmesh.kernels.attention import (
    ITEM_WORDS,
    Rule,
    Work,
    attend_to,
    finished,
    first_key,
    fixed_block,
    fold,
    is_small,
    is_tuned,
    new_split,
    no_keys_yet,
    no_splits_yet,
    shape_of,
    sink_share,
)
from radixmesh.kernels.attention_splits import arrive, join_parts, split_end, store_part, total_of
from radixmesh.kernels.launch import await_inputs, block_of, let_next_start, prefetch

_ITEM_WORDS = tl.constexpr(ITEM_WORDS)


@triton.jit
def _merge(
    state,
    source,
    first,
    end,
    queries,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Attend to parts `first` to `end`: each is a value, and its weight is its query's score."""
    parts, weights = source
    g, d = tl.arange(0, state[0].shape[0])[:, None], tl.arange(0, state[0].shape[1])[None, :]
    for start in tl.range(first * GROUP, end * GROUP, BLOCK_N, num_stages=1):
        n = start + tl.arange(0, BLOCK_N)
        at, inside = n // GROUP * HEADS + n % GROUP, n < end * GROUP
        logs = tl.load(weights + at, inside, other=float("-inf"), cache_modifier=".cg")
        cells = parts + at[:, None] * SIZE + d
        values = tl.load(cells, inside[:, None] & (d < SIZE), other=0, cache_modifier=".cg")
        own = (n[None, :] - first * GROUP) % queries == g % queries
        scores = tl.where(own, logs[None, :], float("-inf"))
        state = fold(state, scores, 1.0, values)
    return state


@triton.jit
def _narrow(
    out,
    qkv,
    cache,
    page_table,
    items,
    parts,
    weights,
    arrivals,
    positions,
    scale,
    squeeze,
    sinks,
    WINDOW: tl.constexpr,
    table_stride,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_G: tl.constexpr,
    AFTER_WIDE: tl.constexpr,
    SEVERAL: tl.constexpr,
    SPLIT: tl.constexpr,
    QUERIES: tl.constexpr,
):
    HEADS: tl.constexpr = KV_HEADS * GROUP
    item, head = items + tl.program_id(1) * _ITEM_WORDS, tl.program_id(0)
    row, slot, first, end = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
    part, first_part = tl.load(item + 4), tl.load(item + 5)
    first_narrow, num_narrow = tl.load(item + 6), tl.load(item + 7)
    count = 1
    if SEVERAL:
        num_narrow, count = num_narrow & 0xFFFF, 1 + (num_narrow >> 16)
    source = cache + head * PAGE * SIZE, page_table + slot * table_stride
    if not AFTER_WIDE and end > 0:
        # The first keys and values travel while the kernel before this one ends.
        line = tl.arange(0, 128)
        LINE: tl.constexpr = 128 if cache.dtype.element_ty.is_fp8() else 64
        key = tl.minimum(first + line // 2 * LINE // SIZE, end - 1)
        page = tl.load(source[1] + key // PAGE).to(tl.int64)
        cell = (page * 2 + line % 2) * KV_HEADS * PAGE + key % PAGE
        prefetch(source[0] + cell * SIZE + line // 2 * LINE % SIZE)
    # The wide kernel has waited for all before it, so beside it only its parts are not ready.
    # One program waits in any case, or this kernel could end first.
    if not AFTER_WIDE or tl.program_id(1) == tl.num_programs(1) - 1:
        await_inputs()
    else:
        let_next_start()
    if end == 0:
        return
    g, d = tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_D)[None, :]
    real, below, heads = g < count * GROUP, 0, head * GROUP + g
    limits, own = end, tl.load(positions + row) if WINDOW or SEVERAL else 0
    if SEVERAL:
        below, heads = g // GROUP, head * GROUP + g % GROUP
        own += below[:, None]
        limits = tl.minimum(own + 1, end)
    inside = real[:, None] & (d < SIZE)
    qkv += row.to(tl.int64) * (HEADS + 2 * KV_HEADS) * SIZE
    queries = qkv + (below * (HEADS + 2 * KV_HEADS) + heads)[:, None] * SIZE + d
    q = tl.load(queries, inside, other=0, cache_modifier=".cg")
    seen = limits, first_key(own, WINDOW), scale, squeeze
    at, out = below * HEADS + heads, out + row.to(tl.int64) * HEADS * SIZE
    if SPLIT:
        alone = (num_narrow == 1) & (first_part == part) & (end <= split_end(first, SPLIT, WINDOW))
        splits = 0
        while first < end:
            high = tl.minimum(split_end(first, SPLIT, WINDOW), end)
            mixed, peak, totals = attend_to(
                new_split(q), q, source, first, high, seen, KV_HEADS, PAGE, SIZE, BLOCK_N, WINDOW, 1
            )
            split = mixed, peak, total_of(totals)
            if alone:
                mixed = finished(split, sinks, head * GROUP + g % GROUP)
                tl.store(out + at[:, None] * SIZE + d, mixed, inside)
            else:
                store_part(
                    (parts, weights), (part + splits * count) * HEADS + at, real, split, SIZE, d
                )
            first, splits = high, splits + 1
        if alone:
            return
        tl.debug_barrier()
        if num_narrow > 1:
            splits = arrive(arrivals + first_part * KV_HEADS + head, splits, num_narrow)
        if splits == 0:
            return
        if first_part < first_narrow:
            await_inputs()
        own_heads = head * GROUP + tl.arange(0, QUERIES) % GROUP
        own_at = tl.arange(0, QUERIES) // GROUP * HEADS + own_heads
        kept = tl.arange(0, QUERIES) < count * GROUP
        joined = join_parts(
            no_splits_yet(QUERIES, BLOCK_D),
            (parts, weights),
            (first_part * HEADS + own_at, kept, d),
            first_narrow - first_part + splits,
            count * HEADS,
            SIZE,
        )
        cells = out + own_at[:, None] * SIZE + d
        tl.store(cells, finished(joined, sinks, own_heads), kept[:, None] & (d < SIZE))
        return
    state = attend_to(
        no_keys_yet(q), q, source, first, end, seen, KV_HEADS, PAGE, SIZE, BLOCK_N, WINDOW, True
    )
    within, of_head = at[:, None] * SIZE + d, (parts + head * GROUP * SIZE, weights + head * GROUP)
    if not SEVERAL and (part == first_narrow) & (first_part < part):
        await_inputs()
        state = _merge(state, of_head, first_part, part, GROUP, HEADS, GROUP, SIZE, BLOCK_G)
    if num_narrow > 1:
        mixed, peak, total = state
        tl.store(parts + part * HEADS * SIZE + within, mixed / total[:, None], inside)
        tl.store(weights + part * HEADS + at, peak + tl.log2(total), real)
        tl.debug_barrier()
        arrivals += first_part * KV_HEADS + head
        if tl.atomic_add(arrivals, 1, sem="acq_rel") < num_narrow - 1:
            return
        tl.store(arrivals, 0)
        state = _merge(
            no_keys_yet(q),
            of_head,
            first_narrow,
            first_narrow + num_narrow * count,
            count * GROUP,
            HEADS,
            GROUP,
            SIZE,
            max(BLOCK_N, BLOCK_G),
        )
    mixed, peak, total = state
    if sinks is not None:
        total += sink_share(tl.load(sinks + heads, real, other=0), peak)
    tl.store(out + within, mixed / total[:, None], inside)


def narrow_programs(stored: torch.dtype, size: int, fixed: bool) -> int:
    """How many run on a processor at once, of this kernel or of Gluon's."""
    if fixed and is_tuned(stored, size):
        return 1
    return 8 if stored.itemsize == 1 else 4


def attend_narrow(out: Tensor, qkv: Tensor, cache: Tensor, work: Work, rule: Rule) -> None:
    """Launched right after any wide items, it runs beside them and then merges their parts."""
    _, _, kv_heads, _, size = cache.shape
    queries = out.shape[1] // size // kv_heads * work.narrow_rows
    block_g = block_of(queries)
    block_n, warps = 64 if is_small(size, out.itemsize) else 32, 4
    light = out.itemsize == 2 and size <= 128 and work.narrow_rows == 1 and not work.split
    # A warp by itself waits for no other. That pays if widening takes registers, or with the many
    # short items after a shared prefix. Larger steps are mostly prompts.
    if cache.itemsize == 1 or (light and work.has_wide and 128 <= len(out) <= 512):
        block_n, warps = 32, min(triton.cdiv(block_g * block_of(size) * out.itemsize, 4096), 4)
    elif light and block_g == 16 and not work.has_wide and len(out) > 16:
        warps = 2
    if work.split:
        block_n = fixed_block(cache, out.itemsize)
    _narrow[kv_heads, len(work.narrow)](
        *(out, qkv, cache, work.page_table, work.narrow, work.parts, work.weights, work.arrivals),
        *(work.positions, *rule.arguments(), *shape_of(out, cache, work), block_of(size)),
        *(block_n, block_g, work.has_wide, work.narrow_rows > 1, work.split),
        triton.next_power_of_2(queries),
        num_warps=warps,
        num_stages=2,
        # So that three fit on a processor, as their shared memory does.
        maxnreg=168 if block_n == 128 and work.narrow_rows == 1 else None,
        **work.options(),
    )
