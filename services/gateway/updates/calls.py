"""An operator's calls, for every protocol. Each waits for its effect, which goes on without it."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import get_args, get_type_hints

from radixmesh import links
from radixmesh.mesh.v1.scheduler_pb2 import COMMAND_KIND_CHECK_WEIGHTS, COMMAND_KIND_STATS
from radixmesh.mesh.v1.weights_pb2 import Files, Holding, Version, WantedWeights
from radixmesh.remote import shown
from radixmesh.services.gateway.errors import ApiError, Reason, invalid
from radixmesh.services.gateway.fleet import Fleet
from radixmesh.services.gateway.replica import Replica
from radixmesh.services.gateway.updates.follower import POLL_SECONDS, Follower
from radixmesh.settings import Settings
from radixmesh.v1alpha import admin_pb2 as pb

_TAGS = "kv_cache", "weights"
_MODES = "abort", "retract", "in_place"
_FORMATS = get_args(get_type_hints(Settings)["load_format"])
_PATH_CHARACTERS, _VERSION_CHARACTERS, _MOST_PATCHES = 1024, 128, 1024
_PAUSE_SECONDS = 8
_OVERTAKEN = "it failed, or another update has already replaced it: see the workers' logs"


class Updates:
    def __init__(self, follower: Follower, fleet: Fleet, settings: Settings) -> None:
        self._follower, self._fleet = follower, fleet
        self._notice_seconds = 2 * follower.tick_seconds if settings.redis_url else 0
        """Until other gateways have read a change."""
        self._turn = asyncio.Lock()

    def state(self) -> pb.Weights:
        wanted, weights = self._follower.wanted, self._current()
        return pb.Weights(
            weight_version=weights.name,
            model_path=shown(weights.checkpoint.path),
            tensor_paths=[patch.path for patch in weights.patches],
            updating_to=wanted.next.name,
            paused=wanted.paused,
            released=wanted.released,
            held_sequences=self._fleet.parked,
        )

    async def update(self, request: pb.UpdateWeightsRequest) -> pb.Weights:
        _check(request)
        async with self._turn:
            return await self._update(request)

    async def _update(self, request: pb.UpdateWeightsRequest) -> pb.Weights:
        follower = self._follower
        await self._until(lambda: not follower.wanted.HasField("next"))
        before = self._current()
        version = await self._examine(_next_version(request, before))

        def begin(wanted: WantedWeights) -> None:
            self._pin(wanted)
            if wanted.HasField("next") or wanted.weights.id != before.id:
                raise ApiError(Reason.BUSY, "another update came in between: try again")
            wanted.next.CopyFrom(version)
            wanted.error, wanted.pause_after = "", request.keep_pause
            wanted.aborts += request.abort_all_requests

        await follower.change(begin)
        await self._until(lambda: follower.wanted.next != version)
        # Another gateway may have begun the next update, which clears the error.
        held = follower.wanted.weights
        succeeded = (held.id, held.name) == (version.id, version.name)
        error = "" if succeeded else follower.wanted.error or _OVERTAKEN
        await self._until(lambda: follower.settled or follower.wanted.HasField("next"))
        if error:
            raise ApiError(Reason.UPDATE_FAILED, error)
        return self.state()

    async def pause(self, mode: str) -> pb.Weights:
        if (mode := mode or "abort") not in _MODES:
            raise invalid("mode", f"must be one of {', '.join(_MODES)}")

        def pause(wanted: WantedWeights) -> None:
            wanted.paused = True
            wanted.aborts += mode == "abort"

        await self._follower.change(pause)
        await asyncio.sleep(self._notice_seconds)
        deadline = time.monotonic() + _PAUSE_SECONDS
        while self._follower.wanted.paused and await self._is_busy():
            if time.monotonic() > deadline:
                raise ApiError(Reason.BUSY, "a gateway that does not read the store goes on")
            await asyncio.sleep(POLL_SECONDS)
        return self.state()

    async def go_on(self) -> pb.Weights:
        def go_on(wanted: WantedWeights) -> None:
            wanted.paused = wanted.pause_after = False

        await self._follower.change(go_on)
        return self.state()

    async def release(self, tags: Sequence[str]) -> pb.Weights:
        chosen = _chosen(tags)
        await self._examine(None)
        return await self._keep_released(lambda tag, was: was or tag in chosen)

    async def resume(self, tags: Sequence[str]) -> pb.Weights:
        chosen = _chosen(tags)
        return await self._keep_released(lambda tag, was: was and tag not in chosen)

    async def _keep_released(self, stays: Callable[[str, bool], bool]) -> pb.Weights:
        def edit(wanted: WantedWeights) -> None:
            wanted.released[:] = [tag for tag in _TAGS if stays(tag, tag in wanted.released)]
            if wanted.released:
                self._pin(wanted)

        await self._follower.change(edit)
        await self._until(lambda: self._follower.settled)
        if errors := self._follower.errors():
            raise ApiError(Reason.UPDATE_FAILED, errors[0])
        await asyncio.sleep(self._notice_seconds)
        return self.state()

    def _replicas(self) -> list[Replica]:
        return list(self._follower.governed()) or self._fleet.linked()

    def _is_pinned(self) -> bool:
        """Whether the record's weights are those of this mesh."""
        linked = any(replica.ready for replica in self._fleet.peers.values())
        return bool(self._follower.governed() or (self._follower.wanted.weights.id and not linked))

    def _current(self) -> Version:
        if self._is_pinned():
            return self._follower.wanted.weights
        return self._fleet.model.info.holding.weights if self._fleet.model else Version()

    def _pin(self, wanted: WantedWeights) -> None:
        """From now on, a worker that starts with other weights must load these."""
        if not self._is_pinned() and (model := self._fleet.model):
            wanted.model_path, wanted.first_id = model.info.path, model.weights_id
            wanted.weights.CopyFrom(model.info.holding.weights)

    async def _examine(self, version: Version | None) -> Version:
        """Most faults show here, while the replicas still serve."""
        kind, holding = COMMAND_KIND_CHECK_WEIGHTS, Holding(weights=version)
        first, *others = await asyncio.gather(
            *(
                each.command(kind, None, links.HOLD_SECONDS, holding=holding)
                for each in self._replicas()
            )
        )
        if error := max(reply.error for reply in (first, *others)):
            raise ApiError(Reason.UPDATE_FAILED, error)
        if any(reply.weights != first.weights for reply in others):
            raise ApiError(Reason.UPDATE_FAILED, "the replicas find different files there")
        if len(first.weights.patches) > _MOST_PATCHES:
            message = f"at most {_MOST_PATCHES} files of tensors may be in use: send more at once"
            raise ApiError(Reason.UPDATE_FAILED, message)
        return first.weights

    async def _is_busy(self) -> bool:
        with suppress(ApiError):
            replies = await self._fleet.command(COMMAND_KIND_STATS)
            return any(reply.stats.running or reply.stats.waiting for reply in replies)
        return False

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await asyncio.sleep(POLL_SECONDS / 5)


