"""From settings to an engine: choose the device, load the weights and make the backend."""

import logging
import math
import os
from functools import partial
from typing import cast

import torch

from radixmesh.errors import StartupError
from radixmesh.mesh.v1.common_pb2 import TASK_GENERATE, Capacity, ModelInfo
from radixmesh.services.worker.adapters.library import Adapters, make_room
from radixmesh.services.worker.backends import Backend, Pool
from radixmesh.services.worker.backends.encoder import EncoderBackend
from radixmesh.services.worker.backends.plain import PlainBackend
from radixmesh.services.worker.backends.plain_layers import fastest_dtype
from radixmesh.services.worker.building import Built, Design, build, context_length, read_design
from radixmesh.services.worker.caches import StatePool, allocate, keep_in_fp8
from radixmesh.services.worker.capacity import (
    check_room,
    decoder_capacity,
    encoder_capacity,
    refusing_for_memory,
)
from radixmesh.services.worker.determinism import (
    OneByOne,
    arithmetic_of,
    refuse_variation,
    try_cuts,
)
from radixmesh.services.worker.dump import DumpingBackend
from radixmesh.services.worker.engine import Engine, Runner
from radixmesh.services.worker.feature import Feature
from radixmesh.services.worker.generation import Generator
from radixmesh.services.worker.group import Team, Vocabulary
from radixmesh.services.worker.guides.library import Library
from radixmesh.services.worker.guides.registry import Guides
from radixmesh.services.worker.layers import Model
from radixmesh.services.worker.media.loading import make_inlay, make_store
from radixmesh.services.worker.media.store import Store
from radixmesh.services.worker.models import FALLBACK
from radixmesh.services.worker.models.bert import Encoder
from radixmesh.services.worker.moving.setup import check_moving, make_mover
from radixmesh.services.worker.parts.scope import Scope
from radixmesh.services.worker.pooling import Pooler
from radixmesh.services.worker.pools import summarize
from radixmesh.services.worker.quantization.sizes import matrix_bytes
from radixmesh.services.worker.ranks import checks
from radixmesh.services.worker.ranks.relay import Followers
from radixmesh.services.worker.speculation.reading import locate_draft, read_draft
from radixmesh.services.worker.speculation.setup import make_speculator, most_drafts
from radixmesh.services.worker.updates.keeper import Keeper
from radixmesh.services.worker.weights.replicas.seed import Offer
from radixmesh.services.worker.weights.sources import open_weights
from radixmesh.settings import Settings
from radixmesh.startup import phase

log = logging.getLogger(__name__)


@torch.inference_mode()
@refusing_for_memory()
def load_engine(settings: Settings, team: Team | None = None) -> Engine:
    check_moving(settings)
    if not (team and team.replica.rank):
        locate_draft(settings)
    built = read_model(settings, team or Team())
    if settings.enable_deterministic_inference:
        refuse_variation(built, _uses_kernels(settings, built.scope.weights.device))
    offer = (
        Offer(built.scope.weights, built.model, built.head) if settings.weights_address else None
    )
    engine = (_load_decoder if built.design.causal else _load_encoder)(settings, built, offer)
    if settings.enable_deterministic_inference:
        engine.info.arithmetic = arithmetic_of(settings, built)
        log.info("results are the same wherever this holds: %s", engine.info.arithmetic)
    return engine


@torch.inference_mode()
def read_model(settings: Settings, team: Team) -> Built:
    # The config comes first, so that an unsupported model fails before its weights download.
    design = read_design(settings)
    if not design.causal:
        _check_encoder(settings)
    device = choose_device(settings)
    if not _uses_kernels(settings, device) and settings.cuda_graph_max_bs:
        raise StartupError("--cuda-graph-max-bs: plain torch, as on a CPU, has no graphs")
    if design.family == FALLBACK and settings.debug_tensor_dump_output_folder:
        raise StartupError("--debug-tensor-dump-output-folder: only our families can be dumped")
    if design.family == FALLBACK and (settings.weights_address or settings.seed_instance_address):
        flag = "--weights-address" if settings.weights_address else "--load-format remote_instance"
        raise StartupError(f"{flag}: only our families can be copied, not transformers' modules")
    with phase("load weights"):
        weights = open_weights(settings, device, _dtype(settings, design, device), team)
        checks.same_weights(team, weights)
        check_room(settings, weights, team.on_node, design.quantization)
        return build(design, weights, team)


