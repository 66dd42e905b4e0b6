"""The real gateway, tokenizer and detokenizer, as processes, before an echo scheduler."""

import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.mesh import RADIXMESH, ROOT, code_of, wait_until
from tests.support.ports import free_ports

SERVICES = "gateway", "tokenizer", "detokenizer", "scheduler"


def health(url):
    return code_of(f"{url}/health")


class Front:
    """`model` is a folder; without tokenizer files, it gets a generated tokenizer."""

    def __init__(
        self,
        model,
        *gateway_flags,
        context=4096,
        step_seconds=0.001,
        start=SERVICES,
        tokenizer_flags=(),
    ):
        port, grpc_port = free_ports(2)
        self.url = f"http://127.0.0.1:{port}"
        self.grpc_address = f"127.0.0.1:{grpc_port}"
        self.weights_id = "echo"
        self.processes = {}
        self._model = Path(model)
        self._gateway_flags = ["--port", port, "--grpc-port", grpc_port, *gateway_flags]
        self._scheduler_arguments = [context, step_seconds]
        self._tokenizer_flags = tokenizer_flags
        self._first = start

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        try:
            for service in self._first:
                self.start(service)
            if self._first == SERVICES:
                self.wait_until_ready()
        except BaseException:
            print(self.log())
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for service in list(self.processes):
            self.kill(service)
        self._folder.cleanup()

    def start(self, service):
        with self._log.open("ab") as log:
            command = [*map(str, self._command(service))]
            self.processes[service] = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)

    def kill(self, service, signal_number=signal.SIGKILL):
        process = self.processes.pop(service)
        process.send_signal(signal_number)
        process.wait()

    def wait_until_ready(self):
        def ready():
            assert all(process.poll() is None for process in self.processes.values()), self.log()
            return health(self.url) == 200

        wait_until(ready, 120)

    def log(self):
        return self._log.read_text()

    def _command(self, service):
        def address(name):
            return [f"--{name}-address", f"unix:{self._folder.name}/{name}"]

        if service == "scheduler":
            size = json.loads((self._model / "config.json").read_bytes())["vocab_size"]
            arguments = [address(service)[1], size, *self._scheduler_arguments, self.weights_id]
            return [sys.executable, "-m", "tests.gateway.echo_scheduler", *arguments]
        model = ["--model-path", self._model, "--load-format", "dummy"]
        flags = {
            "gateway": [*self._gateway_flags, *address("tokenizer"), *address("detokenizer")],
            "tokenizer": [*model, *self._tokenizer_flags, *address("tokenizer")],
            "detokenizer": [*model, *address("detokenizer"), *address("scheduler")],
        }
        return [*RADIXMESH, "run", service, *flags[service]]