def _check(request: pb.UpdateWeightsRequest) -> None:
    if not (request.model_path or request.tensor_paths or request.weight_version):
        raise invalid("model_path", "is needed")
    if request.load_format and not (request.model_path and request.load_format in _FORMATS):
        raise invalid("load_format", f"must be one of {', '.join(_FORMATS)}, with a model_path")
    if len(request.tensor_paths) > _MOST_PATCHES:
        raise invalid("tensor_paths", f"may have {_MOST_PATCHES} entries")
    texts = [("tensor_paths", path, _PATH_CHARACTERS) for path in request.tensor_paths]
    texts += [("model_path", request.model_path, _PATH_CHARACTERS)]
    for name, text, most in *texts, ("weight_version", request.weight_version, _VERSION_CHARACTERS):
        if len(text) > most or not text.isprintable():
            raise invalid(name, f"must be at most {most} printable characters")


def _next_version(request: pb.UpdateWeightsRequest, before: Version) -> Version:
    version = Version()
    if request.model_path:
        version.checkpoint.path = request.model_path
        version.load_format = request.load_format or "auto"
    else:
        version.CopyFrom(before)
    version.patches.extend(Files(path=path) for path in request.tensor_paths)
    if request.model_path or request.tensor_paths:
        version.id = secrets.token_hex(8)
    version.name = request.weight_version or version.id
    return version


def _chosen(tags: Sequence[str]) -> set[str]:
    """Graphs hold the addresses of both kinds, so they go with either and come back with both."""
    if not set(tags) <= {*_TAGS, "cuda_graph"} or set(tags) == {"cuda_graph"}:
        raise invalid("tags", "must hold kv_cache or weights, and besides them only cuda_graph")
    return set(tags or _TAGS)
