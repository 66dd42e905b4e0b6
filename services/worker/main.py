"""The worker service: one engine, or a rank of one."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from radixmesh.services.worker.dump import feed_file
from radixmesh.services.worker.link import Worker
from radixmesh.services.worker.loading import load_engine
from radixmesh.services.worker.ranks import main as ranks
from radixmesh.services.worker.weights.replicas.seed import offering
from radixmesh.settings import Settings


async def serve(settings: Settings) -> None:
    # One thread does all synchronous torch work, so that there is one team of OpenMP threads.
    thread = ThreadPoolExecutor(1, "engine")
    if settings.tp_size > 1:
        return await ranks.serve(settings, thread)
    engine = await asyncio.wrap_future(thread.submit(load_engine, settings))
    if path := settings.debug_tensor_dump_input_file:
        return await asyncio.wrap_future(thread.submit(feed_file, engine, path))
    async with offering(settings, 0, lambda: engine.keeper.offer):
        await Worker(engine, thread, settings.profile_dir).serve(settings)
