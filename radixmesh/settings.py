"""Every setting of the mesh, with the flag that sets it and the services that read it."""

from dataclasses import dataclass, field
from typing import Any, Literal

Service = Literal["gateway", "tokenizer", "scheduler", "worker", "detokenizer"]
SERVICES: tuple[Service, ...] = ("gateway", "tokenizer", "scheduler", "worker", "detokenizer")

_MODEL_READERS: tuple[Service, ...] = ("tokenizer", "worker", "detokenizer")


@dataclass(frozen=True)
class Flag:
    help: str
    services: tuple[Service, ...]
    aliases: tuple[str, ...] = ()


def _flag(default: Any, help: str, *services: Service, aliases: tuple[str, ...] = ()) -> Any:
    return field(default=default, metadata={"flag": Flag(help, services, aliases)})


@dataclass(frozen=True)
class Settings:
    """A field `some_name` is the flag `--some-name`. None leaves the choice to the service."""

    model_path: str = _flag("", "hub name or folder", *_MODEL_READERS, aliases=("--model",))
    revision: str | None = _flag(None, "branch, tag or commit on the hub", *_MODEL_READERS)
    tokenizer_path: str | None = _flag(
        None, "hub name or folder of the tokenizer, if not the model's", "tokenizer", "detokenizer"
    )
    load_format: Literal["auto", "safetensors", "dummy"] = _flag(
        "auto", "dummy makes random weights from the config alone", *_MODEL_READERS
    )
    served_model_name: str | None = _flag(None, "the model's name in the APIs", "gateway")
    sampling_defaults: Literal["model", "openai"] = _flag(
        "model", "take unset sampling values from generation_config.json, or not", "gateway"
    )

    host: str = _flag("127.0.0.1", "address of the public ports", "gateway")
    port: int = _flag(30000, "HTTP port", "gateway")
    grpc_port: int = _flag(30001, "gRPC port", "gateway")

    device: Literal["auto", "cuda", "cpu"] = _flag("auto", "auto prefers a GPU", "worker")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = _flag(
        "auto", "auto is the checkpoint's on a GPU, and the fastest on a CPU", "worker"
    )
    context_length: int | None = _flag(
        None, "most tokens of prompt plus output (default: the model's)", "worker"
    )
    mem_fraction_static: float | None = _flag(
        None, "share of the device's memory for weights and KV pool", "worker"
    )
    max_total_tokens: int | None = _flag(None, "size of the KV pool in tokens", "worker")
    page_size: int | None = _flag(
        None, "tokens in a KV page, a power of two (default: 64 on a GPU, 16 on a CPU)", "worker"
    )
    max_running_requests: int | None = _flag(
        None, "most sequences in a step (default: 512 on a GPU, 64 on a CPU)", "worker"
    )
    chunked_prefill_size: int | None = _flag(
        None, "most prompt tokens in a step (default: 8192 on a GPU, 512 on a CPU)", "worker"
    )
    attention_backend: Literal["auto", "triton", "torch"] = _flag(
        "auto", "our Triton kernels (the default on a GPU) or plain torch", "worker"
    )
    disable_cuda_graph: bool = _flag(
        False, "launch each kernel by itself", "worker", aliases=("--disable-decode-cuda-graph",)
    )
    cuda_graph_max_bs: int | None = _flag(
        None,
        "most tokens of a step that runs as a CUDA graph (default: 2048)",
        "worker",
        aliases=("--cuda-graph-max-bs-decode",),
    )
    random_seed: int = _flag(
        0, "seed of dummy weights and of the random policy", "worker", "scheduler"
    )

    schedule_policy: Literal["fcfs", "lpm", "dfs-weight", "lof", "random"] = _flag(
        "fcfs", "order in which waiting requests start", "scheduler"
    )
    radix_eviction_policy: Literal["lru", "lfu"] = _flag(
        "lru", "which cached prefixes go first", "scheduler"
    )
    disable_radix_cache: bool = _flag(False, "reuse no prefix", "scheduler")
    disable_overlap_schedule: bool = _flag(
        False, "wait for each step's result before planning the next", "scheduler"
    )
    max_queued_requests: int = _flag(8192, "most sequences that may wait", "scheduler")

    tokenizer_address: str = _flag(
        "127.0.0.1:30002", "where the tokenizer listens", "tokenizer", "gateway"
    )
    detokenizer_address: str = _flag(
        "127.0.0.1:30003", "where the detokenizer listens", "detokenizer", "gateway"
    )
    scheduler_address: str = _flag(
        "127.0.0.1:30004", "where the scheduler listens", "scheduler", "detokenizer"
    )
    worker_address: str = _flag(
        "127.0.0.1:30005", "where the worker listens", "worker", "scheduler"
    )

    log_level: Literal["debug", "info", "warning", "error"] = _flag(
        "info", "least severe messages to log", *SERVICES
    )
