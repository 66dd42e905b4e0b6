"""The figures of a model, read from config.json without importing transformers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from radixmesh.checkpoint import read_json
from radixmesh.errors import StartupError
from radixmesh.mesh.v1.common_pb2 import Sampling

_SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_k": (-1, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    norm_eps: float
    max_positions: int
    rope: dict[str, Any]
    tied: bool
    dtype: str
    raw: dict[str, Any]
    """config.json, for what only one family reads."""
    generation: dict[str, Any]

    @property
    def end_token_ids(self) -> list[int]:
        found: set[int] = set()
        for source in (self.raw, self.generation):
            ids = source.get("eos_token_id")
            found.update([ids] if isinstance(ids, int) else ids or [])
        return sorted(found)

    @property
    def default_sampling(self) -> Sampling:
        sampling = Sampling(temperature=1, top_p=1, repetition_penalty=1)
        for key, (least, most) in _SAMPLING_RANGES.items():
            if (value := self.generation.get(key)) is None:
                continue
            if type(value) not in (int, float) or not least <= value <= most:
                raise StartupError(
                    f"generation_config.json: {key} must be from {least} to {most}, not {value!r}"
                )
            setattr(sampling, key, max(int(value), 0) if key == "top_k" else value)
        return sampling


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    raw = {key: value for key, value in read_json(path).items() if value is not None}

    def size(key: str, default: int | None = None) -> int:
        value = raw.get(key, default)
        if type(value) is not int or value < 1:
            raise StartupError(f"{path}: {key} must be a positive integer, not {value!r}")
        return value

    architectures = raw.get("architectures")
    if not isinstance(architectures, list) or not architectures:
        raise StartupError(f"{path} names no architecture")
    # transformers 4 wrote rope_theta and rope_scaling; 5 puts both in rope_parameters.
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    theta = raw.get("rope_parameters", {}).get("rope_theta", raw.get("rope_theta", 10_000))
    generation = folder / "generation_config.json"
    heads = size("num_attention_heads")
    return ModelConfig(
        architecture=str(architectures[0]),
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        mlp_size=size("intermediate_size"),
        num_layers=size("num_hidden_layers"),
        num_heads=heads,
        num_kv_heads=size("num_key_value_heads", heads),
        head_size=size("head_dim", size("hidden_size") // heads),
        norm_eps=raw.get("rms_norm_eps", 1e-6),
        max_positions=size("max_position_embeddings"),
        rope={"rope_theta": theta} | {key: v for key, v in rope.items() if v is not None},
        tied=raw.get("tie_word_embeddings", False),
        dtype=raw.get("dtype", raw.get("torch_dtype", "float32")),
        raw=raw,
        generation=read_json(generation) if generation.exists() else {},
    )
