import subprocess
import urllib.request
from contextlib import suppress

from tests.support.mesh import RADIXMESH, ROOT, free_ports, wait_until


def is_healthy(url):
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True


def test_five_services_started_by_hand_make_a_mesh(radixmesh, tiny):
    port, grpc_port, *others = free_ports(6)
    names = ["tokenizer", "detokenizer", "scheduler", "worker"]
    at = {name: f"--{name}-address=127.0.0.1:{p}" for name, p in zip(names, others, strict=True)}
    public = [f"--port={port}", f"--grpc-port={grpc_port}"]
    commands = [
        ["gateway", *public, at["tokenizer"], at["detokenizer"]],
        ["tokenizer", tiny, at["tokenizer"]],
        ["detokenizer", tiny, at["detokenizer"], at["scheduler"]],
        ["scheduler", at["scheduler"], at["worker"]],
        ["worker", tiny, at["worker"]],
    ]
    processes = [subprocess.Popen([*RADIXMESH, "run", *each], cwd=ROOT) for each in commands]
    try:
        url = f"http://127.0.0.1:{port}"
        wait_until(lambda: is_healthy(url), 120)
        result = radixmesh("chat", "--url", url, "--max-tokens", 4, "--temperature", 0, input="Hi")
        assert (result.returncode, result.stderr) == (0, "")
        assert result.stdout.strip()

        second = radixmesh("run", *commands[3])
        assert second.returncode == 1
        assert second.stderr.splitlines()[-1].startswith("radixmesh: error: cannot listen on")

        for process in processes:
            process.terminate()
        assert [process.wait(15) for process in processes] == [0] * 5
    finally:
        for process in processes:
            process.kill()