def _load_decoder(settings: Settings, built: Built, offer: Offer | None) -> Engine:
    scope, model = built.scope, cast(Model, built.model)
    team, device = scope.team, scope.weights.device
    uses_kernels = _uses_kernels(settings, device)
    drafts = most_drafts(settings, built)
    checks.suits_model(team, model, scope.caches)
    dtype = scope.weights.dtype if uses_kernels or device.type == "cuda" else torch.float32
    if settings.kv_cache_dtype != "auto":
        keep_in_fp8(scope.caches, device.type == "cuda" and uses_kernels)
    # These take their memory first, and the caches get what is left.
    adapters = make_room(settings, model, team, device, dtype) if settings.enable_lora else None
    store = make_store(settings, model, scope, dtype)
    model, draft = read_draft(settings, built)
    pool, states = _make_pool(settings, scope, dtype, drafts, adapters, store)
    info = _describe(settings, built, scope.context)
    info.modalities[:] = store.tower.modalities if store else []
    _log_memory(info, scope, model, pool.capacity)
    runner = _make_runner(settings, built, model, pool)
    features: list[Feature | None] = []
    if not (built.head or team.replica.rank):
        with phase("load vocabulary"):
            features.append(Guides(Library(settings, info), info, pool.capacity))
    backend_of = partial(_backend, settings, uses_kernels)
    speculator = make_speculator(pool, info.vocab_size, draft, backend_of)
    mover = make_mover(settings, pool, uses_kernels, info)
    # The speculator drafts for no span that the guides make jump, and must read the whole result.
    features += adapters, store.fetcher if store else None, pool.media, states, speculator, mover
    drafting = speculator and speculator.drafter.backend
    sketch = adapters.sites.targets.sketch_tables if adapters else None
    backends, buffers = (runner.backend, drafting), (runner, drafting)
    keeper = Keeper(settings, built, info, offer, backends, buffers, after_update=sketch)
    followers = Followers(team.replica) if team.replica.handle and not team.replica.rank else None
    return Engine(runner, info, pool.capacity, keeper, [*filter(None, features)], followers)


def _make_pool(
    settings: Settings,
    scope: Scope,
    dtype: torch.dtype,
    drafts: int,
    adapters: Adapters | None,
    store: Store | None,
) -> tuple[Pool, StatePool]:
    team, device = scope.team, scope.weights.device
    capacity = decoder_capacity(settings, scope, dtype)
    capacity.max_drafts = drafts
    if adapters:
        capacity.num_adapter_slots, capacity.num_host_adapters = adapters.sites.slots, adapters.most
    states = allocate(scope.caches, capacity, device, dtype, _uses_kernels(settings, device))
    pool = Pool(
        *(scope.caches, capacity, scope.context, device, dtype, team),
        Vocabulary(team.replica, scope.config.vocab_size) if team.replica.handle else None,
        adapters=adapters.sites if adapters else None,
        media=make_inlay(store, scope, capacity) if store else None,
        deterministic=settings.enable_deterministic_inference,
    )
    return pool, states


def _log_memory(info: ModelInfo, scope: Scope, model: Model, capacity: Capacity) -> None:
    if name := scope.quantization.name:
        sizes = (size / 2**30 for size in matrix_bytes(model))
        log.info("%s: %.2f GiB of matrices are packed, and %.2f GiB are not", name, *sizes)
    held = sum(cache.tensor.nbytes for cache in scope.caches)
    log.info(
        "%s in %s on %s, with %s (%.2f GiB)",
        *(info.architecture, info.dtype, info.device),
        *(summarize(capacity, scope.caches), held / 2**30),
    )


def _make_runner(settings: Settings, built: Built, model: Model, pool: Pool) -> Runner:
    uses_kernels = _uses_kernels(settings, pool.device)
    slots, vocabulary = pool.capacity.num_slots, built.scope.config.vocab_size
    backend = _backend(settings, uses_kernels, model, pool)
    if pool.deterministic and not uses_kernels:
        try_cuts(backend, pool, vocabulary)
    if settings.debug_tensor_dump_output_folder:
        backend = DumpingBackend(backend, model, slots, not built.head, settings)
    if built.head:
        return Pooler(backend, built.head, slots, pool.deterministic)
    return Generator(backend, slots, vocabulary, pool.device, pool.deterministic)


