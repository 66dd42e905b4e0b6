"""Compile a step's kernels for a GPU that is not here, and print each one's shared memory.

python -m tests.kernels.compile_for CAPABILITY
"""

import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


def pretend(capability):
    torch.cuda.get_device_capability = lambda: divmod(capability, 10)
    torch.cuda.get_device_properties = lambda: SimpleNamespace(multi_processor_count=132)
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    run = JITFunction.run

    def only_compile(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        print(self.fn.__module__.split(".")[-1] + self.fn.__name__, kernel.metadata.shared)

    JITFunction.run = only_compile


def main():
    pretend(int(sys.argv[1]))
    from radixmesh.kernels import (
        attention,
        attention_hopper,
        attention_hopper_narrow,
        attention_narrow,
        experts,
        latent,
        latent_hopper,
        masks,
        matmul,
        packed_matmul,
        packed_matvec,
        recurrence_chunks,
        rotary,
        routing,
        sampling,
        strips,
    )
    from radixmesh.kernels.mixtures import Activation, Choice, Routes
    from radixmesh.kernels.packed import Kind, Packed
    from radixmesh.kernels.recurrence import Operands
    from radixmesh.kernels.spans import Chunks, Spans

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    ints = empty(4, 16, dtype=torch.int32)
    work = attention.Work(*[ints] * 6, empty(4), empty(4, dtype=torch.float32), ints, ints)
    arguments = empty(4, 32 * 128), empty(4, 48 * 128), empty(4, 2, 8, 64, 128), work
    wide = attention_hopper if attention_hopper.suits(arguments[2]) else attention
    sinks = empty(32, dtype=torch.float32)
    for rule in attention.Rule(0.1), attention.Rule(0.1, 128, False, 30.0, sinks):
        attention_narrow.attend_narrow(*arguments, rule)
        wide.attend_wide(*arguments, rule)
        work.has_wide, work.narrow_rows = False, 4
    fixed = *arguments[:3], replace(work, split=1024, parts=sinks), attention.Rule(0.1)
    if wide is attention_hopper:
        wide.attend_wide(*fixed)
        attention_hopper_narrow.attend_narrow(*fixed)
    decoding = empty(32, 32 * 128), empty(32, 48 * 128), arguments[2], replace(work, narrow_rows=1)
    attention_narrow.attend_narrow(*decoding, attention.Rule(0.1))
    rotary.rotate_and_store(*arguments[1:3], empty(4, 128, dtype=torch.float32), ints, ints, None)
    sampling.sample(ints, ints, empty(4, 9000), ints)
    for dtype in torch.bfloat16, torch.float32:
        masks.mask(empty(4, 128256, dtype=dtype), ints, ints)
    for rows, outputs in (48, 6144), (192, 28672), (256, 28672), (1024, 6144):
        weight = empty(outputs, 4096)
        if tiling := matmul.choose_tiling(rows, weight, gated=True, in_parts=False):
            matmul.matmul(empty(rows, outputs // 2), empty(rows, 4096), weight, None, tiling, 1)
    x, weight = empty(1, 1024), empty(2048, 1024)
    if strips.suits(x, weight):
        strips.multiply(x, x, weight, weight, 1, norm=(x, 0.1))
    else:
        tiling = matmul.choose_whole_tiling(1, weight, x, gated=False)
        matmul.matmul(x, x, weight, None, tiling, add=True)
    choice = Choice(8, cap=30.0, groups=8, best_groups=4, by_two=True)
    routes = Routes(empty(1, 2048), *routing.choose(sinks.view(1, 1, 32), choice, sinks, ints))
    weight = empty(4, 1536, 2048)
    tiling = experts.choose_tiling(512, weight)
    experts.grouped(routes, (ints, ints), weight, None, tiling, Activation(1, 7.0))
    kernels = latent_hopper if latent_hopper.suits(512, 576, 2) else latent
    kernels.attend(empty(4, 128, 576), latent.Keys(empty(4, 64, 576), ints, 512, 0.1), work, False)
    spans = Spans(ints, ints, Chunks(64, ints, ints, ints))
    for key, decays, b, skips in (256, 1, None, sinks), (128, 128, empty(4, 64), None):
        rows = empty(4, 64 * 128), empty(4, 64 * (2 * key + 128)), empty(4, 64 * decays), b
        state, shifts = empty(1, 64, 128, key).float(), empty(64, decays).float()
        operands = Operands(*rows, state, sinks, shifts, skips)
        recurrence_chunks.advance_chunks(operands, spans, spans.chunks)
    for kind in Kind.FP8, Kind.INT4:
        codes, x = empty(8192, 1024 // kind.per_byte, dtype=kind.dtype), empty(1000, 1024)
        weight = Packed(kind, codes, empty(8192, 8), None, 128, 1024)
        packed_matvec.matvec(x[:1], x[:1], weight, None)
        packed_matmul.matmul(x, x, weight, None, packed_matmul.choose_tiling(1000, weight, x))


if __name__ == "__main__":
    main()
