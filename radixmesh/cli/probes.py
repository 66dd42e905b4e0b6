"""A service's HTTP port for its metrics and its probes.

It has threads of its own, so it answers while the service is loading, and when its loop is stuck.
"""

import asyncio
import functools
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any

from radixmesh import metrics, startup
from radixmesh.errors import StartupError
from radixmesh.metrics import Page, process
from radixmesh.settings import REPLICA_SERVICES, Service, Settings

_SUFFIX = ".metrics"
_FETCH_SECONDS = 2 * metrics.PATIENCE_SECONDS
"""The other process may itself be waiting for a peer."""
_FRESH_SECONDS = 1.0
"""However often the gateway is scraped, a worker should not notice."""


class Probes:
    """Under a supervisor, the gateway's page includes those of the others, through sockets."""

    def __init__(self, service: Service, settings: Settings, socket_folder: str | None) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._freeze_seconds = settings.freeze_timeout
        process.labels = {"service": service}
        if service in REPLICA_SERVICES:
            process.labels = {"service": service, "replica": settings.replica or "0"}
        if socket_folder and service == "gateway":
            process.neighbours = _Neighbours(Path(socket_folder)).pages
        elif socket_folder:
            own = getattr(settings, f"{service}_address").split(",")[0]
            path = Path(own.removeprefix("unix:") + _SUFFIX)
            process.labels = _labels_of(path)
            path.unlink(missing_ok=True)
            try:
                self._listen(socket.create_server(str(path), family=socket.AF_UNIX))
            except OSError as error:  # The folder goes when its supervisor dies.
                raise StartupError(f"cannot listen for metrics: {error}") from error
        if address := settings.metrics_address:
            host, _, port = address.rpartition(":")
            family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
            try:
                self._listen(socket.create_server((host.strip("[]"), int(port)), family=family))
            except (OSError, TypeError) as error:
                message = f"cannot listen on {address}: check --metrics-address ({error})"
                raise StartupError(message) from error

    def answer(self, path: str) -> tuple[int, bytes]:
        # Loading may block the loop for minutes.
        loop = self.loop if startup.settled.is_set() else None
        try:
            if path == "/metrics":
                if loop is None:
                    return 200, process.finish(Page(process.labels))
                return 200, self._ask(loop, process.scrape(), _FETCH_SECONDS)
            if path in ("/live", "/ready"):
                ready = loop and self._ask(loop, _is_ready())
                return 200 if ready or path == "/live" else 503, b""
        except TimeoutError:
            return 503, b"the service is frozen\n"
        return 404, b"use /live, /ready or /metrics\n"

    def _ask(
        self, loop: asyncio.AbstractEventLoop, job: Coroutine[Any, Any, Any], seconds: float = 0
    ) -> Any:
        return asyncio.run_coroutine_threadsafe(job, loop).result(self._freeze_seconds + seconds)

    def _listen(self, listener: socket.socket) -> None:
        handler = functools.partial(_Handler, self.answer)
        server = ThreadingTCPServer(("", 0), handler, bind_and_activate=False)
        server.socket.close()
        server.socket, server.daemon_threads = listener, True
        # It is never shut down, so it need not wake to look for that.
        threading.Thread(target=server.serve_forever, args=[86400], daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    timeout = 5

    def __init__(self, answer: Callable[[str], tuple[int, bytes]], *arguments: Any) -> None:
        self._answer = answer
        with suppress(ConnectionError):
            super().__init__(*arguments)

    def do_GET(self) -> None:
        status, body = self._answer(self.path.partition("?")[0].rstrip("/"))
        self.send_response(status)
        self.send_header("Content-Type", metrics.CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


class _Neighbours:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._turn = asyncio.Lock()
        self._pages: list[bytes] = []
        self._fresh_until = 0.0

    async def pages(self) -> list[bytes]:
        async with self._turn:
            if time.monotonic() > self._fresh_until:
                paths = sorted(self._folder.glob(f"*{_SUFFIX}"))
                self._pages = await asyncio.gather(*map(_fetch, paths))
                self._fresh_until = time.monotonic() + _FRESH_SECONDS
        return self._pages


async def _fetch(path: Path) -> bytes:
    with suppress(OSError):
        async with asyncio.timeout(_FETCH_SECONDS):
            reader, writer = await asyncio.open_unix_connection(str(path))
            try:
                writer.write(b"GET /metrics HTTP/1.0\r\n\r\n")
                head, _, body = (await reader.read()).partition(b"\r\n\r\n")
            finally:
                writer.close()
        if head.startswith(b"HTTP/1.0 200") and b"Length: %d" % len(body) in head:
            return body
    metrics.tell_readiness(page := Page(_labels_of(path)), False)
    return bytes(page)


async def _is_ready() -> bool:
    return process.ready


def _labels_of(path: Path) -> dict[str, str]:
    """A socket has its service's name, and then a number."""
    service = path.stem.rstrip("0123456789")
    return {"service": service, "replica": path.stem.removeprefix(service)}
