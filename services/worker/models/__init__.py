"""The model families, by the architecture that config.json names."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from radixmesh.errors import StartupError
from radixmesh.services.worker import fallback
from radixmesh.services.worker.config import ModelConfig
from radixmesh.services.worker.layers import Model
from radixmesh.services.worker.models import (
    bert,
    deepseek,
    falcon_h1,
    gemma,
    gpt_oss,
    grok,
    internlm2,
    kimi_linear,
    llama,
    llama4,
    minicpm,
    mixtral,
    nemotron_h,
    phi3,
    qwen3_moe,
    qwen3_next,
)
from radixmesh.services.worker.parts.scope import Scope
from radixmesh.services.worker.weights import Weights


class Family(NamedTuple):
    build: Callable[[Scope], Model]
    adapt: Callable[[ModelConfig], ModelConfig] = lambda config: config
    """Gives the family's config the usual keys, and the values that it may leave out."""


DECODERS: dict[str, Family] = {
    "Gemma2": Family(gemma.gemma2, gemma.adapt2),
    "Gemma3": Family(gemma.gemma3, gemma.adapt3),
    "InternLM2": Family(internlm2.internlm2),
    "Llama": Family(llama.llama),
    "MiniCPM": Family(minicpm.minicpm, minicpm.adapt),
    "Ministral": Family(llama.mistral),
    "Mistral": Family(llama.mistral),
    "Phi3": Family(phi3.phi3, phi3.adapt),
    "Qwen2": Family(llama.qwen2),
    "Qwen3": Family(llama.qwen3),
    "Mixtral": Family(mixtral.mixtral, mixtral.adapt),
    "Qwen3Moe": Family(qwen3_moe.qwen3_moe),
    "GptOss": Family(gpt_oss.gpt_oss, gpt_oss.adapt),
    "Llama4": Family(llama4.llama4, llama4.adapt),
    "Grok1": Family(grok.grok, grok.adapt),
    "DeepseekV2": Family(deepseek.v2),
    "DeepseekV3": Family(deepseek.v3, deepseek.adapt_v3),
    "DeepseekV32": Family(deepseek.v32, deepseek.adapt_v3),
    "FalconH1": Family(falcon_h1.falcon_h1, falcon_h1.adapt),
    "NemotronH": Family(nemotron_h.nemotron_h, nemotron_h.adapt),
    "Qwen3Next": Family(qwen3_next.qwen3_next, qwen3_next.adapt),
    "KimiLinear": Family(kimi_linear.kimi_linear, kimi_linear.adapt),
}
ENCODERS: dict[str, Callable[[ModelConfig, Weights, int], bert.Encoder]] = {
    "Bert": bert.bert,
    "Roberta": bert.roberta,
    "XLMRoberta": bert.roberta,
}
"""An encoder is also told how many labels its classifier has, or 0."""

Purpose = Literal["generate", "embed", "classify"]

_POOLED: dict[str, Purpose] = {"Model": "embed", "ForSequenceClassification": "classify"}
_ARCHITECTURES: dict[str, tuple[str, Purpose]] = {
    **{f"{family}ForCausalLM": (family, "generate") for family in DECODERS},
    **{
        family + ending: (family, purpose)
        for family in (*DECODERS, *ENCODERS)
        for ending, purpose in _POOLED.items()
    },
    "Gemma3ForConditionalGeneration": ("Gemma3", "generate"),
    "Gemma3TextForSequenceClassification": ("Gemma3", "classify"),
    "Gemma3TextModel": ("Gemma3", "embed"),
    "LlamaForClassification": ("Llama", "classify"),
    "Llama4ForConditionalGeneration": ("Llama4", "generate"),
    "Grok1ModelForCausalLM": ("Grok1", "generate"),
}

FALLBACK = "transformers"
DECODERS[FALLBACK] = Family(fallback.build, fallback.adapt)


def family_of(config: ModelConfig, model_impl: str) -> tuple[str, Purpose]:
    if config.architecture in _ARCHITECTURES and model_impl != FALLBACK:
        return _ARCHITECTURES[config.architecture]
    if model_impl == "native":
        raise StartupError(f"--model-impl native: {config.architecture} has no family here")
    return FALLBACK, "generate"
