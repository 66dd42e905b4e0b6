"""Time a workload on one server, with the base model and then spread over random adapters.

python -m benchmarks.adapters benchmarks/shapes/llama-3.1-8b --json figures.json
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from random import Random

import torch
import uvloop
from safetensors.torch import save_file

from benchmarks.gpu import show
from radixmesh.bench import suite
from radixmesh.bench.workloads import SEEDS, standard
from radixmesh.services.worker.config import ModelConfig, read_config
from tests.support.mesh import Mesh


def write_adapter(config: ModelConfig, folder: Path, rank: int) -> None:
    """On all seven projections of a model like Llama."""
    hidden, width = config.hidden_size, config.mlp_size
    queries, keys = config.num_heads * config.head_size, config.num_kv_heads * config.head_size
    shapes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    device, tensors = "cuda" if torch.cuda.is_available() else "cpu", {}
    for layer in range(config.num_layers):
        for module, (outputs, inputs) in shapes.items():
            for factor, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
                values = torch.empty(shape, device=device, dtype=torch.bfloat16).normal_(0, 0.02)
                name = f"base_model.model.model.layers.{layer}.{module}.lora_{factor}.weight"
                tensors[name] = values.cpu()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    options = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(options))


async def compare(url: str, name: str, adapters: list[str], repeats: int) -> list[suite.Result]:
    """Each adapter gets an equal share of the requests, in no order."""
    base, results = standard(name), []
    turns = Random(0).sample(range(len(base.requests)), len(base.requests))
    requests = [
        replace(request, adapter=adapters[turn % len(adapters)])
        for request, turn in zip(base.requests, turns, strict=True)
    ]
    async with suite.connect(url) as target:
        for count, workload in (0, base), (len(adapters), replace(base, requests=requests)):
            result = await suite.Bench(target, "batch", 120).workload(workload, repeats)
            results.append({"workload": name, "adapters": count} | result)
            show(results[-1])
    print(f"{name} keeps {results[0]['seconds'] / results[1]['seconds']:.3f} of its speed")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("--workloads", nargs="+", default=["W1"], choices=SEEDS)
    parser.add_argument("--adapters", type=int, default=32)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path)
    options, flags = parser.parse_known_args()
    names, results = [f"adapter-{index}" for index in range(options.adapters)], []
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            write_adapter(read_config(options.shape), Path(folder, name), options.rank)
        limits = "--max-device-loras", len(names), "--max-lora-rank", options.rank
        paths = "--lora-paths", *(f"{name}={Path(folder, name)}" for name in names)
        with Mesh(options.shape, *paths, "--load-format", "dummy", *limits, *flags) as mesh:
            try:
                for workload in options.workloads:
                    results += uvloop.run(compare(mesh.url, workload, names, options.repeats))
            finally:
                print(mesh.log(), file=sys.stderr)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
