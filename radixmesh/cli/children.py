"""A service's process, as its supervisor sees it."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from radixmesh.settings import Service


class Child:
    """One run of `radixmesh run SERVICE`, in its own process group, which Ctrl-C does not reach."""

    def __init__(
        self,
        service: Service,
        flags: list[str],
        environment: Mapping[str, str],
        on_end: Callable[["Child"], None],
    ) -> None:
        self.service = service
        self.began = time.monotonic()
        self.cause = ""
        """Why the process ended, once it has."""
        self._lifeline, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                # With -P and our own path, the child imports exactly the code that we did.
                [sys.executable, "-P", "-m", "radixmesh", "run", service, *flags],
                env={**environment, "PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=theirs.fileno(),
                process_group=0,
            )
        self._watcher = threading.Thread(target=self._watch, args=[on_end], daemon=True)
        self._watcher.start()

    def send(self, number: signal.Signals) -> None:
        """Signal the process, unless it has ended."""
        self._process.send_signal(number)

    def join(self, seconds: float | None = None) -> None:
        self._watcher.join(seconds)

    def _watch(self, on_end: Callable[["Child"], None]) -> None:
        status = self._process.wait()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with self._lifeline, suppress(OSError):
            self.cause = self._lifeline.recv(4096, socket.MSG_DONTWAIT).decode(errors="replace")
        self.cause = self.cause or _describe(status)
        on_end(self)


def _describe(status: int) -> str:
    if status == -signal.SIGKILL:
        return "it was killed, perhaps for lack of memory"
    if status < 0:
        return f"it ended on signal {-status} ({signal.strsignal(-status)})"
    return f"it exited with status {status}"
