"""A real `radixmesh serve` on free ports, for tests."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.ports import free_ports

ROOT = Path(__file__).resolve().parents[2]
RADIXMESH = [sys.executable, "-m", "radixmesh"]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def python_path(*folders):
    """For a mesh's `env`: these folders come before those that this process was given."""
    paths = *folders, os.environ.get("PYTHONPATH", ROOT)
    return {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def wait_until(condition, seconds=30):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return value


def code_of(url):
    """The HTTP status of a GET, or None if nothing answers."""
    try:
        with urllib.request.urlopen(url, timeout=10) as response:
            return response.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code
    except OSError:
        return None


def status_of(url):
    """The gateway's /v1alpha/status, which is empty while that does not answer."""
    with suppress(OSError), urllib.request.urlopen(f"{url}/v1alpha/status", timeout=5) as response:
        return json.load(response)
    return {"members": [], "replicas": [], "store_error": ""}


class Mesh:
    """`with Mesh(model, *flags) as mesh` waits until it is ready, and stops it afterwards.

    `env` adds environment variables. With `wait=False` the block begins at once.
    """

    def __init__(self, model, *flags, env=None, wait=True, ready_seconds=240):
        self.port, self.grpc_port = free_ports(2)
        self.url = f"http://127.0.0.1:{self.port}"
        self.grpc_address = f"127.0.0.1:{self.grpc_port}"
        ports = ["--port", self.port, "--grpc-port", self.grpc_port]
        self._command = [*RADIXMESH, "serve", *map(str, [model, *ports, *flags])]
        self._env = {**os.environ, **(env or {})}
        self._wait = wait
        self._ready_seconds = ready_seconds

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, cwd=ROOT, env=self._env, stdout=log, stderr=log
            )
        try:
            if self._wait:
                self.wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.send_signal(signal.SIGINT)  # Wait for no request that a test left open.
        try:
            self.process.wait(15)
        finally:
            self.process.kill()
            self._last_log = self.log()
            self._folder.cleanup()

    def wait_until_ready(self):
        deadline = time.monotonic() + self._ready_seconds
        while "Radixmesh is ready" not in self.log():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the mesh did not start:\n{self.log()}")
            time.sleep(0.05)

    def pids(self):
        """The process id of each running service, by name."""
        found = {}
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess, ValueError):
                command = child.cmdline()
                found[command[command.index("run") + 1]] = child.pid
        return found

    def status(self):
        return status_of(self.url)

    def server_info(self):
        with urllib.request.urlopen(f"{self.url}/server_info") as response:
            return json.load(response)

    def log(self):
        """All that the supervisor and its services have written."""
        return self._log.read_text(errors="replace") if self._log.exists() else self._last_log
