"""What an adapter_config.json says of the computation, and which of its options are refused."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

import regex

_HARMLESS = {
    # These describe the adapter, or its training.
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"),
    *("task_type", "lora_dropout", "runtime_config", "megatron_config", "megatron_core"),
    *("qalora_group_size", "eva_config", "velora_config"),
    # These go with a value of init_lora_weights.
    *("loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    # The tensors show what came of these.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("target_parameters", "fan_in_fan_out", "ensure_weight_tying", "bias", "modules_to_save"),
}
_READ = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
_KEEP_THE_BASE = True, False, "gaussian", "eva", "orthogonal", "mica", "nora"
_MATCH_SECONDS = 0.1

MERGE = "merge the adapter into the model, and serve that"


class AdapterError(Exception):
    """Its message is for the user."""


@dataclass(frozen=True)
class Options:
    rank: int
    alpha: float
    stabilized: bool
    ranks: dict[str, int]
    alphas: dict[str, float]
    """Both by a pattern of modules' names."""

    @staticmethod
    def parse(text: bytes) -> "Options":
        try:
            config = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise AdapterError(f"adapter_config.json is not valid JSON: {error}") from error
        if not isinstance(config, dict):
            raise AdapterError("adapter_config.json must hold a JSON object")
        if (kind := config.get("peft_type", "LORA")) != "LORA":
            raise AdapterError(f"peft_type {kind!r:.40} is not supported, only LORA")
        if (start := config.pop("init_lora_weights", True)) not in _KEEP_THE_BASE:
            raise AdapterError(
                f"init_lora_weights {start!r:.40} changes the model's own weights: convert the "
                f"adapter with PEFT's path_initial_model_for_weight_conversion, or {MERGE}"
            )
        # An option that PEFT adds one day is off by default, so one that is on must be refused.
        for name, value in config.items():
            if value and name not in _HARMLESS | _READ:
                raise AdapterError(f"{name:.40} is not supported: {MERGE}")
        if type(stabilized := config.get("use_rslora") or False) is not bool:
            raise AdapterError("use_rslora must be true or false")
        return Options(
            _number("r", config.get("r", 8)),
            _number("lora_alpha", config.get("lora_alpha", 8)),
            stabilized,
            _patterns(config, "rank_pattern"),
            _patterns(config, "alpha_pattern"),
        )

    def of(self, module: str) -> tuple[int, float]:
        """The module's rank and scale."""
        rank = _choose(self.ranks, module, self.rank)
        alpha = _choose(self.alphas, module, self.alpha)
        return rank, alpha / (math.sqrt(rank) if self.stabilized else rank)


def _number(name: str, value: Any) -> Any:
    if "alpha" in name:
        if type(value) not in (int, float) or not abs(value) < 1e30:
            raise AdapterError(f"{name} needs a finite number, not {value!r:.40}")
    elif type(value) is not int or not 0 < value < 2**31:
        raise AdapterError(f"{name} needs a positive whole number, not {value!r:.40}")
    return value


def _patterns(config: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(patterns := config.get(name) or {}, dict):
        raise AdapterError(f"{name} must be a JSON object")
    return {pattern: _number(name, value) for pattern, value in patterns.items()}


def _choose(patterns: dict[str, Any], module: str, default: Any) -> Any:
    """As in PEFT: the first pattern that fits the name from one of its dots to its end."""
    for pattern, value in patterns.items():
        if re.fullmatch(r"\w+(\.\w+)*", pattern):  # Some adapters list every module.
            if f".{module}".endswith(f".{pattern}"):
                return value
            continue
        try:
            if regex.match(rf"(.*\.)?({pattern})$", module, timeout=_MATCH_SECONDS):
                return value
        except (regex.error, TimeoutError, RecursionError) as error:
            raise AdapterError(f"the pattern {pattern!r:.80} is unusable: {error}") from error
    return default
