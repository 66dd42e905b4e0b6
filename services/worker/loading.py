"""From settings to an engine: choose the device, load the weights and size the KV pool."""

import logging
import math
import os
from pathlib import Path

import psutil
import torch

from radixmesh.checkpoint import locate
from radixmesh.errors import StartupError
from radixmesh.mesh.v1.common_pb2 import Capacity, ModelInfo
from radixmesh.services.worker.backends import Backend, Pool
from radixmesh.services.worker.backends.plain import PlainBackend
from radixmesh.services.worker.backends.plain_layers import fastest_dtype
from radixmesh.services.worker.config import ModelConfig, read_config
from radixmesh.services.worker.engine import Engine
from radixmesh.services.worker.models import family_of
from radixmesh.services.worker.rope import longest_context, rope_table
from radixmesh.services.worker.weights import RandomWeights, StoredWeights, Weights
from radixmesh.settings import Settings
from radixmesh.startup import phase

log = logging.getLogger(__name__)

_GPU_MEMORY_FRACTION = 0.88
_CPU_POOL_BYTES = 2 << 30


@torch.inference_mode()
def load_engine(settings: Settings) -> Engine:
    dummy = settings.load_format == "dummy"
    # The config comes first, so that an unsupported model fails before its weights download.
    config = read_config(locate(settings.model_path, settings.revision, weights=False))
    family = family_of(config)
    device = _device(settings)
    uses_kernels = _uses_kernels(settings, device)
    dtype = _dtype(settings, config, device)
    context_length = _context_length(settings, config)
    rope = rope_table(config, context_length, device)
    with phase("load weights"):
        weights: Weights
        if dummy:
            weights = RandomWeights(settings.random_seed, device, dtype)
        else:
            folder: Path = locate(settings.model_path, settings.revision, weights=True)
            weights = StoredWeights(folder, device, dtype)
        model = family(config, weights)
    kv_dtype = dtype if uses_kernels or device.type == "cuda" else torch.float32
    capacity = _capacity(settings, config, context_length, device, kv_dtype)
    pages = capacity.num_pages, capacity.page_size, config.head_size
    shape = config.num_layers, 2, config.num_kv_heads, *pages
    # The plain backend uses no cell that it has not written, so a page takes memory only once used.
    allocate = torch.zeros if uses_kernels else torch.empty
    pool = Pool(allocate(shape, device=device, dtype=kv_dtype), rope, config.num_heads)
    info = ModelInfo(
        path=settings.model_path,
        architecture=config.architecture,
        weights_id=weights.identity,
        dtype=str(dtype).removeprefix("torch."),
        device=device.type,
        vocab_size=config.vocab_size,
        context_length=context_length,
        end_token_ids=config.end_token_ids,
        default_sampling=config.default_sampling,
    )
    log.info(
        "%s in %s on %s, with KV for %d tokens (%.2f GiB)",
        *(info.architecture, info.dtype, info.device),
        *(capacity.num_pages * capacity.page_size, pool.cache.nbytes / 2**30),
    )
    backend: Backend
    if uses_kernels:
        from radixmesh.services.worker.backends.fused import FusedBackend

        graph_rows = 0 if settings.disable_cuda_graph else settings.cuda_graph_max_bs or math.inf
        with phase("compile kernels and capture graphs"):
            backend = FusedBackend(model, pool, capacity, graph_rows)
    else:
        backend = PlainBackend(model, pool, capacity.num_slots)
    return Engine(backend, info, capacity)


def _device(settings: Settings) -> torch.device:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise StartupError("--device cuda: torch finds no GPU")
    return torch.device("cuda" if settings.device != "cpu" and torch.cuda.is_available() else "cpu")


def _uses_kernels(settings: Settings, device: torch.device) -> bool:
    if device.type == "cuda":
        return settings.attention_backend != "torch"
    if settings.attention_backend != "triton":
        return False
    if os.environ.get("TRITON_INTERPRET") != "1" or settings.dtype not in ("float32", "float16"):
        raise StartupError(
            "--attention-backend triton on a CPU is for tests: "
            "it needs TRITON_INTERPRET=1, and --dtype float32 or float16"
        )
    return True


def _dtype(settings: Settings, config: ModelConfig, device: torch.device) -> torch.dtype:
    name: str = settings.dtype
    if name == "auto" and device.type == "cpu":
        return fastest_dtype()
    if name == "auto":
        name = "float16" if config.dtype == "float16" else "bfloat16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _context_length(settings: Settings, config: ModelConfig) -> int:
    longest = longest_context(config)
    if (settings.context_length or 0) > longest:
        raise StartupError(
            f"--context-length {settings.context_length} is more than the model's {longest}"
        )
    return settings.context_length or longest


def _capacity(
    settings: Settings, config: ModelConfig, context: int, device: torch.device, dtype: torch.dtype
) -> Capacity:
    on_gpu = device.type == "cuda"
    page_size = settings.page_size or (64 if on_gpu else 16)
    slots = settings.max_running_requests or (512 if on_gpu else 64)
    token_bytes = 2 * config.num_layers * config.num_kv_heads * config.head_size * dtype.itemsize
    fraction = settings.mem_fraction_static
    if on_gpu:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        ours = torch.cuda.memory_reserved()
        # Other programs' memory is not ours to divide.
        budget = (fraction or _GPU_MEMORY_FRACTION) * min(free + ours, total) - ours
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
        max_feed_tokens=settings.chunked_prefill_size or (8192 if on_gpu else 512),
    )