def _backend(settings: Settings, uses_kernels: bool, model: Model, pool: Pool) -> Backend:
    if not uses_kernels:
        with phase("prepare weights"):
            return PlainBackend(model, pool)
    from radixmesh.services.worker.backends.fused import FusedBackend

    eager = settings.disable_cuda_graph or settings.debug_tensor_dump_output_folder
    graph_rows = 0 if eager or not model.capturable else settings.cuda_graph_max_bs or math.inf
    with phase("compile kernels and capture graphs"):
        return FusedBackend(model, pool, graph_rows)


def _check_encoder(settings: Settings) -> None:
    for flag, given in {
        "--attention-backend triton": settings.attention_backend == "triton",
        "--cuda-graph-max-bs": settings.cuda_graph_max_bs,
        "--disaggregation-mode": settings.disaggregation_mode != "null",
        "--enable-hierarchical-cache": settings.enable_hierarchical_cache,
        "--max-total-tokens": settings.max_total_tokens,
        "--mem-fraction-static": settings.mem_fraction_static,
        "--mm-cache-tokens": settings.mm_cache_tokens,
        "--page-size": settings.page_size,
        "--swa-full-tokens-ratio": settings.swa_full_tokens_ratio,
        "--max-mamba-cache-size": settings.max_mamba_cache_size,
        "--kv-cache-dtype": settings.kv_cache_dtype != "auto",
        "--mamba-ssm-dtype": settings.mamba_ssm_dtype != "auto",
    }.items():
        if given:
            raise StartupError(f"{flag}: an encoder runs in plain torch, and keeps no KV")
    if settings.tp_size > 1:
        raise StartupError("--tp-size: an encoder runs on one device; --dp-size runs several")
    if settings.debug_tensor_dump_output_folder:
        raise StartupError(
            "--debug-tensor-dump-output-folder: only a decoder's steps can be dumped"
        )


def _load_encoder(settings: Settings, built: Built, offer: Offer | None) -> Engine:
    pooling = built.design.pooling
    most_drafts(settings, built)
    assert pooling
    assert built.head
    model, device = cast(Encoder, built.model), built.scope.weights.device
    context = context_length(settings, built.scope.context, pooling)
    capacity = encoder_capacity(settings, context, device)
    info = _describe(settings, built, context)
    log.info("%s in %s on %s", info.architecture, info.dtype, info.device)
    backend = EncoderBackend(model.forward, pooling.mode, device)
    singly = settings.enable_deterministic_inference
    trunk = OneByOne(backend) if singly else backend
    runner = Pooler(trunk, built.head, capacity.num_slots, singly)
    keeper = Keeper(settings, built, info, offer, [trunk], runner)
    return Engine(runner, info, capacity, keeper)


def _describe(settings: Settings, built: Built, context: int) -> ModelInfo:
    config, weights, pooling = built.scope.config, built.scope.weights, built.design.pooling
    info = ModelInfo(
        path=settings.model_path,
        architecture=config.architecture,
        model_type=str(config.raw.get("model_type", "")),
        task=TASK_GENERATE,
        weights_id=weights.identity,
        dtype=str(weights.dtype).removeprefix("torch."),
        device=weights.device.type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        context_length=context,
        end_token_ids=config.end_token_ids,
        default_sampling=config.default_sampling,
    )
    if pooling:
        pooling.describe(info)
    return info


def choose_device(settings: Settings) -> torch.device:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise StartupError("--device cuda: torch finds no GPU")
    return torch.device("cuda" if settings.device != "cpu" and torch.cuda.is_available() else "cpu")


def _uses_kernels(settings: Settings, device: torch.device) -> bool:
    if device.type == "cuda":
        if settings.attention_backend != "torch" and torch.cuda.get_device_capability()[0] < 8:
            raise StartupError("the kernels need an Ampere GPU: use --attention-backend torch")
        return settings.attention_backend != "torch"
    if settings.attention_backend != "triton":
        return False
    if os.environ.get("TRITON_INTERPRET") != "1" or settings.dtype not in ("float32", "float16"):
        raise StartupError(
            "--attention-backend triton on a CPU is for tests: "
            "it needs TRITON_INTERPRET=1, and --dtype float32 or float16"
        )
    return True


def _dtype(settings: Settings, design: Design, device: torch.device) -> torch.dtype:
    name: str = settings.dtype
    config, packed = design.config, design.family != FALLBACK
    if name == "auto" and not design.causal:
        name = "float16" if device.type == "cuda" else "float32"
    if name == "auto" and device.type == "cpu":
        return fastest_dtype() if packed else torch.float32
    if name == "auto":
        name = "float16" if config.dtype == "float16" else "bfloat16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype
