"""Which processes `serve` starts, and what each is told."""

import dataclasses
import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from radixmesh import members
from radixmesh.errors import StartupError
from radixmesh.settings import (
    REPLICA_SERVICES,
    Service,
    Settings,
    host_and_port,
)


class Place(NamedTuple):
    service: Service
    replica: str
    address: str
    settings: Settings
    environment: Mapping[str, str]

    def __str__(self) -> str:
        several = self.replica and self.settings.dp_size > 1
        return f"{self.service} of replica {self.replica}" if several else self.service


def places(settings: Settings, folder: str, environment: Mapping[str, str]) -> Iterator[Place]:
    """In the order in which to start them: a worker takes longest."""

    def socket(service: Service, number: int) -> str:
        return f"unix:{folder}/{service}{number}"

    # Only the gateway looks at Redis: the supervisor holds everyone's leases.
    plain = dataclasses.replace(settings, metrics_address=None, redis_url=None, redis_password=None)
    # Other servers may share that Redis, so there a name tells whose replica it is.
    owner = f"{members.HOST}:{settings.port}/" if settings.redis_url else ""
    for number, share in enumerate(_shares(settings, environment)):
        sockets: dict[str, Any] = {
            f"{one}_address": socket(one, number) for one in REPLICA_SERVICES
        }
        own = dataclasses.replace(plain, **sockets)
        for service in REPLICA_SERVICES:
            its = {**environment, **share} if service == "worker" else environment
            yield Place(service, f"{owner}{number}", socket(service, number), own, its)
    tokenizers = [socket("tokenizer", number) for number in range(settings.tokenizer_worker_num)]
    for address in tokenizers:
        own = dataclasses.replace(plain, tokenizer_address=address)
        yield Place("tokenizer", "", address, own, environment)
    own = dataclasses.replace(
        settings,
        tokenizer_address=",".join(tokenizers),
        detokenizer_address=",".join(socket("detokenizer", at) for at in range(settings.dp_size)),
    )
    yield Place("gateway", "", host_and_port(settings.host, settings.grpc_port), own, environment)


def _shares(settings: Settings, environment: Mapping[str, str]) -> list[dict[str, str]]:
    """For each worker, the variables that give it a GPU of its own, or its share of the cores."""
    count = settings.dp_size
    if count == 1:
        return [{}]
    if settings.device == "cpu" or not (gpus := _gpus(environment)):
        cores = psutil.cpu_count(logical=False) or 1
        if hasattr(os, "sched_getaffinity"):
            cores = min(cores, len(os.sched_getaffinity(0)))
        threads = environment.get("OMP_NUM_THREADS") or str(max(cores // count, 1))
        return [{"OMP_NUM_THREADS": threads}] * count
    if len(gpus) < count:
        raise StartupError(
            f"--dp-size {count} needs as many GPUs, and there are {len(gpus)}. To share one, "
            "repeat it as in CUDA_VISIBLE_DEVICES=0,0 and set --max-total-tokens"
        )
    return [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus[:count]]


def _gpus(environment: Mapping[str, str]) -> list[str]:
    """Asking torch would take seconds."""
    if (visible := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [] if visible.strip() in ("", "-1") else visible.replace(",", " ").split()
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.check_output(query, env=environment, text=True, timeout=30).split()
    return []
