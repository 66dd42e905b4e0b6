"""A whole server from encrypted weights in Redis, and a copy of it while it streams."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil
import transformers

from radixmesh.services.worker.loading import load_engine
from tests.families.trial import short_trial
from tests.support.checkpoints import tiny_checkpoint
from tests.support.driving import logprob_error
from tests.support.mesh import Mesh
from tests.support.ports import free_ports
from tests.support.redis_server import RedisServer
from tests.weights.helpers import command, settings_for

SECRET = "a-secret-of-some-length"


def test_from_redis_to_a_server_to_its_copy(tmp_path, key):
    model, [port] = tiny_checkpoint(tmp_path / "model"), free_ports(1)
    address, disk = f"127.0.0.1:{port}", tmp_path / "disk"
    disk.mkdir()
    flags = "--device=cpu", "--dtype=float32", "--context-length=200", "--max-total-tokens=512"
    flags += f"--decryption-key-file={key}", f"--weights-address={address}", "--link-tls"
    variables = {"RADIXMESH_LINK_SECRET": SECRET, "HF_HOME": str(disk), "TMPDIR": str(disk)}
    with RedisServer("--requirepass", "hunter2") as redis:
        url = redis.url.replace("://", "://:hunter2@") + "/tiny"
        command("encrypt", model, url, "--key-file", key)
        with Mesh(url, "--load-format=remote", *flags, env=variables) as mesh:
            redis.stop()

            def ask(path, **body):
                data = json.dumps(body).encode() if body else None
                request = urllib.request.Request(
                    mesh.url + path, data, {"Content-Type": "application/json"}
                )
                with urllib.request.urlopen(request, timeout=60) as response:
                    return response.read().decode()

            sampling = {"temperature": 0, "max_new_tokens": 150, "ignore_eos": True}
            body = {"text": "Hello", "sampling_params": sampling}
            own = {"link_secret": SECRET, "link_tls": True, "seed_instance_address": address}
            with ThreadPoolExecutor(1) as thread:
                during = thread.submit(ask, "/generate", **body)
                copy = load_engine(
                    settings_for(model, load_format="remote_instance", device="cpu", **own)
                )
            assert (
                json.loads(during.result())["text"] == json.loads(ask("/generate", **body))["text"]
            )
            assert f'weights="{copy.info.weights_id}"' in ask("/metrics")
            commands = [psutil.Process(pid).cmdline() for pid in mesh.pids().values()]
            shown = ask("/v1/models") + ask("/get_server_info") + mesh.log() + str(commands)
            assert f"{redis.url}/tiny" in shown
            assert "hunter2" not in shown
            written = {
                path.suffix
                for path in disk.rglob("*")
                if path.is_file() and path.stat().st_size > 100_000 and path.stem != "members"
            }
            assert written == {".json"}
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    assert logprob_error(reference, short_trial(copy)) < 5e-4
