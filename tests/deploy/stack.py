"""A Compose project as processes. Each container gets a loopback address of its own.

Commands, variables and mounted files are Compose's, with its paths, names and addresses mapped.
"""

import json
import os
import random
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import yaml
from huggingface_hub.constants import HF_HUB_CACHE

from tests.deploy.images import OUTSIDE
from tests.support.mesh import ROOT, wait_until
from tests.support.programs import missing, need, output_of

DEPLOY = ROOT / "deploy"
METRICS_PORT = 30006


def compose(*files, **variables):
    """The project as Compose itself reads it."""
    options = [option for name in files for option in ("--file", DEPLOY / name)]
    command = need("docker-compose"), "--env-file", os.devnull, *options
    return json.loads(output_of(*command, "config", "--format", "json", env=OUTSIDE | variables))


class Stack:
    def __init__(self, images, folder):
        self.images, self.folder = images, folder
        self.containers = []
        self._subnet = f"127.{random.randint(1, 254)}.{random.randint(1, 254)}"
        self._hosts = {}
        try:
            socket.create_server((self.host("gateway"), 0)).close()
        except OSError:
            missing("all of 127.0.0.0/8 on the loopback interface")

    def host(self, name):
        return self._hosts.setdefault(name, f"{self._subnet}.{len(self._hosts) + 1}")

    def create(self, project, service):
        self.containers.append(container := Container(self, project, service))
        # What Docker's DNS would answer.
        for name in {each.service for each in self.containers}:
            hosts = [each.host for each in self.containers if each.service == name]
            targets = [{"targets": [f"{host}:{METRICS_PORT}" for host in hosts]}]
            (self.folder / f"{name}.json").write_text(json.dumps(targets))
        return container

    def wait_until_healthy(self, *containers):
        waiting = list(containers)

        def check():
            for container in containers:
                assert container.process.poll() is None, container.log()
            while waiting and waiting[-1].healthy():
                waiting.pop()
            return not waiting or time.sleep(1)  # Each check starts a process.

        wait_until(check, 240)

    def close(self):
        for container in self.containers:
            if container.process:
                container.process.kill()
                container.process.wait()
                print(f"--- {container.service}\n{container.log()}")


class Container:
    def __init__(self, stack, project, service):
        self.service, self.process = service, None
        self._stack = stack
        self._spec = spec = project["services"][service]
        name = spec.get("container_name", service)
        self._log = stack.folder / f"{name}.log"
        self.host = stack.host(name)
        self._image = stack.images[spec["build"]["target"]] if "build" in spec else None
        self._mounts = {}
        for mount in spec.get("volumes", []):
            if mount["type"] == "volume":
                source = stack.folder / project["volumes"][mount["source"]]["name"]
                source.mkdir(exist_ok=True)
            else:
                source = stack.folder / name / Path(mount["source"]).name
                source.parent.mkdir(exist_ok=True)
                copy = shutil.copytree if Path(mount["source"]).is_dir() else shutil.copyfile
                copy(mount["source"], source)
            self._mounts[mount["target"]] = source
        if flags := self._mounts.get("/etc/radixmesh.yaml"):
            flags.write_text(self._mapped(flags.read_text()))
        if service == "prometheus":
            self._discover_by_files(self._mounts["/etc/prometheus"] / "prometheus.yml")

    def _mapped(self, text):
        for target, source in self._mounts.items():
            text = re.sub(rf"(?<![\w/]){re.escape(target)}\b", str(source), text)
        text = re.sub(r"0\.0\.0\.0|127\.0\.0\.1", self.host, text)
        text = re.sub(r"\b(redis|jaeger)(?=:\d)", lambda name: self._stack.host(name[0]), text)
        return self._image.inside(text) if self._image else text

    def _discover_by_files(self, path):
        config = yaml.safe_load(path.read_text())
        for job in config["scrape_configs"]:
            [dns] = job.pop("dns_sd_configs")
            assert dns["port"] == METRICS_PORT
            files = [str(self._stack.folder / f"{name}.json") for name in dns["names"]]
            job["file_sd_configs"] = [{"files": files}]
        path.write_text(yaml.safe_dump(config))

    def _options(self):
        env = self._image.environment() if self._image else dict(OUTSIDE)
        for name, value in self._spec.get("environment", {}).items():
            if value is not None:
                env[name] = self._mapped(value)
        # The model need not be downloaded again for each run.
        env |= {
            "HOME": str(self._mounts.get("/cache", "/nonexistent")),
            "HF_HUB_CACHE": HF_HUB_CACHE,
        }
        return {"env": env, "cwd": self._stack.folder}

    def start(self):
        command = self._spec.get("command") or self._image.command
        if command[0].startswith("-"):  # For the image's entry point.
            command = [self.service, *command]
        program = command[0] if self._image else need(command[0])
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [program, *map(self._mapped, command[1:])],
                stdout=log,
                stderr=log,
                **self._options(),
            )
        return self

    def stop(self):
        """As `docker stop`, which would kill it after its grace period."""
        self.process.terminate()
        return self.process.wait(int(self._spec.get("stop_grace_period", "10s").removesuffix("s")))

    def run(self, *command):
        """As `docker exec`."""
        mapped = list(map(self._mapped, command))
        return subprocess.run(mapped, capture_output=True, text=True, **self._options())

    def healthy(self):
        kind, *command = self._spec["healthcheck"]["test"]
        if kind == "CMD-SHELL":
            command = "sh", "-c", command[0].replace("$$", "$")
        return self.run(*command).returncode == 0

    def log(self):
        return self._log.read_text(errors="replace")
