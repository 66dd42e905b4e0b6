"""What the tests of weights share."""

import json
import re
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

import pytest
import torch
from safetensors.torch import load_file

from radixmesh.cli.main import main
from radixmesh.errors import StartupError
from radixmesh.services.worker.loading import read_model
from radixmesh.services.worker.tensors import tensors_of
from radixmesh.services.worker.weights.sharding import lone_team
from radixmesh.settings import Settings
from tests.families.trial import SIZES


def command(*words):
    with mock.patch.object(sys, "argv", ["radixmesh", *map(str, words)]):
        main()


def settings_for(place, **flags):
    return Settings(str(place), **({"dtype": "float32"} | SIZES | flags))


def read(place, rank=0, **flags):
    """A rank's model, with no other rank running."""
    settings = settings_for(place, **flags)
    return read_model(settings, lone_team(settings, rank))


def assert_same(ours, theirs):
    """To the last bit."""
    assert ours.scope.weights.identity == theirs.scope.weights.identity
    first, second = (tensors_of([each.model, each.head]) for each in (ours, theirs))
    assert first.keys() == second.keys()
    assert len(first) > 8
    for path, tensor in first.items():
        assert type(tensor) is type(second[path]), path
        torch.testing.assert_close(tensor.double(), second[path].double(), rtol=0, atol=0, msg=path)


def refusal(place, rank=0, **flags):
    with pytest.raises(StartupError) as raised:
        read(place, rank, **flags)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def to_pickles(folder, names, rename=str, **options):
    tensors = {rename(k): v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    places = {key: names[at % len(names)] for at, key in enumerate(tensors)}
    for name in names:
        own = {key: tensors[key] for key in tensors if places[key] == name}
        torch.save(own, folder / name, **options)
    if len(names) > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        path = server.folder / unquote(url.path).lstrip("/")
        if (self.headers["Authorization"], url.query) != server.login:
            return self.send_error(401)
        if not path.is_file():
            return self.send_error(server.lacking)
        data, asked = path.read_bytes(), re.findall(r"\d+", self.headers["Range"])
        first, last = map(int, asked) if server.ranges else (0, len(data) - 1)
        self.send_response(206 if server.ranges else 200)
        if server.ranges:
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
        self.send_header("ETag", str(path.stat().st_mtime_ns))
        self.send_header("Content-Length", str(last + 1 - first))
        self.end_headers()
        server.sent += last + 1 - first
        self.wfile.write(server.spoil(data[first : last + 1]))

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64
    sent, ranges, login, lacking = 0, True, (None, ""), 404

    def spoil(self, body):
        return body

    def handle_error(self, *_):
        """A client may leave early."""


@contextmanager
def web_server(folder):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.url = folder, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
