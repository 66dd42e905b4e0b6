"""`radixmesh serve`: start one process per service, and keep them running."""

import dataclasses
import errno
import http.client
import json
import logging
import os
import queue
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from radixmesh import checkpoint
from radixmesh.cli import flags, logs
from radixmesh.cli.children import Child
from radixmesh.errors import StartupError
from radixmesh.settings import SERVICES, Service, Settings
from radixmesh.startup import phase

_PROBE_SECONDS = 0.1
_PROGRESS_SECONDS = 10.0
_STOP_SECONDS = 3.0
_MAX_RESTART_DELAY = 10.0
_STEADY_SECONDS = 30.0
"""A service that ran this long is restarted at once; one that keeps dying waits ever longer."""

log = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    """Serve until SIGINT, SIGTERM or SIGHUP."""
    began = time.monotonic()
    logs.configure("serve", settings.log_level)
    # There is nothing to clean up yet, and an exception would wait for the download's threads.
    _on_stop_signals(lambda *_: os._exit(0))
    _check_port(settings.host, settings.port, "--port")
    _check_port(settings.host, settings.grpc_port, "--grpc-port")
    with phase("find the model"):
        located = _locate(settings)
    # A socket's path holds about 100 bytes, which a long TMPDIR would use up.
    parent = None if len(os.fsencode(tempfile.gettempdir())) < 60 else "/tmp"
    with (
        tempfile.TemporaryDirectory(prefix="radixmesh-", dir=parent) as folder,
        closing(Supervisor(settings, folder, located)) as supervisor,
    ):
        _on_stop_signals(lambda *_: supervisor.ask_to_stop())
        if supervisor.start():
            _announce(settings, time.monotonic() - began)
            supervisor.keep_running()


class Supervisor:
    def __init__(self, settings: Settings, socket_folder: str, located: dict[str, str]) -> None:
        addresses: dict[str, Any] = {
            f"{service}_address": f"unix:{socket_folder}/{service}"
            for service in SERVICES
            if service != "gateway"
        }
        self._settings = dataclasses.replace(settings, **addresses)
        self._socket_folder = socket_folder
        self._environment = {**os.environ, checkpoint.LOCATED: json.dumps(located)}
        self._children: dict[Service, Child] = {}
        self._ready = False
        # A child that ended, or None to stop. Only this queue is safe in a signal handler.
        self._events: queue.SimpleQueue[Child | None] = queue.SimpleQueue()

    def ask_to_stop(self) -> None:
        self._events.put(None)

    def start(self) -> bool:
        """Start every service and wait for the mesh. False if asked to stop first."""
        # The worker takes longest, so it goes first.
        for service in sorted(SERVICES, key=lambda service: service != "worker"):
            self._launch(service)
        began = reported = time.monotonic()
        while not self._ready:
            with suppress(queue.Empty):
                if (child := self._events.get(timeout=_PROBE_SECONDS)) is None:
                    return False
                raise StartupError(f"the {child.service} did not start: {child.cause}")
            if (now := time.monotonic()) - reported >= _PROGRESS_SECONDS:
                log.info("still starting after %.0f s", now - began)
                reported = now
            self._ready = _is_healthy(self._settings) and self._events.empty()
        return True

    def keep_running(self) -> None:
        """Restart each service that ends, until asked to stop."""
        delays = dict.fromkeys(SERVICES, 0.0)
        due: dict[Service, float] = {}
        while True:
            for service in [service for service, at in due.items() if at <= time.monotonic()]:
                del due[service]
                self._launch(service)
            wait = max(min(due.values()) - time.monotonic(), 0) if due else None
            with suppress(queue.Empty):
                if (child := self._events.get(timeout=wait)) is None:
                    return
                steady = time.monotonic() - child.began >= _STEADY_SECONDS
                delay = 0.0 if steady else delays[child.service]
                log.warning("restarting the %s in %.1f s: %s", child.service, delay, child.cause)
                due[child.service] = time.monotonic() + delay
                delays[child.service] = min(2 * delay or 0.1, _MAX_RESTART_DELAY)

    def close(self) -> None:
        """End every service, and wait until all are gone."""
        children = self._children.values()
        if self._ready:
            log.info("stopping")
            deadline = time.monotonic() + _STOP_SECONDS
            for child in children:
                child.send(signal.SIGTERM)
            for child in children:
                child.join(max(deadline - time.monotonic(), 0))
        for child in children:
            child.send(signal.SIGKILL)
        for child in children:
            child.join()

    def _launch(self, service: Service) -> None:
        arguments = flags.write_settings(self._settings, service)
        arguments.append(f"--supervised={self._socket_folder}")
        self._children[service] = Child(service, arguments, self._environment, self._events.put)


def _on_stop_signals(handler: Callable[..., None]) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, handler)


def _check_port(host: str, port: int, flag: str) -> None:
    """Fail before the download, and never take another server's /health for our own."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise StartupError(f"port {port} is in use: choose another with {flag}") from error
        raise StartupError(
            f"cannot listen on {host} port {port}: check --host and {flag} ({error})"
        ) from error


def _locate(settings: Settings) -> dict[str, str]:
    """Download the small files once. The worker fetches weights, if it supports the model."""
    model = checkpoint.locate(settings.model_path, settings.revision, weights=False)
    checkpoint.read_json(model / "config.json")
    located = {settings.model_path: str(model)}
    if (name := settings.tokenizer_path) and name not in located:
        located[name] = str(checkpoint.locate(name, None, weights=False))
    return located


def _reachable(host: str) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def _is_healthy(settings: Settings) -> bool:
    connection = http.client.HTTPConnection(_reachable(settings.host), settings.port, timeout=1)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def _announce(settings: Settings, seconds: float) -> None:
    host = _reachable(settings.host)
    host = f"[{host}]" if ":" in host else host
    url = f"http://{host}:{settings.port}"
    print(
        f"Radixmesh is ready after {seconds:.1f} s, serving {settings.model_path}\n"
        f"  HTTP  {url}\n"
        f"  gRPC  {host}:{settings.grpc_port}\n"
        f"  Chat  radixmesh chat --url {url}",
        flush=True,
    )
