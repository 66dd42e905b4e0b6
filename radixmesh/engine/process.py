"""The `radixmesh serve` behind an Engine."""

import io
import json
import os
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import IO, Any

from radixmesh import remote
from radixmesh.cli.flags import is_switch, spell
from radixmesh.cli.security import from_environment
from radixmesh.errors import CommandError, StartupError
from radixmesh.settings import SECRETS

_HOST = os.path.join(os.path.dirname(__file__), "host.py")
"""Run by its path, so that the supervisor does not import what only the Engine needs."""
_READY = "Radixmesh is ready"
_ERROR = "radixmesh: error: "
_STOP_SECONDS = 10


class ServerProcess:
    """Ready once it is made. It ends with `stop`, or by itself when this process is gone."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        given = {name: value for name, value in flags.items() if value is not None}
        port, grpc_port = _free_ports(2)
        usual = {
            "port": port,
            "grpc_port": grpc_port,
            "log_level": "warning",
            "shutdown_timeout": 0,
        }
        flags, environment = usual | given, dict(os.environ)
        for name in flags.keys() & SECRETS.keys():
            environment[SECRETS[name].variable] = str(flags.pop(name))
            environment.pop(f"{SECRETS[name].variable}_FILE", None)
        for name in "tokenizer_path", "model_path":
            if remote.is_sound(place := str(flags.get(name))):
                flags[name] = remote.hide(place, environment, str(flags.get("model_path")))
        key = _secret("admin_api_key", environment) or _secret("api_key", environment)
        if key is None and "tenants_file" in flags:
            key = environment[SECRETS["api_key"].variable] = secrets.token_urlsafe()
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.url = ""
        self.grpc_address = ""
        self._owner = os.getpid()
        self._settled = threading.Event()
        self._cause = ""
        command = [sys.executable, "-P", _HOST, str(self._owner), "serve"]
        self._process = subprocess.Popen(
            [*command, *_spell(flags)],
            env={
                **environment,
                "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Ctrl-C, or a notebook's interrupt, ends a call and leaves the model loaded.
            start_new_session=True,
        )
        try:
            threading.Thread(target=self._relay, args=[self._process.stdout], daemon=True).start()
            self._settled.wait()
            if not self.grpc_address:
                raise StartupError(self._cause or f"the server ended: {self._process.wait()}")
        except BaseException:
            self.stop()
            raise

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        """Wait until every service is gone. A fork of the owner leaves them alone."""
        if os.getpid() != self._owner:
            return
        self._process.terminate()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()  # The services die with it.
            self._process.wait()

    def _relay(self, pipe: IO[bytes]) -> None:
        """Pass the log to sys.stderr, where a notebook shows it, but for the banner and error."""
        # A progress bar's carriage returns stay as they are.
        with io.TextIOWrapper(pipe, errors="replace", newline="") as output:
            in_banner = False
            for line in output:
                in_banner = line.startswith(_READY) or (in_banner and line.startswith("  "))
                if in_banner:
                    self._read_banner(line)
                elif line.startswith(_ERROR):
                    self._cause = line.removeprefix(_ERROR).strip()
                else:
                    with suppress(AttributeError, OSError, ValueError):
                        sys.stderr.write(line)
        self._settled.set()

    def _read_banner(self, line: str) -> None:
        match line.split():
            case ["HTTP", url]:
                self.url = url
            case ["gRPC", address]:
                self.grpc_address = address
                self._settled.set()


def _secret(name: str, environment: Mapping[str, str]) -> str | None:
    try:
        return from_environment(SECRETS[name], environment)
    except CommandError as error:
        raise StartupError(f"{name}: {error}") from None


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def _spell(flags: Mapping[str, Any]) -> Iterator[str]:
    for name, value in flags.items():
        flag = spell(name)
        if value is False and not is_switch(flag):
            raise StartupError(f"{name} cannot be False: {flag} is no switch of `radixmesh serve`")
        if isinstance(value, bool):
            yield from [flag] * value
        elif isinstance(value, list | tuple):
            yield from [flag, *map(_word, value)] if value else []
        else:
            yield f"{flag}={_word(value)}"


def _word(value: Any) -> str:
    return json.dumps(value, default=os.fspath) if isinstance(value, dict) else str(value)
