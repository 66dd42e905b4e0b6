"""All five services, with a worker whose steps crash, hang and run out of memory."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from radixmesh.cli.lifeline import BEAT
from tests.api.clients import Refused, call, stats
from tests.faults.inject.sitecustomize import POISON
from tests.support.gpu import needs_gpu
from tests.support.mesh import Mesh, python_path, wait_until

PROTOCOLS = "grpc", "completions stream", "generate"
STUCK = {"cpu": "a step has made no progress", "cuda": "the device has not finished a step"}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    (folder / "memory").write_text("10000")
    return folder


@pytest.fixture(scope="module")
def mesh(tiny, faults, device):
    inject = Path(__file__).parent / "inject"
    env = python_path(inject) | {"FAULTS_FOLDER": str(faults), "FAULTS_DEVICE": device}
    flags = "--device", device, "--dtype", "float32", "--max-total-tokens", 8192
    with Mesh(tiny, *flags, env=env) as mesh:
        yield mesh


def start_streams(pool, mesh):
    options = {"temperature": 0.8, "max_tokens": 120, "ignore_eos": True, "logprobs": 1}
    return [
        pool.submit(call, mesh, protocol, [seed + 5] * 70, seed=seed, presence_penalty=1, **options)
        for seed, protocol in enumerate(PROTOCOLS)
    ]


@pytest.fixture(scope="module")
def undisturbed(mesh):
    with ThreadPoolExecutor() as pool:
        return [stream.result() for stream in start_streams(pool, mesh)]


@pytest.fixture
def bystanders(mesh, undisturbed):
    @contextmanager
    def running():
        with ThreadPoolExecutor() as pool:
            streams = start_streams(pool, mesh)
            wait_until(lambda: stats(mesh)["running"] == len(streams))
            yield
            for stream, expected in zip(streams, undisturbed, strict=True):
                assert stream.result().text == expected.text
                assert stream.result().logprobs == pytest.approx(expected.logprobs, abs=1e-3)

    return running()


def test_a_request_that_crashes_workers_fails_alone_but_not_for_a_kill(
    mesh, faults, bystanders, device
):
    (faults / "poison").write_text("raise hang kill segfault raise")
    with bystanders, pytest.raises(Refused, match="crashes the model's worker") as raised:
        call(mesh, "completions", [POISON])
    assert raised.value.status == 500
    log = mesh.log()
    assert log.count("restarting the worker") == log.count("restarting the") == 4, log
    assert "a step failed: ZeroDivisionError" in log
    assert STUCK[device] in log


def test_a_crash_right_after_the_start_is_not_taken_for_a_failed_start(tmp_path):
    code = (
        "import os; from radixmesh import startup; from radixmesh.cli.lifeline import Lifeline;"
        f"Lifeline({str(tmp_path)!r}); startup.freeze_heap(); os._exit(1)"
    )
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            subprocess.run([sys.executable, "-c", code], stdin=theirs, start_new_session=True)
        assert ours.recv(9) == BEAT


def test_lack_of_memory_fails_only_what_never_fits_and_restarts_nothing(mesh, faults, bystanders):
    pids = mesh.pids()
    long = {"prompt": list(range(100, 400)), "max_tokens": 5, "temperature": 0, "logprobs": 1}
    (faults / "poison").write_text("exhaust")
    with bystanders:
        (faults / "memory").write_text("20")
        squeezed = call(mesh, "completions", **long)
        with pytest.raises(Refused, match="too little memory"):
            call(mesh, "grpc", [POISON])
    (faults / "memory").write_text("10000")
    roomy = call(mesh, "completions", **long, cache_salt="afresh")
    assert squeezed.logprobs == pytest.approx(roomy.logprobs, abs=1e-3)
    assert mesh.pids() == pids
