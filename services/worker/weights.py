"""Where a model's tensors come from: a checkpoint's files, or a seeded generator."""

import hashlib
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from radixmesh.checkpoint import read_json
from radixmesh.errors import StartupError

_PIECE = re.compile(r"-TP-\d{3}\.safetensors$|-\d{3}\.bin$")
"""A file for one rank. A tensor in several of them is a piece in each, or whole in each."""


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
        """The tensor as it is stored. Its file is mapped, so only what is used gets read.

        If no shape is given, it may have any.
        """

    @abstractmethod
    def finish(self, *spare: str) -> None:
        """Fail if a tensor was never asked for, unless its name fits a pattern in `spare`."""

    def pieces(self, name: str, *shape: int) -> list[Tensor]:
        """As `view`, but if the tensor was saved in equal pieces along one axis, those."""
        return [self.view(name, *shape)]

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
    def __init__(
        self, folder: Path, device: torch.device, dtype: torch.dtype, pickles: bool = True
    ) -> None:
        self.device, self.dtype = device, dtype
        self._files: dict[str, list[Callable[[], Tensor]]] = {}
        digest = hashlib.sha256()
        for path in _shards(folder):
            if path.suffix == ".bin" and not pickles:
                raise StartupError(f"--load-format safetensors: {folder} has only .bin files")
            for name, get in _open(path).items():
                earlier = self._files.get(name, []) if _PIECE.search(path.name) else []
                self._files[name] = [*earlier, get]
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
        first, *others = self.pieces(name, *shape)
        return torch.cat([first, *others], int(len(first) == shape[0])) if others else first

    def pieces(self, name: str, *shape: int) -> list[Tensor]:
        if (stored := self._stored_name(name)) not in self._files:
            raise StartupError(f"the checkpoint has no tensor {name}")
        pieces = [get() for get in self._files.pop(stored)]
        self._progress.update()
        if (found := tuple(pieces[0].shape)) == shape or (not shape and len(pieces) == 1):
            return pieces[:1]
        joined = [
            (*found[:at], n * len(pieces), *found[at + 1 :]) for at, n in enumerate(found[:2])
        ]
        if shape not in joined or any(piece.shape != found for piece in pieces):
            count = f" in {len(pieces)} files" * (len(pieces) > 1)
            raise StartupError(
                f"tensor {name} has shape {found}{count}, but config.json implies {shape}"
            )
        return pieces

    def rest(self, *spare: str) -> dict[str, Tensor]:
        """The tensors that were never asked for, and that fit no pattern in `spare`."""
        self._progress.close()
        names = [name for name in self._files if not any(fnmatchcase(name, one) for one in spare)]
        return {name: self._files[name][0]() for name in names}

    def finish(self, *spare: str) -> None:
        if unused := sorted(self.rest(*spare)):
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
    for pattern in "*.safetensors", "*-[0-9][0-9][0-9].bin", "pytorch_model*.bin":
        if paths := sorted(folder.glob(pattern)):
            return paths
    raise StartupError(f"{folder} has no .safetensors file, and no pytorch_model*.bin")


def _open(path: Path) -> dict[str, Callable[[], Tensor]]:
    """A .bin file is a pickle. One that holds anything but tensors is refused, and never run."""
    try:
        if path.suffix != ".bin":
            file: Any = safe_open(path, framework="pt")
            return {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
        tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
        return {name: tensor.detach for name, tensor in tensors.items()}
    except (UnpicklingError, AttributeError) as error:
        raise StartupError(f"cannot read {path}: it holds more than named tensors") from error
    except (OSError, RuntimeError, EOFError, SafetensorError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error


def _fingerprint(path: Path) -> bytes:
    """Samples from all over a file: hashing every byte would take longer than loading it."""
    size = path.stat().st_size
    samples = [str(size).encode()]
    with path.open("rb") as file:
        for offset in range(0, size, size // 256 + 1):
            file.seek(offset)
            samples.append(file.read(4096))
    return b"".join(samples)
