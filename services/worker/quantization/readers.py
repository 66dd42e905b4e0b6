"""The layouts in which checkpoints hold a matrix. Codes are read only when, and where, wanted."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from radixmesh.errors import StartupError
from radixmesh.kernels.packed import Kind
from radixmesh.services.worker.parts.matrix import Codes, Coding, Matrix
from radixmesh.services.worker.quantization.formats import Format
from radixmesh.services.worker.weights import Weights

_Read = Callable[[Matrix, torch.device], Tensor]
"""The codes of a matrix's chosen rows and columns, with a byte each."""

_BYTES = {torch.float8_e4m3fn: Kind.FP8, torch.int8: Kind.INT8}
_INTEGERS = {4: Kind.INT4, 8: Kind.INT8}
_FLOATS = torch.float32, torch.float16, torch.bfloat16
_EXPONENTS = torch.uint8, torch.float8_e8m0fnu
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in a word each of its eight outputs lies."""


@dataclass(frozen=True)
class Module:
    """One of a quantized checkpoint's linear layers, which may or may not be quantized itself."""

    format: Format
    weights: Weights
    name: str
    outputs: int
    inputs: int

    def matrix(self, bias: Tensor | None) -> Matrix:
        if self._has(".qweight"):
            matrix = self._gptq_or_awq()
            # AutoGPTQ gives a bias of zeros to layers that have none.
            if bias is None and self._has(".bias"):
                bias = stored if (stored := self._view(".bias", self.outputs)).any() else None
        elif self._has(".weight_packed"):
            matrix = self._compressed()
        elif (weight := self._view(".weight", self.outputs, self.inputs)).dtype in _FLOATS:
            matrix = Matrix.of(self.name, weight)
        else:
            scales = self._first(".weight_scale", ".weight_scale_inv")
            zeros = self._view(".weight_zero_point") if self._has(".weight_zero_point") else None
            matrix = self._bytes(weight, scales, zeros)
        return replace(matrix, bias=bias)

    def experts(self, count: int, transposed: bool) -> list[Matrix]:
        """Of a tensor that holds a matrix for each expert."""
        if self._has("_blocks"):
            shape = count, self.outputs, -(-self.inputs // 32)
            pairs = zip(
                self._view("_blocks", *shape, 16), self._view("_scales", *shape), strict=True
            )
            return [self._floats(blocks.flatten(1), scales) for blocks, scales in pairs]
        sizes = (self.inputs, self.outputs) if transposed else (self.outputs, self.inputs)
        stack = self._view("", count, *sizes)
        stack = stack.mT if transposed else stack
        if stack.dtype in _FLOATS:
            return [Matrix.of(self.name, weight) for weight in stack]
        scales = self._first("_scale_inv", "_weight_scale")
        scales = scales.reshape(1).expand(count) if scales.numel() == 1 else scales
        if len(scales) != count:
            raise self._wrong("scales", scales)
        scales = scales.mT if transposed and scales.ndim == 3 else scales
        return [self._bytes(*pair, None) for pair in zip(stack, scales, strict=True)]

    def _bytes(self, weight: Tensor, scales: Tensor, zeros: Tensor | None) -> Matrix:
        if weight.dtype not in _BYTES:
            raise StartupError(f"{self.name}: weights in {weight.dtype} are not supported")
        kind = _BYTES[weight.dtype]
        if zeros is not None and zeros.shape != scales.shape:
            raise self._wrong("zero points", zeros)
        if zeros is not None and kind is Kind.FP8 and zeros.float().any():
            raise StartupError(f"{self.name}: FP8 with zero points is not supported")

        def read(matrix: Matrix, device: torch.device) -> Tensor:
            return weight[:, matrix.column_slice][matrix.row_index].to(device)

        zeros = None if zeros is None else _grid(zeros).to(torch.int8)
        return self._coded(kind, read, _grid(scales), zeros, ".weight_g_idx")

    def _floats(self, pairs: Tensor, scales: Tensor) -> Matrix:
        if pairs.dtype != torch.uint8 or scales.dtype not in _EXPONENTS:
            raise StartupError(f"{self.name}: of the 4-bit floats only MXFP4 is supported")
        return self._coded(Kind.FP4, _along_inputs(pairs, 4), scales, None, ".weight_g_idx")

    def _compressed(self) -> Matrix:
        words, scales = self._view(".weight_packed"), _grid(self._view(".weight_scale"))
        if words.shape == (self.outputs, self.inputs // 2) and words.dtype != torch.int32:
            return self._floats(words, scales)
        bits, zeros = self._bits(words, self.outputs, self.inputs), None
        if self._has(".weight_zero_point"):
            zeros = self._view(".weight_zero_point")
            if zeros.dtype == torch.int32:
                self._bits(zeros := zeros.T, scales.shape[1], self.outputs, bits)
                zeros = _fields(zeros, bits).T[: self.outputs]
            else:
                zeros = _grid(zeros).to(torch.int8) + _INTEGERS[bits].zero
        read = _along_inputs(words, bits)
        return self._coded(_INTEGERS[bits], read, scales, zeros, ".weight_g_idx")

    def _gptq_or_awq(self) -> Matrix:
        words, scales, zeros = (_grid(self._view(n)) for n in (".qweight", ".scales", ".qzeros"))
        if len(words) == self.inputs:
            self._bits(words, self.inputs, self.outputs, 4)
            self._bits(zeros, len(scales), self.outputs, 4)
            kind, read, zeros = Kind.INT4, _along_outputs(words), _awq_fields(zeros)
        else:
            bits = self._bits(words.T, self.outputs, self.inputs)
            self._bits(zeros, len(scales), self.outputs, bits)
            if self.format.zeros_less_one:  # By the word: a zero of 0 has borrowed from the next.
                zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
            kind, read, zeros = _INTEGERS[bits], _along_inputs(words.T, bits), _fields(zeros, bits)
        return self._coded(kind, read, scales.T, zeros.T[: self.outputs], ".g_idx")

    def _coded(
        self, kind: Kind, read: _Read, scales: Tensor, zeros: Tensor | None, order: str
    ) -> Matrix:
        """`order` is the tensor that gives each input's group, if there is one."""
        if scales.dtype not in (*_FLOATS, *_EXPONENTS):
            raise StartupError(f"{self.name}: scales in {scales.dtype} are not supported")
        if zeros is not None and zeros.shape != scales.shape:
            raise self._wrong("zero points", zeros)
        height, width = self._block(scales)
        groups = np.arange(self.inputs) // width
        if self._has(order):
            groups = self._view(order, self.inputs).long().numpy()
            if groups.min() < 0 or groups.max() >= scales.shape[1]:
                raise StartupError(f"{self.name}{order} names a group that has no scale")
        shifted = zeros is not None and bool((zeros != kind.zero).any())
        exponents = scales.dtype in _EXPONENTS

        def codes(matrix: Matrix, device: torch.device) -> Codes:
            rows = torch.arange(self.outputs)[matrix.row_index] // height
            own = (scales.view(torch.uint8) if exponents else scales)[rows].to(device)
            own = (own.short() << 7).view(torch.bfloat16) if exponents else own
            shifts = zeros[rows].to(device, torch.int8) if shifted and zeros is not None else None
            return Codes(read(matrix, device), own, shifts)

        scale_type = torch.bfloat16 if exponents else scales.dtype
        rounds = self.format.rounds_inputs and kind.per_byte == 1 and not shifted
        shape = torch.empty(self.outputs, self.inputs, device="meta")
        coding = Coding(kind, groups, codes, scale_type, shifted, rounds)
        return replace(Matrix.of(self.name, shape), coding=coding)

    def _block(self, scales: Tensor) -> tuple[int, int]:
        """The outputs and inputs that share a scale."""
        whole = {(self.outputs, self.inputs), (1, self.inputs)}
        fitting = {
            (min(height, self.outputs), min(width, self.inputs))
            for height, width in whole | self.format.blocks
            if scales.shape == (-(-self.outputs // height), -(-self.inputs // width))
        }
        if len(fitting) != 1:
            raise self._wrong("scales", scales)
        return fitting.pop()

    def _bits(self, words: Tensor, rows: int, count: int, only: int = 0) -> int:
        """Of the `count` numbers that each row of `words` holds."""
        for bits in range(2, 9):
            if words.dtype == torch.int32 and words.shape == (rows, -(-count * bits // 32)):
                if bits in _INTEGERS and only in (0, bits):
                    return bits
                if not only and count % 32 == 0:
                    raise StartupError(f"{self.name}: {bits} bits are not supported, only 4 and 8")
        raise self._wrong("codes or zero points", words)

    def _has(self, ending: str) -> bool:
        return self.weights.has(self.name + ending)

    def _view(self, ending: str, *shape: int) -> Tensor:
        return self.weights.view(self.name + ending, *shape)

    def _first(self, *endings: str) -> Tensor:
        return self._view(next(filter(self._has, endings), endings[0]))

    def _wrong(self, what: str, tensor: Tensor) -> StartupError:
        return StartupError(
            f"{self.name}: {what} of shape {tuple(tensor.shape)} in {tensor.dtype} do not fit "
            f"config.json, by which it has {self.outputs} outputs and {self.inputs} inputs"
        )


def _grid(tensor: Tensor) -> Tensor:
    """With two axes: some writers leave out those of length 1, and some add more."""
    return tensor.flatten(1) if tensor.ndim > 1 else tensor.reshape(tensor.numel(), 1)


def _fields(words: Tensor, bits: int) -> Tensor:
    """A byte for each number in the rows' words, from the lowest bits up, as `Kind` has it."""
    data = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return (data ^ 128).view(torch.int8)
    return torch.stack([data & 15, data >> 4], -1).flatten(1)


def _awq_fields(words: Tensor) -> Tensor:
    return _fields(words, 4).view(len(words), -1, 8)[..., _AWQ_PLACES].flatten(1)


def _along_inputs(words: Tensor, bits: int) -> _Read:
    """`words` has a row for each output."""
    size = 8 * words.element_size() // bits

    def read(matrix: Matrix, device: torch.device) -> Tensor:
        first, skipped = divmod(matrix.columns.start, size)
        own = words[:, first : -(-matrix.columns.stop // size)][matrix.row_index].to(device)
        return _fields(own, bits)[:, skipped : skipped + len(matrix.columns)]

    return read


def _along_outputs(words: Tensor) -> _Read:
    """`words` has a row for each input."""

    def read(matrix: Matrix, device: torch.device) -> Tensor:
        rows = torch.arange(len(matrix.weight))[matrix.row_index]
        first, last = int(rows.min()) // 8, int(rows.max()) // 8
        own = words[matrix.column_slice, first : last + 1].to(device)
        return _awq_fields(own).T[rows.to(device) - 8 * first]

    return read
