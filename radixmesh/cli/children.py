"""A service's process, as its supervisor sees it."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

import psutil

from radixmesh import members
from radixmesh.cli import flags, lifeline, security
from radixmesh.cli.layout import Place
from radixmesh.links import PROFILE_SECONDS

_BUSY_PATIENCE = 2
"""A silent process that uses the processor gets this many times as long."""
_BUSY_WORKER_PATIENCE = 12
"""It may be compiling a kernel, and costs the most to replace."""
_BUSY_SHARE = 0.1
_FAULTS = signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL
_WANTS_TO_RUN = psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP


class Child:
    """One run of `radixmesh run SERVICE`, in its own process group, which Ctrl-C does not reach."""

    def __init__(
        self, place: Place, socket_folder: str, follows_crash: bool, on_change: Callable[[], None]
    ) -> None:
        self.has_started = False
        self.crashed = False
        """Whether it ended by a fault of its own, which a request may have caused."""
        self._place = place
        self._on_change = on_change
        self._cause = b""
        self._silent_seconds = self._used = 0.0
        self._lifeline, theirs = socket.socketpair()
        arguments = flags.write_settings(place.settings, place.service)
        arguments.append(f"--supervised={socket_folder}")
        environment = security.for_child(place.environment, place.settings, place.service)
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        if follows_crash:
            environment["RADIXMESH_FOLLOWS_CRASH"] = "1"
        with theirs:
            self._process = subprocess.Popen(
                # With -P and our own path, the child imports exactly the code that we did.
                [sys.executable, "-P", "-m", "radixmesh", "run", place.service, *arguments],
                env=environment,
                stdin=theirs.fileno(),
                process_group=0,
            )
        self.member = members.describe(
            place.service, self._process.pid, place.address, place.replica
        )
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[str] = self._loop.create_future()
        """Gives the cause."""
        self._loop.add_reader(self._lifeline, self._listen)
        threading.Thread(target=self._wait, daemon=True).start()

    def send(self, number: signal.Signals) -> None:
        """Signal the process, unless it has ended."""
        self._process.send_signal(number)

    async def watch(self) -> str:
        """Wait for its end, and kill it if it freezes. Returns the cause."""
        settings = self._place.settings
        tick, timeout = members.tick_seconds(settings), settings.freeze_timeout
        patience = _BUSY_WORKER_PATIENCE if self._place.service == "worker" else _BUSY_PATIENCE
        while not (await asyncio.wait([self.ended], timeout=tick))[0]:
            # Counted in ticks, so that a pause of the whole machine is nobody's silence.
            self._silent_seconds = silent = self._silent_seconds + tick
            if silent < timeout / 2:
                continue
            status, worked = self._inspect()
            if self.has_started:
                self._become("unresponsive")
                busy = worked > _BUSY_SHARE * tick or status in _WANTS_TO_RUN
                busy &= status != psutil.STATUS_STOPPED
                frozen = silent >= timeout * (patience if busy else 1)
            else:  # Imports and downloads take as long as they take.
                frozen = silent >= timeout and status == psutil.STATUS_STOPPED
            if frozen:
                self._cause = f"it froze for {silent:.1f} s".encode()
                self.send(signal.SIGKILL)
            elif not self.has_started and status != psutil.STATUS_STOPPED:
                self._silent_seconds = 0
        return self.ended.result()

    def _inspect(self) -> tuple[str, float]:
        """Its status, and the processor time that it and its compilers used since the last look."""
        with suppress(psutil.Error):
            process = psutil.Process(self._process.pid)
            used = sum(sum(each.cpu_times()[:4]) for each in (process, *process.children()))
            worked, self._used = used - self._used, used
            return process.status(), worked
        return psutil.STATUS_RUNNING, 0

    def _listen(self) -> None:
        data = b""
        with suppress(OSError):
            data = self._lifeline.recv(1 << 16, socket.MSG_DONTWAIT)
        if not data:
            self._loop.remove_reader(self._lifeline)
        if lifeline.BEAT in data:
            self.has_started, self._silent_seconds = True, 0
            self._become("ready")
        if data.endswith(lifeline.EXCUSE):
            self._silent_seconds = -PROFILE_SECONDS
        self._cause += data.translate(None, lifeline.BEAT + lifeline.EXCUSE)

    def _become(self, state: str) -> None:
        if self.member.state != state:
            self.member.state = state
            self._on_change()

    def _wait(self) -> None:
        status = self._process.wait()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._loop.call_soon_threadsafe(self._end, status)

    def _end(self, status: int) -> None:
        with self._lifeline:
            self._listen()
            self._loop.remove_reader(self._lifeline)
        self.crashed = status > 0 or -status in _FAULTS
        self.ended.set_result(self._cause.decode(errors="replace") or _describe(status))
        self._on_change()


def _describe(status: int) -> str:
    if status == -signal.SIGKILL:
        return "it was killed, perhaps for lack of memory"
    if status < 0:
        return f"it ended on signal {-status} ({signal.strsignal(-status)})"
    return f"it exited with status {status}"
