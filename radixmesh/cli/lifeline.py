"""A supervised service's standard input: a socket to its supervisor.

It carries signs of life and the cause of a failed start, and closes if the supervisor dies.
"""

import asyncio
import ctypes
import os
import shutil
import signal
import socket
import sys
import threading
from contextlib import suppress

from radixmesh import startup

BEAT, EXCUSE = b"\0", b"\1"

_PR_SET_PDEATHSIG = 1
_START_POLL_SECONDS = 0.05


class Lifeline:
    def __init__(self, socket_folder: str) -> None:
        self._socket = socket.socket(fileno=0)
        self._socket_folder = socket_folder
        startup.excuse_silence = lambda: self._send(EXCUSE)
        startup.tell_started = lambda: self._send(BEAT)
        if sys.platform == "linux":
            # Even a stopped process must wake to see its supervisor's death.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT.value)
        threading.Thread(target=self._die_with_supervisor, daemon=True).start()

    async def beat(self, seconds: float) -> None:
        """From the service's own loop, so that a stuck loop is silent."""
        while not startup.settled.is_set():
            await asyncio.sleep(_START_POLL_SECONDS)
        while True:
            self._send(BEAT)
            await asyncio.sleep(seconds)

    def report(self, cause: str) -> None:
        self._send(cause.encode(errors="replace").replace(BEAT, b"")[:4096])

    def _send(self, data: bytes) -> None:
        with suppress(OSError):  # A stopped supervisor must not stop us.
            self._socket.send(data, socket.MSG_DONTWAIT)

    def _die_with_supervisor(self) -> None:
        with suppress(OSError):
            self._socket.recv(1)
        shutil.rmtree(self._socket_folder, ignore_errors=True)
        # The supervisor made this process a group's leader, so its compilers end with it.
        os.killpg(os.getpid(), signal.SIGKILL)
