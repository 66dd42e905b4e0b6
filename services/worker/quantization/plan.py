"""What the flags and the checkpoint say about quantization."""

from collections.abc import Sequence
from dataclasses import dataclass

from radixmesh.errors import StartupError
from radixmesh.services.worker.config import ModelConfig
from radixmesh.services.worker.parts.matrix import Matrix
from radixmesh.services.worker.quantization.recipes import RECIPES, Recipe
from radixmesh.settings import Settings


@dataclass(frozen=True)
class Quantization:
    recipe: Recipe | None = None

    def apply(self, parts: Sequence[Matrix]) -> Sequence[Matrix]:
        return [self.recipe.apply(part) for part in parts] if self.recipe else parts


def _asked(settings: Settings) -> tuple[str, str] | None:
    """A flag and its value."""
    if settings.torchao_config == "none":
        return (
            None if settings.quantization == "auto" else ("--quantization", settings.quantization)
        )
    if settings.quantization != "auto":
        raise StartupError("--quantization and --torchao-config: give only one")
    return "--torchao-config", settings.torchao_config


def choose_quantization(settings: Settings, config: ModelConfig) -> Quantization:
    if (asked := _asked(settings)) and asked[1] not in RECIPES:
        raise StartupError(f"{' '.join(asked)}: the checkpoint is not quantized")
    return Quantization(RECIPES[asked[1]] if asked else None)


def refuse_quantization(settings: Settings, config: ModelConfig, what: str) -> None:
    if asked := _asked(settings):
        raise StartupError(f"{asked[0]}: {what} cannot be quantized")
