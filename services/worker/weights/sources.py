"""From the flags to a source of weights."""

import torch

from radixmesh import remote
from radixmesh.checkpoint import locate
from radixmesh.errors import StartupError
from radixmesh.files import Folder, LocalFolder, layout, open_folder
from radixmesh.files.encryption import Decrypted, read_key
from radixmesh.services.worker.group import Team
from radixmesh.services.worker.weights.base import RandomWeights, Weights
from radixmesh.services.worker.weights.containers import read_checkpoint
from radixmesh.services.worker.weights.replicas.copy import CopiedWeights
from radixmesh.services.worker.weights.shards import ShardedWeights
from radixmesh.services.worker.weights.stored import StoredWeights
from radixmesh.settings import Settings


def open_weights(
    settings: Settings, device: torch.device, dtype: torch.dtype, team: Team
) -> Weights:
    name, kind, rank = settings.model_path, settings.load_format, team.world.rank
    if kind == "dummy":
        return RandomWeights(settings.random_seed, device, dtype)
    if kind == "remote_instance":
        return CopiedWeights(settings, rank, device, dtype)
    if kind == "remote" and not remote.is_url(name):
        raise StartupError(
            f"--load-format remote needs a URL such as s3://BUCKET/PATH, and {name} is none"
        )
    folder, names = _files(settings, rank)
    mapped = kind != "layered"
    if layout.is_sharded(names):
        return ShardedWeights(folder, settings, rank, mapped, device, dtype)
    if kind == "sharded_state" or any(one.startswith("model-rank-") for one in names):
        raise StartupError(
            f"--load-format sharded_state: {folder.place} was not written by `radixmesh shard`"
        )
    if kind == "safetensors" and any(one.endswith(".bin") for one in names):
        raise StartupError(f"--load-format safetensors: {folder.place} has only .bin files")
    return StoredWeights(*read_checkpoint(folder, names, mapped), device, dtype, folder.confirm)


def _files(settings: Settings, rank: int) -> tuple[Folder, list[str]]:
    path = settings.decryption_key_file
    key = read_key(path, "--decryption-key-file") if path else None
    if remote.is_url(name := settings.model_path):
        folder = open_folder(name)
    else:
        folder = LocalFolder(locate(name, settings.revision, weights=True))
    if names := layout.weight_names(folder, layout.ENCRYPTED if key else ""):
        if not key:
            return folder, names
        own = layout.RANK_FILE.format(rank)  # A node may have only its own.
        folder = Decrypted(folder, key, own if own in names else names[0])
        return folder, folder.names()
    if not layout.weight_names(folder, "" if key else layout.ENCRYPTED):
        raise StartupError(f"{folder.place} has no .safetensors file, and no pytorch_model*.bin")
    if key:
        raise StartupError(
            f"--decryption-key-file: the weights in {folder.place} are not encrypted"
        )
    raise StartupError(f"the weights in {folder.place} are encrypted: give --decryption-key-file")
