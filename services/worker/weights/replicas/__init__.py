"""Copying a rank's weights out of the memory of the same rank of a live replica, its seed.

The copy builds its model from zeros in the checkpoint's shapes, and the seed's tensors then take
their places. These are laid out as this release runs them, so both must be the same release.
"""

import hashlib
import json
from typing import Any

import torch
from torch import Tensor

from radixmesh import __version__
from radixmesh.checkpoint import locate, read_json
from radixmesh.services.worker.layers import Linear, Stack
from radixmesh.services.worker.tensors import find
from radixmesh.services.worker.weights.shards import flags_of
from radixmesh.settings import Settings


def facts(
    settings: Settings, rank: int, device: torch.device, dtype: torch.dtype
) -> dict[str, str]:
    """What must be the same in both, by the names that people know."""
    folder = locate(settings.model_path, settings.revision, weights=False)
    config = json.dumps(read_json(folder / "config.json"), sort_keys=True)
    return {
        "Radixmesh's version": __version__,
        "the model's config.json": hashlib.sha256(config.encode()).hexdigest()[:12],
        **flags_of(settings),
        "--nnodes": str(settings.nnodes),
        "--device": device.type,
        "--dtype": str(dtype).removeprefix("torch."),
        "--context-length": str(settings.context_length or "unset"),
        "the rank": str(rank),
    }


def address_of(first: str, settings: Settings, rank: int) -> str:
    """A node's ranks have one port after another."""
    host, _, port = first.rpartition(":")
    return f"{host}:{int(port) + rank % (settings.tp_size // settings.nnodes)}"


def holders(parts: object) -> dict[str, Any]:
    """By path. What a product holds depends on the checkpoint's numbers, so it is taken whole."""
    return find(parts, Linear, Stack, Tensor)
