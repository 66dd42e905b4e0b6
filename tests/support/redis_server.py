"""A real redis-server on a free port, which keeps nothing when it stops."""

import socket
import subprocess

from tests.support.mesh import wait_until
from tests.support.ports import free_ports
from tests.support.programs import need


class RedisServer:
    def __init__(self, *options):
        [self.port] = free_ports(1)
        self.url = f"redis://127.0.0.1:{self.port}"
        own = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._command = [need("redis-server"), *own, *options]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._listens)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        assert self.process.poll() is None, "redis-server did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
