"""One rank's life: meet the others, load its part, then lead a replica or follow."""

import asyncio
import dataclasses
import logging
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import partial
from typing import TypeVar

from radixmesh import ranks
from radixmesh.arrays import unpack
from radixmesh.links import until_first_ends
from radixmesh.mesh.v1.ranks_pb2 import Relay, Word
from radixmesh.ranks import RankLostError, Seat
from radixmesh.services.worker.dump import feed_file
from radixmesh.services.worker.engine import Engine
from radixmesh.services.worker.faults import FaultError, fault_of
from radixmesh.services.worker.group import Group, Team
from radixmesh.services.worker.loading import load_engine
from radixmesh.services.worker.moving.mover import Mover
from radixmesh.services.worker.moving.peers import follower_port
from radixmesh.services.worker.ranks import joining
from radixmesh.services.worker.ranks.leader import LOSS_SECONDS, Leader
from radixmesh.services.worker.ranks.lockstep import Lockstep, forward
from radixmesh.services.worker.ranks.meeting import Meeting
from radixmesh.services.worker.ranks.relay import receive
from radixmesh.services.worker.weights.replicas.seed import offering
from radixmesh.settings import Settings, host_and_port
from radixmesh.startup import freeze_heap, phase

log = logging.getLogger(__name__)

T = TypeVar("T")


async def serve(settings: Settings, thread: ThreadPoolExecutor) -> None:
    seat, greeting = Seat.of(settings), Word()
    joining.take_device(settings, seat)
    await asyncio.wrap_future(thread.submit(joining.take_device, settings, seat))
    meeting = Meeting(seat, settings, joining.facts(settings))
    addresses = settings.worker_address.split(",")
    store = None if seat.rank else joining.open_store(settings, None)
    greeting.store_port = getattr(store, "port", 0)
    if seat.leads and settings.node_rank:
        with joining.open_port(host := joining.own_host(settings)) as probe:
            greeting.address = host_and_port(host, probe.getsockname()[1])
    settings = dataclasses.replace(settings, worker_address=greeting.address or addresses[0])

    async def do(work: Callable[[], T]) -> T:
        """In the engine's thread, for as long as all ranks live."""
        job = asyncio.wrap_future(thread.submit(work))
        try:
            await until_first_ends(job, meeting.watch())
        except RankLostError as error:
            await until_first_ends(meeting.watch(), asyncio.sleep(LOSS_SECONDS))
            log.error("%s", error)  # No rank is known to have gone, so this may be the cause.
            raise
        return job.result()

    place = settings.dist_init_addr or f"unix:{os.environ[ranks.FOLDER]}/meeting"
    async with AsyncExitStack() as stack:
        with phase("meet the other ranks"):
            answer = await stack.enter_async_context(meeting.attend(place, greeting))
            store = store or await do(partial(joining.open_store, settings, answer.store_port))
            team = await do(partial(joining.form_team, settings, seat, store))
            await do(partial(joining.end_with_others, team.world, settings.freeze_timeout))
        engine = await do(partial(load, settings, team))
        if path := settings.debug_tensor_dump_input_file:
            return await do(partial(_dump, engine, team.world, path))
        await stack.enter_async_context(offering(settings, seat.rank, lambda: engine.keeper.offer))
        if not seat.leads:
            await stack.enter_async_context(follower_port(settings, engine.feature(Mover)))
            freeze_heap()
            return await do(partial(follow, receive(team.replica), engine))
        for rank, far in meeting.addresses.items():
            await stack.enter_async_context(forward(addresses[rank // seat.in_replica], far))
        kind = partial(Lockstep, team.votes) if team.across.handle else Leader
        await kind(engine, thread, settings.profile_dir).serve(settings, meeting.watch())


def load(settings: Settings, team: Team) -> Engine:
    engine = load_engine(settings, team)
    team.world.least(0)  # No step may wait for a rank that is still compiling.
    return engine


def follow(relays: Iterable[Relay], engine: Engine) -> None:
    for relay in relays:
        if relay.HasField("holding"):
            engine.hold(relay.holding)
            continue
        jumps = {slot: unpack(tokens).tolist() for slot, tokens in relay.jumps.items()}
        try:
            engine.launch(relay.plan, jumps)
        except Exception as error:
            if not (fault := fault_of(error, relay.plan.step)).out_of_memory:
                raise
            log.warning("out of memory in a step: %s", fault.message)
            raise FaultError(fault) from None
        engine.discard_results()


def _dump(engine: Engine, world: Group, path: str) -> None:
    if engine.followers:
        feed_file(engine, path)
        engine.followers.end()
    else:
        follow(receive(world), engine)
    world.least(0)  # All have written their files.
