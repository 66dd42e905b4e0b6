import subprocess
from contextlib import ExitStack, closing

import psutil
import pytest

from tests.clients.conftest import connect  # noqa: F401
from tests.gateway.front import health
from tests.support.mesh import RADIXMESH, ROOT, Mesh, wait_until
from tests.support.ports import free_ports

SLOTS, QUEUE = 16, 8


class Gateway:
    """A further gateway of a mesh, which a test may kill."""

    def __init__(self, mesh, folder, *flags):
        self.port, grpc_port = free_ports(2)
        self.url, self.address = f"http://127.0.0.1:{self.port}", f"127.0.0.1:{grpc_port}"
        first = psutil.Process(mesh.pids()["gateway"]).cmdline()
        links = [word for word in first if "tokenizer-address=" in word]
        ports = f"--port={self.port}", f"--grpc-port={grpc_port}"
        self._command = [*RADIXMESH, "run", "gateway", *links, *ports, *map(str, flags)]
        self._log = folder / f"{self.port}.log"
        self.process = None

    def start(self):
        if not self.process or self.process.poll() is not None:
            with self._log.open("ab") as log:
                self.process = subprocess.Popen(self._command, cwd=ROOT, stdout=log, stderr=log)

    def log(self):
        return self._log.read_text()

    def ready(self):
        self.start()
        wait_until(lambda: health(self.url) == 200, 60)
        return self

    def close(self):
        if self.process:
            self.process.kill()
            self.process.wait()


@pytest.fixture(scope="package")
def tiny_mesh(tmp_path_factory):
    """In float32. Its template prints the time, so that no two renderings are alike."""
    from tests.support.checkpoints import tiny_checkpoint

    folder = tiny_checkpoint(tmp_path_factory.mktemp("tiny"))
    template = folder / "clock.jinja"
    template.write_text("<|im_start|>{{ strftime_now('%F %T.%f') }} {{ messages[0].content }}")
    flags = "--device", "cpu", "--dtype", "float32", "--chat-template", template
    sizes = "--max-running-requests", SLOTS, "--max-queued-requests", QUEUE
    with Mesh(folder, *flags, *sizes, "--chunked-prefill-size", 32) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def add_gateway(tiny_mesh, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateways")
    with ExitStack() as stack:
        yield lambda *flags: stack.enter_context(closing(Gateway(tiny_mesh, folder, *flags)))
