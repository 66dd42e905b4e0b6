"""How many slots, pages and tokens a step the worker offers."""

import psutil
import torch

from radixmesh.errors import StartupError
from radixmesh.mesh.v1.common_pb2 import Capacity
from radixmesh.services.worker.caches import bytes_of
from radixmesh.services.worker.config import ModelConfig
from radixmesh.services.worker.parts.scope import Scope
from radixmesh.settings import Settings

_GPU_MEMORY_FRACTION = 0.88
_CPU_POOL_BYTES = 2 << 30


def _slots(settings: Settings, device: torch.device) -> int:
    return settings.max_running_requests or (512 if device.type == "cuda" else 64)


def _feed_tokens(settings: Settings, device: torch.device) -> int:
    return settings.chunked_prefill_size or (8192 if device.type == "cuda" else 512)


def _step_bytes(config: ModelConfig, rows: int, slots: int, dtype: torch.dtype) -> int:
    """Activations, once in the graphs and once outside; logits and their copies; the graphs."""
    width = config.size("intermediate_size", 4 * config.hidden_size)
    activations = rows * 3 * (width + config.hidden_size) * dtype.itemsize
    return 2 * activations + slots * config.vocab_size * 16 + (1 << 30)


def encoder_capacity(settings: Settings, context: int, device: torch.device) -> Capacity:
    """There is no KV: each slot has one page, which stands for nothing."""
    if (settings.chunked_prefill_size or context) < context:
        raise StartupError(
            f"an encoder takes each prompt whole, so --chunked-prefill-size must be at least "
            f"its context length of {context}"
        )
    slots = _slots(settings, device)
    return Capacity(
        page_size=1 << (context - 1).bit_length(),
        num_pages=slots,
        num_slots=slots,
        max_feed_tokens=max(_feed_tokens(settings, device), context),
        whole_prompts=True,
    )


def decoder_capacity(settings: Settings, scope: Scope, dtype: torch.dtype) -> Capacity:
    config, context, device = scope.config, scope.context, scope.weights.device
    on_gpu = device.type == "cuda"
    page_size = settings.page_size or (64 if on_gpu else 16)
    slots = _slots(settings, device)
    token_bytes = bytes_of([cache for cache in scope.caches if not cache.state], dtype)
    fraction = settings.mem_fraction_static
    if on_gpu:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        ours = torch.cuda.memory_reserved()
        # Other programs' memory is not ours to divide.
        usable = min(free + ours, total)
        budget = (fraction or _GPU_MEMORY_FRACTION) * usable - ours
        if not fraction:
            rows = _feed_tokens(settings, device) + slots
            budget = min(budget, usable - ours - _step_bytes(config, rows, slots, dtype))
    else:
        memory = psutil.virtual_memory()
        budget = memory.available / 2
        if fraction:
            budget = min(
                fraction * memory.total - psutil.Process().memory_info().rss, memory.available
            )
        elif not settings.max_total_tokens:
            budget = min(budget, _CPU_POOL_BYTES, slots * (context + page_size) * token_bytes)
    room = max(int(budget // token_bytes), 0)
    tokens = settings.max_total_tokens or room
    if tokens > room or room < page_size:
        raise StartupError(
            f"there is memory for the KV of {room} tokens, not {max(tokens, page_size)}: "
            "raise --mem-fraction-static, lower --max-total-tokens or take a smaller model"
        )
    if tokens < page_size:
        raise StartupError(f"--max-total-tokens {tokens} is less than one page of {page_size}")
    return Capacity(
        page_size=page_size,
        num_pages=tokens // page_size,
        num_slots=slots,
        max_feed_tokens=_feed_tokens(settings, device),
    )
