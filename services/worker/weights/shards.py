"""A file for each rank, with the parts of the checkpoint's tensors that this rank reads.

They keep the checkpoint's names and layout, so nothing in them depends on how this release runs a
model. docs/weights.md has the format, which every release must read.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from radixmesh.errors import StartupError
from radixmesh.files import FileError, Folder
from radixmesh.files.base import Bytes
from radixmesh.files.headers import read_header
from radixmesh.files.layout import RANK_FILE
from radixmesh.services.worker.parts.matrix import Codes, Coding, Matrix
from radixmesh.services.worker.weights import containers
from radixmesh.services.worker.weights.lazy import Box, Lazy, lazy, part
from radixmesh.services.worker.weights.stored import Outline, StoredWeights, Tensors
from radixmesh.settings import Settings

_KEY, _VERSION = "radixmesh.shard", 1
FLAGS = "tp_size", "ep_size", "attn_dp_size", "quantization", "torchao_config", "is_embedding"
"""Those that decide what a rank reads."""

Parts = dict[str, list[tuple[Box, Tensor]]]
"""By a tensor's name, and its piece's number if it has several."""


def flags_of(settings: Settings) -> dict[str, str]:
    return {"--" + name.replace("_", "-"): str(getattr(settings, name)) for name in FLAGS}


class Recording(StoredWeights):
    """Passes a checkpoint on, and notes what is read of it."""

    def __init__(self, source: StoredWeights, quantizes: bool) -> None:
        self._parts: Parts = defaultdict(list)
        self._quantizes, self._noting = quantizes, True
        tensors = {
            name: [
                lazy(one.dtype, one.shape, partial(self._fill, key, one))
                for key, one in zip(_keys(name, len(pieces)), pieces, strict=True)
            ]
            for name, pieces in source.unread.items()
        }
        super().__init__(tensors, source.identity, source.device, source.dtype, source.confirm)

    def _fill(self, key: str, source: Tensor, whole: Tensor, box: Box) -> None:
        part(whole, box).copy_(part(source, box))
        if self._noting:
            self._note(key, box, partial(part, source))

    def _note(self, key: str, box: Box, cut: Callable[[Box], Tensor]) -> None:
        new = [box]
        for known, _ in self._parts[key]:
            new = [rest for one in new for rest in _outside(one, known)]
        self._parts[key] += [(one, cut(one)) for one in new]

    def coded(self, matrix: Matrix) -> Matrix:
        if not (self._quantizes and (coding := matrix.coding)):
            return matrix
        return replace(matrix, coding=replace(coding, read=partial(self._quantize, coding)))

    def _quantize(self, coding: Coding, matrix: Matrix, device: torch.device) -> Codes:
        """The codes are kept in place of the numbers."""
        rows, columns = _around(matrix, size := coding.kind.per_byte)
        wide = replace(matrix, rows=rows, columns=range(columns.start * size, columns.stop * size))
        self._noting = False
        codes, scales, zeros = coding.read(wide, device)
        self._noting = True
        if size == 2:
            codes = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
        for name, tensor in {"codes": codes, "scales": scales, "zeros": zeros}.items():
            if tensor is not None:
                box = rows, columns if name == "codes" else range(tensor.shape[1])
                self._note(f"{matrix.name}:{name}", box, partial(_within, tensor.cpu(), box))
        return _read_codes(partial(_assemble, lambda: iter([self._parts])), coding, matrix, device)

    def file(self, settings: Settings, rank: int) -> tuple[int, Iterator[Bytes]]:
        outline = {
            name: [containers.TYPE_NAMES[dtype], shape, pieces]
            for name, (dtype, shape, pieces) in self.outline.items()
        }
        about = {"version": _VERSION, "rank": rank, "weights_id": self.identity}
        about |= {"flags": flags_of(settings), "quantized": self._quantizes, "tensors": outline}
        tensors = {
            f"{key}[{','.join(f'{one.start}:{one.stop}' for one in box)}]": tensor
            for key, parts in self._parts.items()
            for box, tensor in parts
        }
        return containers.write_safetensors(tensors, {_KEY: json.dumps(about)})


class ShardedWeights(StoredWeights):
    def __init__(
        self, folder: Folder, settings: Settings, rank: int, mapped: bool,
        device: torch.device, dtype: torch.dtype,
    ) -> None:  # fmt: skip
        self._folder, self._settings, self._rank, self._mapped = folder, settings, rank, mapped
        self._open = cache(self._open_file)
        if not folder.find(RANK_FILE.format(rank)) and folder.find(RANK_FILE.format(0)):
            self._open(0)  # It tells whether there should be one.
        self._identity, self._quantized, outline, _ = self._open(rank)
        tensors: Tensors = {
            name: [
                lazy(kind, shape, partial(_assemble, self._files, key))
                for key in _keys(name, pieces)
            ]
            for name, (kind, shape, pieces) in outline.items()
        }
        super().__init__(tensors, self._identity, device, dtype, folder.confirm)

    def coded(self, matrix: Matrix) -> Matrix:
        saved = isinstance(matrix.weight, Lazy) or matrix.weight.is_meta  # Else it was replaced.
        if not (self._quantized and saved and (coding := matrix.coding)):
            return matrix
        read = partial(_read_codes, partial(_assemble, self._files), coding)
        return replace(matrix, coding=replace(coding, read=read))

    def _files(self) -> Iterator[Parts]:
        """The others' are opened only if a release cuts a tensor otherwise than the saving one."""
        for rank in sorted(range(self._settings.tp_size), key=lambda rank: rank != self._rank):
            identity, *_, parts = self._open(rank)
            if identity != self._identity:
                raise FileError(f"the files in {self._folder.place} are of different checkpoints")
            yield parts

    def _open_file(self, rank: int) -> tuple[str, bool, dict[str, Outline], Parts]:
        file = self._folder.open(RANK_FILE.format(rank))
        places, metadata = read_header(file)
        try:
            about = json.loads(metadata[_KEY])
            if about["version"] != _VERSION:
                raise FileError(
                    f"{file.place} has version {about['version']}: it needs a later Radixmesh"
                )
            for flag, value in flags_of(self._settings).items():
                if (saved := about["flags"].get(flag, value)) != value:
                    raise StartupError(
                        f"{self._folder.place} was sharded with {flag} {saved}, and not {value}: "
                        "give the same, or run `radixmesh shard` again"
                    )
            if about["rank"] != rank:
                raise FileError(
                    f"{file.place} is that of rank {about['rank']}: it must keep its name"
                )
            outline = {
                name: Outline(containers.TYPES[kind], tuple(shape), pieces)
                for name, (kind, shape, pieces) in about["tensors"].items()
            }
            parts: Parts = defaultdict(list)
            for name, tensor in containers.view_tensors(file, places, self._mapped).items():
                key, _, ends = name.rpartition("[")
                box = tuple(range(int(a), int(b)) for a, b in re.findall(r"(\d+):(\d+)", ends))
                parts[key].append((box, tensor.view([len(one) for one in box])))
            return str(about["weights_id"]), about["quantized"], outline, parts
        except (KeyError, ValueError, TypeError, AttributeError, RuntimeError):
            raise FileError(f"{file.place} is not a file that `radixmesh shard` wrote") from None


