"""Multi-turn chats on two replicas, against one replica with both their caches.

Run it as `python -m benchmarks.chats`. It needs no model, and its figures are counts, not times.
"""

import asyncio
import random
import statistics
import urllib.request
from typing import Any

from radixmesh.client import AsyncClient
from tests.support.mesh import ROOT, Mesh

POOL_TOKENS = 32_768
"""Of both replicas together."""
TURNS = 6
CASES = [
    # chats, chats that are open at a time, of which so many wait for an answer, system prompt
    (16, 4, 1, 512),
    (64, 16, 16, 0),
    (64, 16, 16, 512),
    (64, 64, 32, 512),  # More than the caches hold.
]


async def hit_rate(mesh: Mesh, chats: int, at_once: int, asking: int, system_tokens: int) -> float:
    seats, turns = asyncio.Semaphore(at_once), asyncio.Semaphore(asking)
    cached = prompts = 0

    async def chat(rng: random.Random) -> None:
        nonlocal cached, prompts
        history = [7] * system_tokens
        async with seats:
            for _ in range(TURNS):
                history += rng.choices(range(10, 10_000), k=rng.randint(32, 160))
                async with turns:
                    length = rng.randint(8, 32)
                    result = await client.generate(history, max_tokens=length, ignore_eos=True)
                cached, prompts = cached + result.usage.cached, prompts + result.usage.prompt
                history += result.token_ids

    async with AsyncClient(mesh.grpc_address) as client:
        await asyncio.gather(*(chat(random.Random(seed)) for seed in range(chats)))
    return cached / prompts


def counters(mesh: Mesh) -> Any:
    urllib.request.urlopen(f"{mesh.url}/flush_cache?timeout=10").close()
    return mesh.server_info()["internal_states"]


def serve(replicas: int) -> Mesh:
    sizes = "--dp-size", replicas, "--max-total-tokens", POOL_TOKENS // replicas
    model = ROOT / "benchmarks/shapes/tiny", "--load-format=dummy", "--device=cpu"
    return Mesh(*model, *sizes, env={"OMP_NUM_THREADS": "1"})


def main() -> None:
    print("chats  open  asking  system   hits: one cache  two replicas   busiest/mean: fed  output")
    with serve(1) as one, serve(2) as two:
        for case in CASES:
            counters(one)
            before = counters(two)
            rates = [asyncio.run(hit_rate(mesh, *case)) for mesh in (one, two)]
            after, skews = counters(two), []
            for name in "fed_tokens", "generated_tokens":
                loads = [b[name] - a[name] for a, b in zip(before, after, strict=True)]
                skews.append(max(loads) / statistics.mean(loads))
            row = "{:5}{:6}{:8}{:8}{:18.1%}{:14.1%}{:20.2f}{:8.2f}"
            print(row.format(*case, *rates, *skews), flush=True)


if __name__ == "__main__":
    main()
