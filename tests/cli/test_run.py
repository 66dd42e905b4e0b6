import subprocess

from tests.support.mesh import RADIXMESH, ROOT, code_of, wait_until
from tests.support.ports import free_ports


def probe(port, path):
    return code_of(f"http://127.0.0.1:{port}{path}")


def test_five_services_started_by_hand_make_a_mesh(radixmesh, tinier):
    port, grpc_port, *others = free_ports(11)
    others, probes = others[:4], others[4:]
    names = ["tokenizer", "detokenizer", "scheduler", "worker"]
    at = {name: f"--{name}-address=127.0.0.1:{p}" for name, p in zip(names, others, strict=True)}
    public = [f"--port={port}", f"--grpc-port={grpc_port}"]
    commands = [
        ["gateway", *public, at["tokenizer"], at["detokenizer"]],
        ["tokenizer", tinier, at["tokenizer"]],
        ["detokenizer", tinier, at["detokenizer"], at["scheduler"]],
        ["scheduler", at["scheduler"], at["worker"]],
        ["worker", tinier, at["worker"]],
    ]
    processes = [
        subprocess.Popen([*RADIXMESH, "run", *each, f"--metrics-address=127.0.0.1:{own}"], cwd=ROOT)
        for each, own in zip(commands, probes, strict=True)
    ]
    try:
        # The worker is still importing torch.
        assert wait_until(lambda: probe(probes[4], "/live")) == 200
        assert [probe(probes[4], path) for path in ("/ready", "/metrics", "/")] == [503, 200, 404]
        url = f"http://127.0.0.1:{port}"
        wait_until(lambda: probe(port, "/health") == 200, 120)
        result = radixmesh("chat", "--url", url, "--max-tokens", 4, "--temperature", 0, input="Hi")
        assert (result.returncode, result.stderr) == (0, "")
        assert result.stdout.strip()

        for path in "/live", "/ready", "/metrics":
            assert [probe(own, path) for own in probes] == [200] * 5

        busy = radixmesh("run", "scheduler", f"--metrics-address=127.0.0.1:{probes[3]}")
        assert busy.returncode == 1
        assert "check --metrics-address" in busy.stderr

        second = radixmesh("run", *commands[3])
        assert second.returncode == 1
        assert second.stderr.splitlines()[-1].startswith("radixmesh: error: cannot listen on")

        processes[4].terminate()
        wait_until(lambda: [probe(probes[at], "/ready") for at in (0, 3)] == [503, 503])
        assert [probe(own, "/live") for own in probes[:4]] == [200] * 4

        for process in processes[:4]:
            process.terminate()
        assert [process.wait(15) for process in processes] == [0] * 5
    finally:
        for process in processes:
            process.kill()
