"""A checkpoint as transformers' config and modules. A checkpoint's own code is never run."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import transformers
from transformers.models.auto import modeling_auto
from transformers.utils import logging

from radixmesh.errors import StartupError
from radixmesh.services.worker.config import ModelConfig
from radixmesh.services.worker.parts.scope import Scope
from radixmesh.services.worker.rope import longrope_factors
from radixmesh.services.worker.weights import StoredWeights

_GENERATORS = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
}
_LAYER_TYPES = "full_attention", "sliding_attention", "chunked_attention"
# A GPU's room for a step's activations follows from these.
_STEP_SIZES = "intermediate_size", "moe_intermediate_size", "num_experts_per_tok"
# Constants that older versions of transformers saved with the weights.
_SPARE = "*.attn.bias", "*.attention.bias", "*.masked_bias", "*rotary_emb.inv_freq"


def describe(config: ModelConfig) -> ModelConfig:
    """With the usual keys, and transformers' own reading of it under `native`."""
    if config.architecture not in _GENERATORS:
        raise StartupError(
            f"it has no family here, and version {transformers.__version__} has no language model "
            "of that name. A checkpoint's own code is never run"
        )
    config.require(is_causal=True)
    kind = getattr(transformers, config.architecture)
    native = kind.config_class.from_dict(deepcopy(config.stored))
    if native.is_encoder_decoder:
        raise StartupError("it has an encoder")
    if not kind._can_set_attn_implementation():
        raise StartupError("it has attention of its own, which ours cannot replace")
    text = native.get_text_config()
    if other := [
        one for one in getattr(text, "layer_types", None) or () if one not in _LAYER_TYPES
    ]:
        raise StartupError(f"its {other[0]} layers keep more than keys and values")
    # It counts positions by itself, and only far into a prompt would that show.
    if getattr(text, "attn_temperature_tuning", False):
        raise StartupError("attn_temperature_tuning needs transformers' own cache")
    return config.text_model().with_values(
        native=native,
        rope_parameters=getattr(text, "rope_parameters", None),
        rope_scaling=None,
        vocab_size=text.vocab_size,
        hidden_size=getattr(text, "word_embed_proj_dim", text.hidden_size),
        max_position_embeddings=getattr(text, "max_position_embeddings", None),
        **{key: _largest(getattr(text, key, None)) for key in _STEP_SIZES},
    )


def _largest(sizes: int | list[int] | None) -> int | None:
    """A model may have one for each layer, or 0 for a part that it lacks."""
    return (max(sizes) if isinstance(sizes, list) else sizes) or None


def load(scope: Scope) -> Any:
    native, weights = scope.config.raw["native"], scope.weights
    _fix_longrope(getattr(native.get_text_config(), "rope_parameters", None), scope.context)
    kind = getattr(transformers, scope.config.architecture)
    options = {"dtype": weights.dtype, "attn_implementation": "eager"}
    if isinstance(weights, StoredWeights):
        with _quietly():
            module, report = kind.from_pretrained(
                None,
                config=native,
                state_dict=weights.rest(*_SPARE),
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **options,
            )
        _check(report)
    else:
        with weights.device:
            module = kind._from_config(native, **options)
        for name, parameter in module.named_parameters():
            parameter.copy_(weights.view(name, *parameter.shape))
    for part in module.modules():
        # It changes nothing within our contexts, but would ask the device in each step.
        if getattr(part, "rope_type", None) == "dynamic":
            part.rope_type = "default"
    return module.to(weights.device).eval().requires_grad_(False)


def _fix_longrope(rope: object, context: int) -> None:
    """transformers would choose its factors by the longest sequence in each step."""
    if not isinstance(rope, dict):
        return
    if rope.get("rope_type") == "longrope":
        chosen = longrope_factors(context, rope["original_max_position_embeddings"])
        rope["short_factor"] = rope["long_factor"] = rope[chosen]
        if scale := rope.get(chosen.replace("factor", "mscale")):
            rope["short_mscale"] = rope["long_mscale"] = scale
    for inner in rope.values():
        _fix_longrope(inner, context)


def _check(report: dict[str, Any]) -> None:
    if missing := sorted(report["missing_keys"]):
        raise StartupError(f"the checkpoint has no tensor {missing[0]}")
    if wrong := sorted(report["mismatched_keys"]):
        name, stored, implied = wrong[0]
        raise StartupError(
            f"tensor {name} has shape {tuple(stored)}, but config.json implies {tuple(implied)}"
        )
    if unused := sorted(report["unexpected_keys"]):
        raise StartupError(
            f"config.json has no place for {len(unused)} of the checkpoint's tensors, "
            f"such as {unused[0]}"
        )


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers reports as harmless what we refuse."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
