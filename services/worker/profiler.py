"""Profiles of the worker's steps, by torch's profiler.

Starting and stopping it hold the interpreter's lock for seconds, so no heartbeat leaves. The worker
announces that silence, and then blocks its loop, so that no step is launched or watched meanwhile.
"""

import asyncio
import gzip
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from radixmesh import members, startup
from radixmesh.links import PROFILE_SECONDS, PROFILE_STEPS, Outbox
from radixmesh.mesh.v1 import scheduler_pb2 as pb
from radixmesh.mesh.v1.worker_pb2 import Plan, Results
from radixmesh.services.worker.engine import Engine
from radixmesh.services.worker.watch import unwatched
from radixmesh.store import state_folder

log = logging.getLogger(__name__)

_EAGER_STEPS = 100
"""The default on a CPU, whose steps have ten times as many events."""
_POLL_SECONDS = 0.0002
"""Each look at the device is an event, too."""


class ProfileError(Exception):
    pass


class Profiler:
    def __init__(self, engine: Engine, thread: ThreadPoolExecutor, folder: str | None) -> None:
        self._engine, self._thread = engine, thread
        folder = folder or os.environ.get("SGLANG_TORCH_PROFILER_DIR")
        self._root = Path(folder or state_folder() / "profiles").expanduser()
        self.wanted: pb.Profile | None = None
        """Set until the profile stops. Meanwhile use `launch`, and `follow` each turn."""
        self.refusal = ""
        """Why there can be none."""
        self._path = Path()
        self._steps = 0
        """Recorded so far; negative before the first."""
        self._recording: profile | None = None
        self._turn = asyncio.Lock()
        self._written: asyncio.Task[Path] | None = None

    def launch(self, plan: Plan) -> None:
        self._steps += 1
        with record_function(f"step {plan.step}: {len(plan.spans) // 16} sequences"):
            self._engine.launch(plan)

    async def follow(self, outbox: Outbox[Results]) -> None:
        try:
            async with self._turn:
                if self.wanted and not self._recording and self._steps >= 0:
                    await self._quietly(self._begin, outbox)
                elif self.wanted and self._steps >= self.wanted.num_steps:
                    await self._stop(outbox)
                elif self._engine.backend.asynchronous:
                    time.sleep(_POLL_SECONDS)
        except ProfileError as error:
            log.error("%s", error)

    async def obey(self, command: pb.Command, outbox: Outbox[Results]) -> None:
        def reply(path: object = "", error: object = "") -> None:
            outbox.put(Results(replies=[pb.Reply(id=command.id, path=str(path), error=str(error))]))

        def tell(task: asyncio.Task[Path]) -> None:
            if error := task.exception():
                return reply(error=f"cannot write the profile: {error}")
            reply(task.result())

        try:
            async with self._turn:
                if command.kind == pb.COMMAND_KIND_START_PROFILE:
                    await self._start(command.profile, outbox)
                    return reply(self._path)
                if self._recording:
                    await self._stop(outbox)
            if self.wanted:
                self.wanted = None
                raise ProfileError("the profile had not reached its start_step, so it has no file")
            written, self._written = self._written, None
            if not written:
                raise ProfileError("no profile has been started")
            written.add_done_callback(tell)
        except ProfileError as error:
            reply(error=error)

    async def _start(self, wanted: pb.Profile, outbox: Outbox[Results]) -> None:
        if self.wanted or self.refusal:
            raise ProfileError(self.refusal or "a profile is being taken: stop it first")
        on_gpu = self._engine.info.device == "cuda"
        if not ("CPU" in wanted.activities or (on_gpu and "GPU" in wanted.activities)):
            raise ProfileError("activities must hold CPU" + " or GPU" * on_gpu)
        name = f"{members.HOST}-{os.getpid()}-{time.time_ns() // 10**6}.trace.json.gz"
        self._path = self._folder(wanted.output_dir) / "-".join(filter(None, [wanted.prefix, name]))
        wanted.num_steps = wanted.num_steps or (PROFILE_STEPS if on_gpu else _EAGER_STEPS)
        self.wanted, self._steps, self._written = wanted, -wanted.start_step, None
        if not wanted.start_step:
            await self._quietly(self._begin, outbox)

    def _folder(self, given: str) -> Path:
        try:
            folder = (self._root / given).resolve()
            if not folder.is_relative_to(root := self._root.resolve()):
                raise ProfileError(f"output_dir must lie within the --profile-dir, {root}")
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except (OSError, RuntimeError, ValueError) as error:
            raise ProfileError(f"cannot write in the --profile-dir: {error}") from error
        return folder

    async def _stop(self, outbox: Outbox[Results]) -> None:
        await self._quietly(self._end, outbox)
        self._written = asyncio.create_task(asyncio.to_thread(_compress, self._path))

    async def _quietly(self, work: Callable[[], None], outbox: Outbox[Results]) -> None:
        outbox.put(Results(silences=[PROFILE_SECONDS]))
        await outbox.drain()
        startup.excuse_silence()
        try:
            if self._engine.backend.asynchronous:
                with unwatched:
                    work()
            else:  # A profile has the operations of the thread that started it.
                self._thread.submit(work).result()
        except Exception as error:
            self.wanted = self._recording = None
            raise ProfileError(f"the profiler failed: {error}") from error
        finally:
            outbox.put(Results(silences=[0]))

    def _begin(self) -> None:
        wanted = self.wanted
        assert wanted
        kinds = [ProfilerActivity.CPU] * ("CPU" in wanted.activities)
        if self._engine.info.device == "cuda" and "GPU" in wanted.activities:
            kinds.append(ProfilerActivity.CUDA)
        self._recording = profile(
            activities=kinds,
            with_stack=wanted.with_stack,
            record_shapes=wanted.record_shapes,
            profile_memory="MEM" in wanted.activities,
        )
        self._recording.start()
        self._steps = 0

    def _end(self) -> None:
        recording, self._recording, self.wanted = self._recording, None, None
        assert recording
        if self._engine.info.device == "cuda":
            torch.cuda.synchronize()
        recording.stop()
        recording.export_chrome_trace(str(self._path.with_suffix("")))


def _compress(path: Path) -> Path:
    """The file appears under its name only once it is whole."""
    plain, part = path.with_suffix(""), path.with_suffix(".part")
    try:
        with plain.open("rb") as source, gzip.open(part, "wb", compresslevel=1) as target:
            shutil.copyfileobj(source, target, 1 << 20)
        part.replace(path)
    finally:
        plain.unlink(missing_ok=True)
        part.unlink(missing_ok=True)
    log.info("wrote a profile to %s", path)
    return path
