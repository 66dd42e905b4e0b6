"""How many slots, pages and tokens a step the worker offers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from radixmesh.errors import StartupError
from radixmesh.mesh.v1.common_pb2 import Capacity
from radixmesh.services.worker.config import ModelConfig
from radixmesh.services.worker.faults import is_out_of_memory
from radixmesh.services.worker.parts import latent
from radixmesh.services.worker.parts.scope import Scope
from radixmesh.services.worker.pools import Budget, divide
from radixmesh.services.worker.quantization.plan import Quantization
from radixmesh.services.worker.weights import StoredWeights, Weights
from radixmesh.settings import Settings

_GPU_MEMORY_FRACTION = 0.88
_CPU_POOL_BYTES = 2 << 30


@contextmanager
def refusing_for_memory() -> Iterator[None]:
    """Turns an allocator's refusal into one line that says what to do."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        advice = "end other programs that hold some, or take a smaller model"
        if not isinstance(error, torch.OutOfMemoryError):
            raise StartupError(f"the machine has too little memory: {advice}") from error
        raise StartupError(
            f"the GPU has too little memory: {advice}, --quantization fp8 or a larger --tp-size"
        ) from error


def check_room(
    settings: Settings, weights: Weights, ranks_on_node: int, quantization: Quantization | None
) -> None:
    """A CPU's allocator seldom refuses: the machine would swap, and then kill some process."""
    if weights.device.type != "cpu" or not isinstance(weights, StoredWeights):
        return
    quantizes = quantization and quantization.recipe
    # In any other type, a CPU expands what was quantized.
    width = 0.5 if quantizes and weights.dtype == torch.bfloat16 else weights.dtype.itemsize
    whole = sum(
        math.prod(each.shape) * min(each.dtype.itemsize, width) for each in weights.outline.values()
    )
    needed = whole * ranks_on_node / settings.tp_size
    if needed > (free := psutil.virtual_memory().available):
        raise StartupError(
            f"the weights need at least {needed / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} "
            "GiB are available: end other programs that hold some, or take a smaller model"
        )


def _slots(settings: Settings, device: torch.device) -> int:
    return settings.max_running_requests or (512 if device.type == "cuda" else 64)


def _feed_tokens(settings: Settings, device: torch.device) -> int:
    return settings.chunked_prefill_size or (8192 if device.type == "cuda" else 512)


def _step_bytes(config: ModelConfig, rows: int, slots: int, dtype: torch.dtype) -> int:
    """Activations, once in the graphs and once outside; logits and their copies; the graphs."""
    width = config.size("intermediate_size", 4 * config.hidden_size)
    expert = config.size("moe_intermediate_size", width) + config.hidden_size
    routed = config.size("num_experts_per_tok", 0, least=0) * expert
    activations = rows * (3 * (width + config.hidden_size) + routed) * dtype.itemsize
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
    """Also gives the recurrent states the type that the settings ask for."""
    on_gpu = scope.weights.device.type == "cuda"
    capacity = Capacity(
        page_size=settings.page_size or (64 if on_gpu else 16),
        num_slots=_slots(settings, scope.weights.device),
        max_feed_tokens=_feed_tokens(settings, scope.weights.device),
    )
    (budget,) = scope.team.world.least(int(_budget(settings, scope, dtype)))
    # Unless told otherwise, a CPU's pools leave most of a large memory alone.
    modest = not (on_gpu or settings.mem_fraction_static)
    usual = min(budget, _CPU_POOL_BYTES) if modest else budget
    divide(capacity, settings, scope.caches, dtype, scope.context, Budget(budget, usual, modest))
    # Ranks that hold unequal shares of a cache come to unequal sizes.
    sizes = [field.name for field, _ in capacity.ListFields()]
    least = scope.team.world.least(*(getattr(capacity, name) for name in sizes))
    return Capacity(**dict(zip(sizes, least, strict=True)))  # type: ignore[arg-type]


def _budget(settings: Settings, scope: Scope, dtype: torch.dtype) -> float:
    """Bytes that all caches together may take."""
    device, fraction = scope.weights.device, settings.mem_fraction_static
    if device.type != "cuda":
        memory = psutil.virtual_memory()
        total, free = memory.total / scope.team.on_node, memory.available / scope.team.on_node
        if not fraction:
            return free / 2
        return min(fraction * total - psutil.Process().memory_info().rss, free)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    ours = torch.cuda.memory_reserved()
    # Other programs' memory is not ours to divide.
    usable = min(free + ours, total)
    if fraction:
        return fraction * usable - ours
    slots = _slots(settings, device)
    rows = (_feed_tokens(settings, device) + slots) * scope.team.across.size
    step = _step_bytes(scope.config, rows, slots, dtype)
    for sight in {cache.sight for cache in scope.caches if cache.sight}:
        if sight.latent:
            step += latent.step_bytes(sight, rows, scope.context, dtype.itemsize)
        if settings.enable_deterministic_inference:  # About so many float32 parts of attention.
            step += 64 * (32 if sight.latent else slots) * 4 * sight.heads * sight.size
    return min(_GPU_MEMORY_FRACTION * usable, usable - step) - ours
