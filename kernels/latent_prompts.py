"""Latent attention for long spans, which expands each head's keys and values first.

A pair of query and key then costs less than a third of what it does absorbed. Spans have their keys
one after another in a scratch buffer, which holds a few heads at a time. There are two lists:

- Tiles of rows: row, the span's place in the buffer, zero, end of keys, rows.
- Blocks to expand: the span's place, slot, first key, end of keys.

They follow the wide items, whose list starts with the three lengths.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from radixmesh.kernels.attention import ITEM_WORDS, NO_PEAK, fold, job_of_turn, num_turns
from radixmesh.kernels.latent import Keys, cells_of
from radixmesh.kernels.launch import HOPPER, OVERLAP, PROCESSORS, await_inputs, block_of

_ITEM_WORDS = tl.constexpr(ITEM_WORDS)


def tile_rows(itemsize: int) -> int:
    """And keys in a block."""
    return 128 if HOPPER and itemsize == 2 else 32


@triton.jit
def _expand(
    buffers,
    cache,
    table,
    lists,
    key_weights,
    value_weights,
    room,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    GROUP: tl.constexpr,
    LATENT: tl.constexpr,
    PLAIN: tl.constexpr,
    VALUE: tl.constexpr,
    TURNED: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    keys, values, shared = buffers
    SIZE: tl.constexpr = LATENT + TURNED
    blocks = lists + (1 + tl.load(lists) + tl.load(lists + 1)) * _ITEM_WORDS
    jobs = tl.load(lists + 2) * GROUP
    await_inputs()
    p, v = tl.arange(0, BLOCK_P)[None, :], tl.arange(0, BLOCK_V)[None, :]
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        item, head = blocks + job // GROUP * _ITEM_WORDS, job % GROUP
        n, end = tl.load(item + 2) + tl.arange(0, BLOCK_M)[:, None], tl.load(item + 3)
        cells = cache + cells_of(table + tl.load(item + 1) * WIDTH, n, end, PAGE) * SIZE
        key = tl.zeros((BLOCK_M, BLOCK_P), tl.float32)
        value = tl.zeros((BLOCK_M, BLOCK_V), tl.float32)
        for start in range(0, LATENT, BLOCK_K):
            k = start + tl.arange(0, BLOCK_K)
            x = tl.load(cells + k[None, :], (n < end) & (k[None, :] < LATENT), other=0)
            key = _product(key, x, key_weights, head, p, k[:, None], PLAIN, LATENT)
            value = _product(value, x, value_weights, head, v, k[:, None], VALUE, LATENT)
        at = (tl.load(item) + n).to(tl.int64)
        tl.store(keys + (head * room + at) * PLAIN + p, key, (n < end) & (p < PLAIN))
        tl.store(values + (head * room + at) * VALUE + v, value, (n < end) & (v < VALUE))
        t = tl.arange(0, BLOCK_T)[None, :]
        inside = (n < end) & (t < TURNED) & (head == 0)
        tl.store(shared + at * TURNED + t, tl.load(cells + LATENT + t, inside), inside)


@triton.jit
def _product(total, x, weights, head, n, k, N: tl.constexpr, K: tl.constexpr):
    weights = tl.load(weights + (head * N + n) * K + k, (n < N) & (k < K), other=0)
    return tl.dot(x, weights.to(x.dtype), total, input_precision="ieee")


@triton.jit
def _rows(source, n, inside, SIZE: tl.constexpr, BLOCK: tl.constexpr, STRIDE: tl.constexpr):
    d = tl.arange(0, BLOCK)[None, :]
    return tl.load(source + n[:, None] * STRIDE + d, inside[:, None] & (d < SIZE), other=0)


@triton.jit
def _expanded(
    out,
    queries,
    heads,
    buffers,
    lists,
    scale,
    room,
    QUERY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    LATENT: tl.constexpr,
    PLAIN: tl.constexpr,
    VALUE: tl.constexpr,
    TURNED: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    SIZE: tl.constexpr = LATENT + TURNED
    tiles = lists + (1 + tl.load(lists)) * _ITEM_WORDS
    turns = num_turns(tl.load(lists + 1) * GROUP)
    await_inputs()
    m = tl.arange(0, BLOCK_M)
    for turn in range(turns):
        job = job_of_turn(turn)
        item, head = tiles + job // GROUP * _ITEM_WORDS, job % GROUP
        rows, place = tl.load(item).to(tl.int64) + m, tl.load(item + 1).to(tl.int64)
        end, count = tl.load(item + 3), tl.load(item + 4)
        own = queries + head * (PLAIN + TURNED)
        q = _rows(own, rows, m < count, PLAIN, BLOCK_P, QUERY_STRIDE)
        own = heads + head * SIZE + LATENT
        q_turned = _rows(own, rows, m < count, TURNED, BLOCK_T, HEADS * SIZE)
        keys = buffers[0] + (head * room + place) * PLAIN
        values, shared = buffers[1] + (head * room + place) * VALUE, buffers[2] + place * TURNED
        total = tl.zeros((BLOCK_M,), tl.float32)
        state = tl.zeros((BLOCK_M, BLOCK_V), tl.float32), total + NO_PEAK, total
        bounds = 0, (end - count) // BLOCK_N * BLOCK_N, end
        for masked in tl.static_range(2):
            for start in range(bounds[masked], bounds[masked + 1], BLOCK_N):
                n = start + tl.arange(0, BLOCK_N)
                inside = n < end if masked else tl.full((BLOCK_N,), True, tl.int1)
                key = _rows(keys, n, inside, PLAIN, BLOCK_P, PLAIN)
                scores = tl.dot(q, key.T, input_precision="ieee")
                turned = _rows(shared, n, inside, TURNED, BLOCK_T, TURNED)
                scores = tl.dot(q_turned, turned.T, scores, input_precision="ieee")
                if masked:
                    scores = tl.where(n[None, :] <= end - count + m[:, None], scores, float("-inf"))
                state = fold(state, scores, scale, _rows(values, n, inside, VALUE, BLOCK_V, VALUE))
        v = tl.arange(0, BLOCK_V)[None, :]
        at, inside = (rows[:, None] * HEADS + head) * VALUE + v, (m[:, None] < count) & (v < VALUE)
        tl.store(out + at, state[0] / state[2][:, None], inside)


def attend(
    out: Tensor,
    queries: Tensor,
    heads: Tensor,
    keys: Keys,
    weights: tuple[Tensor, Tensor],
    lists: Tensor,
    scratch: Tensor,
) -> None:
    """`heads` has the queries' turned numbers. `scratch` is [keys, numbers for each]."""
    count, plain, value = len(weights[0]), weights[0].shape[1], weights[1].shape[1]
    turned, (room, width) = heads.shape[2] - keys.latent, scratch.shape
    group, tile = min((width - turned) // (plain + value), count), tile_rows(out.itemsize)
    ends = [room * group * plain, room * group * (plain + value)]
    buffers = scratch.view(-1).tensor_split(ends)
    sizes = keys.latent, plain, value, turned, *map(block_of, (plain, value, turned))
    block, warps, stages = (64, 8, 3) if tile == 128 else (32, 4, 2)
    for first in range(0, count, group):
        own = min(group, count - first)
        _expand[(PROCESSORS,)](
            *(buffers, keys.cache, keys.table, lists, *(each[first:] for each in weights), room),
            *(keys.table.shape[1], keys.cache.shape[1], own, *sizes, tile, min(tile, 64)),
            num_warps=8 if tile == 128 else 4,
            num_stages=3 if tile == 128 else 2,
            **OVERLAP,
        )
        _expanded[(PROCESSORS,)](
            *(out[:, first:], queries[:, first:], heads[:, first:], buffers, lists),
            *(keys.scale * math.log2(math.e), room, queries.stride(0), count, own, *sizes),
            *(tile, block),
            num_warps=warps,
            num_stages=stages,
            **OVERLAP,
        )
