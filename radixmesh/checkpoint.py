"""Finding a checkpoint's folder and reading its JSON files, with no torch or transformers."""

import json
from pathlib import Path
from typing import Any

from radixmesh.errors import StartupError


def locate(name: str, revision: str | None, *, weights: bool) -> Path:
    """The folder of a checkpoint, downloaded first if `name` is a hub name."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.model", "*.jinja", *(["*.safetensors"] if weights else [])]
    return Path(
        snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return value
