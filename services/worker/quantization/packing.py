"""Joining matrices, whatever their formats, into the weight of one product."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from radixmesh.kernels.packed import TILE, Kind, Packed, paired
from radixmesh.services.worker.parts.matrix import Coding, Indices, Matrix, places

_MOST_PADDING = 3
"""Groups so small that they need more columns than this for each input are not packed."""


class _Layout(NamedTuple):
    group: int
    orders: Indices | None
    """[experts, columns]: the input of each column, or -1. Every group begins with an input."""


def pack(experts: Sequence[Sequence[Matrix]], gated: bool, device: torch.device) -> Packed | None:
    """With an axis for experts. None if the parts have no packed form in common."""
    parts = [part for expert in experts for part in expert]
    codings = [part.coding for part in parts if part.coding]
    kinds = {coding.kind for coding in codings}
    if len(codings) < len(parts) or (len(kinds) > 1 and kinds != {Kind.INT4, Kind.INT8}):
        return None
    kind, inputs = min(kinds), len(parts[0].columns)
    group, orders = _layout([_common_groups(expert) for expert in experts])
    columns = _tiled(inputs) if orders is None else orders.shape[1]
    if columns > _MOST_PADDING * _tiled(inputs):
        return None
    types = {coding.scale_type for coding in codings}
    exact = len(types) == 1 and all(part.scale == 1 for part in parts)
    shape = len(experts), sum(map(len, experts[0]))
    codes = torch.empty(*shape, columns // kind.per_byte, dtype=kind.dtype, device=device)
    scales = codes.new_empty(
        *shape, -(-columns // group), dtype=types.pop() if exact else torch.float32
    )
    shifted = any(coding.shifted or coding.kind.zero != kind.zero for coding in codings)
    zeros = torch.empty_like(scales, dtype=torch.int8) if shifted else None
    order = None if orders is None else torch.from_numpy(orders.clip(0)).to(device, torch.int32)
    rounds_inputs = all(coding.rounds_inputs for coding in codings)
    packed = Packed(kind, codes, scales, zeros, group, inputs, order, rounds_inputs)
    for index, expert in enumerate(experts):
        for rows, part in zip(places(expert, gated), expert, strict=True):
            _fill(packed[index], rows, part, None if orders is None else orders[index])
    return packed


def _tiled(count: int) -> int:
    return count + -count % TILE


def _coding(part: Matrix) -> Coding:
    assert part.coding
    return part.coding


def _common_groups(parts: Sequence[Matrix]) -> Indices:
    """For each input a number from 0, which those share that have one scale in every part."""
    common = np.zeros(len(parts[0].columns), np.int64)
    for part in parts:
        groups = _coding(part).groups[part.column_slice]
        common = np.unique(common * (groups.max() + 1) + groups, return_inverse=True)[1]
    return common


def _layout(experts: Sequence[Indices]) -> _Layout:
    """A group that a rank's cut splits makes all groups smaller, and their scales repeat."""
    counts = [np.bincount(groups) for groups in experts]
    group = int(np.gcd.reduce(np.concatenate([each[:-1] for each in counts])))
    group &= -group
    if group % TILE == 0 and all((np.diff(groups) >= 0).all() for groups in experts):
        return _Layout(group or _tiled(len(experts[0])), None)
    group = max(group, TILE)
    rooms = [-(-each // group) * group for each in counts]
    orders = np.full((len(experts), max(room.sum() for room in rooms)), -1)
    for order, groups, count, room in zip(orders, experts, counts, rooms, strict=True):
        gaps = np.cumsum(room - count) - (room - count)
        order[np.arange(len(groups)) + gaps.repeat(count)] = groups.argsort(kind="stable")
    return _Layout(group, orders)


def _fill(packed: Packed, rows: slice, part: Matrix, order: Indices | None) -> None:
    def on_device(indices: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(indices)).to(packed.device)

    coding, group = _coding(part), packed.group
    codes, scales, zeros = coding.read(part, packed.device)
    groups = coding.groups[part.column_slice]
    firsts = on_device(groups[::group] if order is None else groups[order[::group]])
    packed.scales[rows] = scales[:, firsts].float() * part.scale
    if packed.zeros is not None:
        packed.zeros[rows] = coding.kind.zero if zeros is None else zeros[:, firsts]
    codes = codes.view(torch.uint8)
    if order is not None:
        blank = codes.new_tensor(coding.kind.zero)
        if packed.zeros is not None:
            blank = packed.zeros[rows].view(torch.uint8).repeat_interleave(group, 1)
        codes = codes[:, on_device(order)].where(on_device(order >= 0), blank)
    elif tail := packed.columns - packed.inputs:
        codes = functional.pad(codes, (0, tail))
    packed.codes.view(torch.uint8)[rows] = paired(codes) if packed.kind.per_byte == 2 else codes
