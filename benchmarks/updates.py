"""How long a worker takes to update its weights, and to release and resume its memory.

python -m benchmarks.updates benchmarks/shapes/qwen3-0.6b [--max-total-tokens N]

The checkpoint has random weights, and is read from the page cache.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from radixmesh.mesh.v1.weights_pb2 import Files, Holding, Version
from radixmesh.services.worker.building import build, read_design
from radixmesh.services.worker.group import Team
from radixmesh.services.worker.loading import choose_device, load_engine
from radixmesh.services.worker.weights import RandomWeights
from radixmesh.settings import Settings


class Recorded(RandomWeights):
    def __init__(self, device: torch.device) -> None:
        super().__init__(1, device, torch.bfloat16)
        self.tensors: dict[str, torch.Tensor] = {}

    def view(self, name: str, *shape: int) -> torch.Tensor:
        tensor = super().view(name, *shape)
        self.tensors[name] = tensor.cpu()
        return tensor


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("shape")
    parser.add_argument("--max-total-tokens", type=int)
    arguments = parser.parse_args()
    settings = Settings(
        arguments.shape, load_format="dummy", max_total_tokens=arguments.max_total_tokens
    )
    device = choose_device(settings)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(Path(arguments.shape) / "config.json", folder)
        build(read_design(settings), recorded := Recorded(device), Team())
        save_file(recorded.tensors, f"{folder}/model.safetensors")
        engine = load_engine(settings)
        version = Version(id="new", name="new", checkpoint=Files(path=folder), load_format="auto")
        for name, released in (
            ("update", []),
            ("release kv_cache", ["kv_cache"]),
            ("release weights", ["kv_cache", "weights"]),
            ("resume weights", ["kv_cache"]),
            ("resume kv_cache", []),
        ):
            began = time.perf_counter()
            engine.hold(Holding(weights=version, released=released))
            seconds, error = time.perf_counter() - began, engine.info.holding.error
            free, total = torch.cuda.mem_get_info() if device.type == "cuda" else (0, 0)
            print(
                f"{name}: {seconds:.2f} s, {(total - free) / 2**30:.2f} GiB in use",
                error,
                flush=True,
            )


if __name__ == "__main__":
    main()
