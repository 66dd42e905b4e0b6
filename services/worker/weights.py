"""Where a model's tensors come from: safetensors files, or a seeded generator."""

import hashlib
import re
import zlib
from abc import ABC, abstractmethod
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from radixmesh.checkpoint import read_json
from radixmesh.errors import StartupError


class Weights(ABC):
    identity: str
    """Differs between checkpoints."""
    device: torch.device
    dtype: torch.dtype

    @abstractmethod
    def has(self, name: str) -> bool:
        """For telling a family's layouts apart."""

    @abstractmethod
    def view(self, name: str, *shape: int) -> Tensor:
        """The tensor as it is stored. Its file is mapped, so only what is used gets read."""

    @abstractmethod
    def finish(self, *spare: str) -> None:
        """Fail if a tensor was never asked for, unless its name fits a pattern in `spare`."""

    def take(self, name: str, *shape: int) -> Tensor:
        return self.view(name, *shape).to(self.device, self.dtype, copy=True)


class RandomWeights(Weights):
    """Each tensor depends only on its name, the seed and the kind of device."""

    def __init__(self, seed: int, device: torch.device, dtype: torch.dtype) -> None:
        self.identity = f"dummy-{seed}"
        self._seed, self.device, self.dtype = seed, device, dtype

    def has(self, name: str) -> bool:
        return False

    def view(self, name: str, *shape: int) -> Tensor:
        if len(shape) == 1 and re.search(r"norm(_f)?\.weight$", name.lower()):
            return torch.ones(shape, device=self.device, dtype=self.dtype)
        generator = torch.Generator(self.device)
        generator.manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
        values = torch.empty(shape, device=self.device).normal_(0, 0.02, generator=generator)
        return values.to(self.dtype)

    def finish(self, *spare: str) -> None:
        pass


class StoredWeights(Weights):
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._files: dict[str, Any] = {}
        digest = hashlib.sha256()
        for path in _shards(folder):
            try:
                file = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read {path}: {error}") from error
            self._files |= dict.fromkeys(file.keys(), file)
            digest.update(_fingerprint(path))
        self.identity = digest.hexdigest()[:16]
        self._progress = tqdm(
            total=len(self._files), desc="loading", unit=" tensors", delay=1, leave=False
        )

    def _stored_name(self, name: str) -> str:
        """A model with no head has no prefix, and one beside a vision tower has a longer one."""
        bare = re.sub(r"^(model|bert|roberta)\.", "", name)
        nested = f"language_model.{name}", f"model.language_model.{bare}", f"language_model.{bare}"
        return next((one for one in (name, bare, *nested) if one in self._files), name)

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._files

    def view(self, name: str, *shape: int) -> Tensor:
        if (stored := self._stored_name(name)) not in self._files:
            raise StartupError(f"the checkpoint has no tensor {name}")
        tensor: Tensor = self._files.pop(stored).get_tensor(stored)
        if tensor.shape != shape:
            raise StartupError(
                f"tensor {name} has shape {tuple(tensor.shape)}, but config.json implies {shape}"
            )
        self._progress.update()
        return tensor

    def finish(self, *spare: str) -> None:
        self._progress.close()
        unused = sorted(n for n in self._files if not any(fnmatchcase(n, each) for each in spare))
        if unused:
            raise StartupError(
                f"config.json has no place for {len(unused)} of the checkpoint's tensors, "
                f"such as {unused[0]}"
            )


def _shards(folder: Path) -> list[Path]:
    if (index := folder / "model.safetensors.index.json").exists():
        names = set(read_json(index).get("weight_map", {}).values())
        return [folder / name for name in sorted(names)]
    if (single := folder / "model.safetensors").exists():
        return [single]
    if paths := sorted(folder.glob("*.safetensors")):
        return paths
    raise StartupError(f"{folder} has no .safetensors file; other weight formats are not read")


def _fingerprint(path: Path) -> bytes:
    """Samples from all over a file: hashing every byte would take longer than loading it."""
    size = path.stat().st_size
    samples = [str(size).encode()]
    with path.open("rb") as file:
        for offset in range(0, size, size // 256 + 1):
            file.seek(offset)
            samples.append(file.read(4096))
    return b"".join(samples)
