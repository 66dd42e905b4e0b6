"""These tests run the kernels on the GPU if there is one, and else in Triton's interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tests.support.gpu import ON_GPU

_TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


@pytest.fixture(autouse=True)
def _quick_interpreter(monkeypatch):
    """Spare Triton 3.6's interpreter two kinds of work that change no result."""
    if ON_GPU or not triton.__version__.startswith("3.6."):
        return
    from triton.runtime import interpreter

    # It works out whether each integer overflows, and looks at the answer only when debugging.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))

    # It patches the language at each call of a function. Once for each launch and module will do.
    launch, patch, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, {}

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)


@pytest.fixture
def ordered_dots(monkeypatch):
    """The interpreter adds as tensor cores do, 16 inputs at a time, and not in BLAS's order."""
    if ON_GPU:
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot = InterpreterBuilder.create_dot

    def in_order(builder, a, b, total, *options):
        dtype = total.data.dtype
        for k in range(0, a.data.shape[-1], 16):
            left = TensorHandle(a.data[..., k : k + 16], a.dtype)
            right = TensorHandle(b.data[..., k : k + 16, :], b.dtype)
            wide = TensorHandle(total.data.astype(np.float64), tl.float64)
            sums = dot(builder, left, right, wide, *options).data
            total = TensorHandle(sums.astype(dtype), total.dtype)
        return total

    monkeypatch.setattr(InterpreterBuilder, "create_dot", in_order)


@pytest.fixture
def device():
    torch.manual_seed(0)
    return torch.device("cuda" if ON_GPU else "cpu")


@pytest.fixture
def half():
    """The interpreter has no bfloat16."""
    return torch.bfloat16 if ON_GPU else torch.float16


@pytest.fixture
def close():
    def check(got, expected, dtype=None):
        """By relative error in every row, so that one wrong row shows."""
        errors = (got.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.max() < _TOLERANCES[dtype or got.dtype]

    return check
