"""What the flags and the checkpoint say about quantization."""

from collections.abc import Sequence
from dataclasses import dataclass

from radixmesh.errors import StartupError
from radixmesh.services.worker.config import ModelConfig
from radixmesh.services.worker.parts.matrix import Matrix
from radixmesh.services.worker.quantization.formats import Format, read_format
from radixmesh.services.worker.quantization.recipes import RECIPES
from radixmesh.settings import Settings

_ACTIVATIONS = "input", "output", "activation", "q", "k", "v", "kv", "prob"
_SPARE = (
    "*.weight_shape",
    "*.input_scale_ub",
    *(f"*[._]{name}_{what}" for name in _ACTIVATIONS for what in ("scale", "zero_point")),
)
"""Activations are scaled as they come, if at all, so the scales of a calibration are not used."""


@dataclass(frozen=True)
class Quantization:
    format: Format | None = None
    """The checkpoint's."""
    recipe: str = ""
    """Or how its matrices are quantized as they are read."""

    @property
    def name(self) -> str:
        return self.format.names[0] if self.format else self.recipe

    @property
    def spare(self) -> Sequence[str]:
        """Patterns of tensors that a checkpoint may have and we do not need."""
        return _SPARE if self.format else ()

    def apply(self, parts: Sequence[Matrix]) -> Sequence[Matrix]:
        return [RECIPES[self.recipe].apply(part) for part in parts] if self.recipe else parts


def choose_quantization(settings: Settings, config: ModelConfig) -> Quantization:
    flag, name = _asked(settings)
    if (stored := config.raw.get("quantization_config")) is None:
        if name and name not in RECIPES:
            raise StartupError(f"{flag} {name}: the checkpoint is not quantized")
        return Quantization(recipe=name)
    found = read_format(stored)
    if name and name not in found.names:
        raise StartupError(
            f"{flag} {name}: the checkpoint is quantized as {found.names[0]}; leave the flag out"
        )
    dummy = settings.load_format == "dummy"
    return Quantization(recipe=found.nearest) if dummy else Quantization(found)


def refuse_quantization(settings: Settings, config: ModelConfig, what: str) -> None:
    flag, name = _asked(settings)
    if name or "quantization_config" in config.raw:
        raise StartupError(f"{flag if name else 'quantization_config'}: {what} cannot be quantized")


def _asked(settings: Settings) -> tuple[str, str]:
    """A flag, and its value if it is given."""
    if settings.torchao_config == "none":
        return "--quantization", "" if settings.quantization == "auto" else settings.quantization
    if settings.quantization != "auto":
        raise StartupError("--quantization and --torchao-config: give only one")
    return "--torchao-config", settings.torchao_config
