"""What each way to quantize costs in perplexity, and saves in memory. It runs on a CPU.

python -m benchmarks.perplexity fp8 int4wo-64 FOLDER

Each argument is `fp8`, a value of --torchao-config or --kv-cache-dtype, or a quantized checkpoint
of the model. The text is by default from Python's language reference, which comes with Python. It
is cut into windows that are each read from their start.
"""

import argparse
import math
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from radixmesh.checkpoint import locate, read_text
from radixmesh.kernels.packed import Kind, Packed
from radixmesh.services.worker.backends import plain_layers
from radixmesh.services.worker.group import Team
from radixmesh.services.worker.layers import Linear
from radixmesh.services.worker.loading import read_model
from radixmesh.services.worker.quantization.recipes import RECIPES
from radixmesh.services.worker.quantization.sizes import matrix_bytes
from radixmesh.settings import Settings
from tests.support.mesh import SMOLLM2
from tests.support.replica import Replica, order

WINDOW = 512
_TOPICS = "objects", "execmodel", "exceptions", "calls", "comparisons"
_pack = plain_layers._pack


def _rounded(x: Tensor, kind: Kind) -> Tensor:
    scales = x.abs().amax(1, keepdim=True).clamp(min=1e-12) / (448 if kind is Kind.FP8 else 127)
    return (
        (x / scales).to(kind.dtype).float() if kind is Kind.FP8 else (x / scales).round()
    ) * scales


def _pack_rounding(linear: Linear, *rest: Any) -> Linear:
    """A CPU never rounds a product's inputs, and a GPU does in large steps. This always does."""
    packed, weight = _pack(linear, *rest), linear.weight
    if not (isinstance(weight, Packed) and weight.rounds_inputs):
        return packed
    kind = weight.kind
    return replace(packed, product=lambda x: packed.product(_rounded(x, kind)))


def losses(model: str, flags: dict[str, Any], windows: list[list[int]]) -> NDArray[np.float64]:
    """Of each token but a window's first."""
    with mock.patch.object(plain_layers, "_pack", _pack_rounding):
        replica = Replica(model, dtype="float32", max_total_tokens=2 * WINDOW, **flags)
    answers = replica.run(*(order(ids, prompt_logprobs_start=1) for ids in windows))
    return -np.array([each.logprob for answer in answers for each in answer.prompt_logprobs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=[*RECIPES, "fp8_e4m3"])
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        locate(arguments.model, None, weights=False)
    )
    reference = " ".join(word for name in _TOPICS for word in topics[name].split())
    ids = tokenizer.encode(read_text(arguments.text) if arguments.text else reference)
    windows = [ids[at : at + WINDOW] for at in range(0, len(ids) - 1, WINDOW)][: arguments.windows]
    print("| Method | Perplexity | Loss | Matrices, MB |\n|---|---|---|---|")
    base = None
    for method in "unquantized", *arguments.methods:
        model, flags = arguments.model, dict[str, Any](device="cpu", context_length=WINDOW + 1)
        if method in RECIPES:
            flags["quantization" if method == "fp8" else "torchao_config"] = method
        elif method == "fp8_e4m3":
            flags["kv_cache_dtype"] = method
        elif base is not None:
            model = method
        own = losses(model, flags, windows)
        base = own if base is None else base
        rise, error = math.exp((own - base).mean()), (own - base).std() / len(own) ** 0.5
        sizes = matrix_bytes(read_model(Settings(model, dtype="bfloat16", **flags), Team()).model)
        print(
            f"| {method} | {math.exp(own.mean()):.2f} | {rise - 1:+.1%} ± {rise * error:.1%} "
            f"| {sum(sizes) / 1e6:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    with torch.inference_mode():
        main()
