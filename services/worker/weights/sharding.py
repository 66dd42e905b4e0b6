"""`radixmesh shard`: build each rank's part in turn, in one process, and save what it read."""

from collections.abc import Iterator
from typing import Any

import torch

from radixmesh.errors import CommandError
from radixmesh.files.base import Bytes
from radixmesh.files.layout import RANK_FILE
from radixmesh.services.worker.building import build, read_design
from radixmesh.services.worker.group import Group, Team
from radixmesh.services.worker.loading import choose_device
from radixmesh.services.worker.ranks import checks
from radixmesh.services.worker.weights import StoredWeights
from radixmesh.services.worker.weights.shards import Recording, ShardedWeights
from radixmesh.services.worker.weights.sources import open_weights
from radixmesh.settings import Settings


def shard_files(settings: Settings) -> Iterator[tuple[str, int, Iterator[Bytes]]]:
    """Each one's name, size and bytes."""
    for rank in range(settings.tp_size):
        yield RANK_FILE.format(rank), *_record(settings, rank).file(settings, rank)


@torch.inference_mode()
def _record(settings: Settings, rank: int) -> Recording:
    design, team = read_design(settings), lone_team(settings, rank)
    if not design.causal:
        raise CommandError("an encoder runs on one device, so there is nothing to shard")
    source = open_weights(settings, choose_device(settings), torch.bfloat16, team)
    assert isinstance(source, StoredWeights)
    if isinstance(source, ShardedWeights):
        raise CommandError(f"{settings.model_path} is sharded already: name its checkpoint")
    recording = Recording(source, bool(design.quantization and design.quantization.recipe))
    built: Any = build(design, recording, team)
    checks.suits_model(team, built.model, built.scope.caches)
    return recording


def lone_team(settings: Settings, rank: int) -> Team:
    """Building exchanges nothing, so a group needs no real handle."""
    width = settings.tp_size // (count := settings.attn_dp_size)
    handle: Any = count > 1 or None
    replica, across = Group(rank % width, width), Group(rank // width, count, handle)
    return Team(Group(rank, settings.tp_size), replica, across, expert_groups=settings.ep_size)
