"""`radixmesh run`: the process around one service."""

import asyncio
import ctypes
import importlib
import logging
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn

import uvloop

from radixmesh.cli import logs
from radixmesh.errors import StartupError
from radixmesh.settings import Service, Settings
from radixmesh.startup import phase

STOP_SECONDS = 2.0
"""How long a service may take to stop. Loading a model blocks its loop for longer."""

_LIFELINE = 0
"""Under a supervisor, standard input is a socket to it: it closes if the supervisor dies, and
carries the cause of a failed start back."""

_PR_SET_PDEATHSIG = 1

log = logging.getLogger(__name__)


def run(service: Service, settings: Settings, socket_folder: str | None) -> NoReturn:
    """Run until SIGINT or SIGTERM. Only a supervisor passes its `socket_folder`."""
    logs.configure(service, settings.log_level)
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: _exit(0))
    if socket_folder:
        if sys.platform == "linux":
            # Even a stopped process must wake to see its supervisor's death.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT.value)
        threading.Thread(target=_die_with_supervisor, args=[socket_folder], daemon=True).start()
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    # OpenMP's threads otherwise spin for milliseconds, on the core that the awaited one needs.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    if service != "worker":
        # NumPy's BLAS starts a spinning thread per core, and only the worker multiplies matrices.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        with phase("imports"):
            module = importlib.import_module(f"radixmesh.services.{service}.main")
        uvloop.run(_until_signal(module.serve, settings))
    except StartupError as error:
        if not socket_folder:
            raise
        os.write(_LIFELINE, str(error).encode(errors="replace")[:4096])
        _exit(1)
    except Exception:
        log.exception("crashed")
        _exit(1)
    _exit(0)


async def _until_signal(
    serve: Callable[[Settings], Coroutine[Any, Any, None]], settings: Settings
) -> None:
    loop = asyncio.get_running_loop()
    serving = loop.create_task(serve(settings))

    # Not the loop's own signal handlers, which would not run while it is blocked.
    def stop(*_: object) -> None:
        deadline = threading.Timer(STOP_SECONDS, _exit, [0])
        deadline.daemon = True
        deadline.start()
        loop.call_soon_threadsafe(serving.cancel)

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, stop)
    with suppress(asyncio.CancelledError):
        await serving


def _die_with_supervisor(socket_folder: str) -> None:
    with suppress(OSError):
        os.read(_LIFELINE, 1)
    shutil.rmtree(socket_folder, ignore_errors=True)
    # The supervisor made this process a group's leader, so its compilers end with it.
    os.killpg(os.getpid(), signal.SIGKILL)


def _exit(status: int) -> NoReturn:
    """Skip the interpreter's shutdown, which waits for threads and unloads torch slowly."""
    with suppress(OSError, RuntimeError):
        sys.stdout.flush()
    os._exit(status)