def _keys(name: str, pieces: int) -> list[str]:
    return [name] if pieces == 1 else [f"{name}#{index}" for index in range(pieces)]


def _assemble(files: Callable[[], Iterator[Parts]], key: str, whole: Tensor, box: Box) -> None:
    missing = [box]
    for parts in files():
        for held, tensor in parts.get(key, ()):
            for common in (both for one in missing if (both := _common(one, held)) is not None):
                part(whole, common).copy_(_within(tensor, held, common))
            if not (missing := [rest for one in missing for rest in _outside(one, held)]):
                return
    raise FileError(f"the shards lack a part of {key}: run `radixmesh shard` again")


def _read_codes(
    fill: Callable[[str, Tensor, Box], None], coding: Coding, matrix: Matrix, device: torch.device
) -> Codes:
    def rows_of(name: str, dtype: torch.dtype, width: int, own: slice = slice(None)) -> Tensor:
        whole = lazy(dtype, (len(matrix.weight), width), partial(fill, f"{matrix.name}:{name}"))
        return whole[:, own][matrix.row_index].to(device, copy=True)

    size, groups = coding.kind.per_byte, int(coding.groups.max()) + 1
    columns = _around(matrix, size)[1]
    width = -(-matrix.weight.shape[1] // size)
    codes = rows_of("codes", coding.kind.dtype, width, slice(columns.start, columns.stop))
    if size == 2:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
        codes = codes[:, matrix.columns.start % 2 :][:, : len(matrix.columns)]
    zeros = rows_of("zeros", torch.int8, groups) if coding.shifted else None
    return Codes(codes, rows_of("scales", coding.scale_type, groups), zeros)


def _around(matrix: Matrix, per_byte: int) -> Box:
    """The rows that it has, and the bytes of their codes."""
    rows, columns = np.asarray(matrix.rows), matrix.columns
    in_bytes = range(columns.start // per_byte, -(-columns.stop // per_byte))
    return range(rows.min(), rows.max() + 1), in_bytes


def _within(tensor: Tensor, held: Box, box: Box) -> Tensor:
    """Of a tensor that is the part `held` of another."""
    pairs = zip(box, held, strict=True)
    return part(tensor, tuple(range(a.start - b.start, a.stop - b.start) for a, b in pairs))


def _common(first: Box, second: Box) -> Box | None:
    pairs = zip(first, second, strict=True)
    box = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
    return box if all(box) else None


def _outside(box: Box, other: Box) -> list[Box]:
    """What is left of a box without another."""
    if (common := _common(box, other)) is None:
        return [box]
    return [
        (*common[:axis], side, *box[axis + 1 :])
        for axis, (own, cut) in enumerate(zip(box, common, strict=True))
        for side in (range(own.start, cut.start), range(cut.stop, own.stop))
        if side
    ]
