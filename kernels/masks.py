"""Grammar masks, as packed bits, onto logits in place."""

import triton
import triton.language as tl
from torch import Tensor

from radixmesh.kernels.draws import UNMASKED
from radixmesh.kernels.launch import OVERLAP, await_inputs

_UNMASKED = tl.constexpr(UNMASKED)
_BLOCK = 4096


@triton.jit
def _mask(logits, codes, bits, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    await_inputs()
    code = tl.load(codes + row)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, exists = logits + row * VOCABULARY + tokens, tokens < VOCABULARY
    if code > _UNMASKED:
        words = tl.load(bits + code * ((VOCABULARY + 31) // 32) + (tokens >> 5), exists, other=0)
        allowed = ((words >> (tokens & 31)) & 1) != 0
        values = tl.load(at, exists, other=0).to(tl.float32)
        tl.store(at, tl.where(allowed, values, float("-inf")).to(logits.dtype.element_ty), exists)
    elif code < _UNMASKED:
        only = tl.where(tokens == _UNMASKED - 1 - code, 0.0, float("-inf"))
        tl.store(at, only.to(logits.dtype.element_ty), exists)


def mask(logits: Tensor, codes: Tensor, bits: Tensor) -> None:
    """Each row has a code, as `draws.UNMASKED` describes."""
    rows, vocabulary = logits.shape
    _mask[rows, triton.cdiv(vocabulary, _BLOCK)](logits, codes, bits, vocabulary, _BLOCK, **OVERLAP)
