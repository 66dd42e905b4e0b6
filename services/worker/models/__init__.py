"""The model families, by the architecture that config.json names."""

from collections.abc import Callable

from radixmesh.errors import StartupError
from radixmesh.services.worker.config import ModelConfig
from radixmesh.services.worker.layers import Model
from radixmesh.services.worker.models import llama
from radixmesh.services.worker.weights import Weights

Family = Callable[[ModelConfig, Weights], Model]

_FAMILIES: dict[str, Family] = {
    "LlamaForCausalLM": llama.llama,
    "Qwen2ForCausalLM": llama.qwen2,
    "Qwen3ForCausalLM": llama.qwen3,
}


def family_of(config: ModelConfig) -> Family:
    if config.architecture not in _FAMILIES:
        raise StartupError(
            f"architecture {config.architecture} is not supported; "
            f"these are: {', '.join(_FAMILIES)}"
        )
    if "quantization_config" in config.raw:
        raise StartupError("quantized checkpoints are not supported")
    return _FAMILIES[config.architecture]
