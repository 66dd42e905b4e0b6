"""From a router's logits to each row's experts, and from those to each expert's rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixmesh.kernels.launch import HOPPER, INTERPRETED, OVERLAP, PROCESSORS, await_inputs
from radixmesh.kernels.matmul import Tiling, matmul
from radixmesh.kernels.mixtures import Choice

_NEVER = tl.constexpr(-(2**31))


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[parts, rows, experts] in float32, which add up to the logits."""
    if not (HOPPER or INTERPRETED) or weight.itemsize != 2 or weight.shape[1] % 8:
        logits = x.float() @ weight.float().T
        return (logits if bias is None else logits + bias)[None]
    tiles = triton.cdiv(len(x), 64) * triton.cdiv(len(weight), 64)
    tiling = Tiling(16 if len(x) <= 64 else 64, 64, 128, 4, 3, 8 if 4 * tiles < PROCESSORS else 1)
    parts = x.new_empty(tiling.parts, len(x), len(weight), dtype=torch.float32)
    return matmul(parts, x, weight, bias, tiling)


@triton.jit
def _in_best_groups(ranks, BEST: tl.constexpr, BY_TWO: tl.constexpr):
    """Of [groups, experts]. The earlier group wins a tie."""
    merits, best = tl.max(ranks, 1, return_indices=True)
    if BY_TWO:
        others = tl.arange(0, ranks.shape[1])[None, :] != best[:, None]
        merits += tl.max(tl.where(others, ranks, -float("inf")), 1)
    own, group = merits[:, None], tl.arange(0, ranks.shape[0])
    ahead = (merits[None, :] > own) | ((merits[None, :] == own) & (group[None, :] < group[:, None]))
    return (tl.sum(ahead.to(tl.int32), 1) < BEST)[:, None].broadcast_to(ranks.shape)


@triton.jit
def _choose(
    experts,
    weights,
    logits,
    preferences,
    cells,
    scale,
    CAP: tl.constexpr,
    COUNT: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    BEST_GROUPS: tl.constexpr,
    BY_TWO: tl.constexpr,
    SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    row, place = tl.program_id(0), tl.arange(0, BLOCK_GROUPS * BLOCK_SIZE)
    expert = place // BLOCK_SIZE * SIZE + place % BLOCK_SIZE
    inside = (place // BLOCK_SIZE < GROUPS) & (place % BLOCK_SIZE < SIZE)
    real = tl.load(cells + row) >= 0
    if preferences is not None:
        preference = tl.load(preferences + expert, inside, other=0)
    await_inputs()
    x = tl.zeros(place.shape, tl.float32)
    for part in tl.static_range(PARTS):
        at = (part * tl.num_programs(0) + row) * (GROUPS * SIZE) + expert
        x += tl.load(logits + at, inside, other=0)
    if CAP > 0:
        x = CAP * (2 * tl.sigmoid(2 * x / CAP) - 1)
    x = tl.where(inside, x, -float("inf"))
    scores = tl.sigmoid(x) if SIGMOID else tl.exp(x - tl.max(x))
    if not SIGMOID and (not RENORMALIZE or BY_TWO or preferences is not None):
        scores /= tl.sum(scores)
    ranks = scores if BY_TWO else x
    if preferences is not None:
        ranks = scores + preference
    if GROUPS > 1:
        ranks = tl.where(inside, ranks, -float("inf"))
        best = _in_best_groups(ranks.reshape(BLOCK_GROUPS, BLOCK_SIZE), BEST_GROUPS, BY_TWO)
        ranks = tl.where(best.reshape(place.shape), ranks, -float("inf"))
    # As integers, a warp finds the best in one instruction, and even NaNs choose distinct experts.
    bits = ranks.to(tl.int32, bitcast=True)
    keys = tl.where(inside, tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), _NEVER + 1), _NEVER)
    turns = tl.full(place.shape, -1, tl.int32)
    for turn in tl.static_range(COUNT):
        won = place == tl.min(tl.where(keys == tl.max(keys), place, place.shape[0]))
        keys, turns = tl.where(won, _NEVER, keys), tl.where(won, turn, turns)
    chosen = turns >= 0
    if RENORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0)) + 1e-20
    tl.store(experts + row * COUNT + turns, tl.where(real, expert, -1), chosen)
    tl.store(weights + row * COUNT + turns, scores * scale, chosen)


def choose(
    logits: Tensor, choice: Choice, preferences: Tensor | None, cells: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights. A row whose cell is negative is padding."""
    parts, rows, total = logits.shape
    experts = logits.new_empty(rows, choice.per_row, dtype=torch.int32)
    weights = logits.new_empty(rows, choice.per_row)
    groups = choice.groups if choice.best_groups < choice.groups else 1
    _choose[(rows,)](
        *(experts, weights, logits, preferences, cells, float(choice.scale), choice.cap),
        *(choice.per_row, choice.sigmoid, choice.renormalize),
        *(groups, choice.best_groups, choice.by_two, total // groups, parts),
        *map(triton.next_power_of_2, (groups, total // groups)),
        num_warps=1,
        **OVERLAP,
    )
    return experts, weights


@triton.jit(do_not_specialize=["rows", "first"])
def _sort(
    pairs,
    counts,
    experts,
    rows,
    first,
    COUNT: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    await_inputs()
    expert, turn, count = tl.program_id(0), tl.arange(0, BLOCK_COUNT)[None, :], 0
    for start in range(0, rows, BLOCK):
        row = start + tl.arange(0, BLOCK)[:, None]
        chosen = tl.load(experts + row * COUNT + turn, (row < rows) & (turn < COUNT), other=-1)
        pair = tl.max(tl.where(chosen == first + expert, row * COUNT + turn, -1), 1)
        found = (pair >= 0).to(tl.int32)
        tl.store(pairs + expert * rows + count + tl.cumsum(found, 0) - 1, pair, pair >= 0)
        count += tl.sum(found)
    tl.store(counts + expert, count)


def sort(experts: Tensor, first: int, held: int) -> tuple[Tensor, Tensor]:
    """[held, rows] that starts with the pairs of each expert from `first`, and how many it has.

    A pair is a row and one of its choices, as an index into the flattened `experts`.
    """
    rows, count = experts.shape
    pairs, counts = experts.new_empty(held, rows), experts.new_empty(held)
    block, warps = (256, 4) if rows <= 512 else (2048, 16)
    _sort[(held,)](
        *(pairs, counts, experts, rows, first, count, triton.next_power_of_2(count), block),
        num_warps=warps,
        **OVERLAP,
    )
    return pairs, counts
