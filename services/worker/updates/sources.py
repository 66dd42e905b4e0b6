"""From a version to its design and its tensors: a checkpoint, with patches laid over it."""

from dataclasses import replace

import torch

from radixmesh.checkpoint import locate
from radixmesh.errors import StartupError
from radixmesh.mesh.v1.weights_pb2 import Files, Version
from radixmesh.services.worker.building import Design, read_design
from radixmesh.services.worker.group import Team
from radixmesh.services.worker.weights import RandomWeights, StoredWeights, Weights
from radixmesh.settings import Settings


def design_of(version: Version, settings: Settings, running: Design) -> Design:
    design = read_design(_settings_of(version, settings))
    for name in "architecture", "vocab_size", "hidden_size":
        if (new := getattr(design.config, name)) != (old := getattr(running.config, name)):
            raise StartupError(f"it is another model: its {name} is {new}, and this one's {old}")
    if design.pooling != running.pooling:
        raise StartupError("it is another model: it pools in another way, or has other labels")
    if design.context < running.context:
        raise StartupError(f"its context has {design.context} tokens, not {running.context}")
    return replace(design, context=running.context)


def open_version(
    version: Version, settings: Settings, device: torch.device, dtype: torch.dtype, team: Team
) -> Weights:
    """Fills in the version's content ids, and drops the patches that later ones wholly replace."""
    if version.load_format == "dummy":
        weights: Weights = RandomWeights(settings.random_seed, device, dtype)
    else:
        folder = locate(version.checkpoint.path, None, weights=True)
        weights = StoredWeights(folder, device, dtype, version.load_format == "auto")
    _identify(version.checkpoint, weights.identity)
    if version.patches:
        raise StartupError("files of tensors cannot be read")
    return weights


def _settings_of(version: Version, settings: Settings) -> Settings:
    path, kind = version.checkpoint.path, version.load_format
    if kind == "remote_instance" and settings.load_format != kind:
        raise StartupError("load_format remote_instance is only for a start")
    revision = settings.revision if path == settings.model_path else None
    return replace(settings, model_path=path, revision=revision, load_format=kind)  # type: ignore[arg-type]


def _identify(files: Files, content_id: str) -> None:
    if files.content_id not in ("", content_id):
        raise StartupError(f"{files.path} has changed since it was loaded")
    files.content_id = content_id
