"""However its caller ends, an Engine leaves no process behind."""

import asyncio
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from radixmesh import Engine
from radixmesh.errors import StartupError
from tests.support.mesh import ROOT, wait_until

START = """
import os, sys, time
from radixmesh import Engine

ENDLESS = {"max_new_tokens": 2000, "ignore_eos": True}
engine = Engine(sys.argv[1], device="cpu")
"""


@contextmanager
def script(tinier, folder, text):
    """It has no guard for __main__, and runs in a folder of its own."""
    (folder / "job.py").write_text(START + textwrap.dedent(text))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-u", "job.py", tinier]
    with subprocess.Popen(
        command, cwd=folder, env=environment, text=True, start_new_session=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def mesh_of(process):
    """The supervisor, its five services, and whatever they started."""
    children = psutil.Process(process.pid).children()
    supervisors = [each for each in children if "serve" in each.cmdline()]
    return [each for top in supervisors for each in (top, *top.children(recursive=True))]


def are_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE or not process.is_running()
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


def test_it_outlives_an_interrupt_and_a_forks_exit_and_ends_with_the_script(tinier, tmp_path):
    text = """
        engine.generate("A", {"max_new_tokens": 1})
        if not os.fork():
            try:
                engine.generate("A")
            except RuntimeError as error:
                print(error)
            sys.exit()
        os.wait()
        engine.generate("A", {"max_new_tokens": 1})
        try:
            print("generating")
            engine.generate(["A"] * 5000, ENDLESS, progress=False)
        except KeyboardInterrupt:
            while not engine.flush_cache():
                time.sleep(0.05)
            print(len(engine.generate("A", ENDLESS | {"max_new_tokens": 3})["output_ids"]))
        stream = engine.generate("A", ENDLESS, stream=True)
        next(stream)
    """
    with script(tinier, tmp_path, text) as process:
        assert "only in the process that made it" in process.stdout.readline()
        assert process.stdout.readline() == "generating\n"
        mesh = mesh_of(process)
        wait_until(lambda: len(psutil.Process(process.pid).net_connections()) > 100)
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=60) == ("3\n", "")
    assert process.returncode == 0
    assert len(mesh) >= 6
    assert are_gone(mesh)


def test_it_ends_when_its_caller_is_killed_though_a_fork_lives_on(tinier, tmp_path):
    text = """
        if os.fork():
            print("generating")
            engine.generate(["A"] * 50, ENDLESS)
        sys.stdin.read()
    """
    with script(tinier, tmp_path, text) as process:
        assert process.stdout.readline() == "generating\n"
        mesh = mesh_of(process)
        process.kill()
        assert len(mesh) >= 6
        wait_until(lambda: are_gone(mesh), 10)


def test_it_ends_when_its_caller_is_killed_while_it_starts(tinier, tmp_path):
    with script(tinier, tmp_path, "") as process:
        mesh = wait_until(lambda: len(found := mesh_of(process)) >= 6 and found)
        process.kill()
        wait_until(lambda: are_gone(mesh), 10)


def test_a_shutdown_ends_the_calls_that_run_and_then_every_process(tinier, running):
    others = mesh_of(psutil.Process())
    engine = Engine(tinier, device="cpu")
    mesh = [each for each in mesh_of(psutil.Process()) if each not in others]
    batch = ["A"] * 500, {"max_new_tokens": 2000, "ignore_eos": True}
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(engine.generate, *batch, progress=False)]
        calls.append(threads.submit(asyncio.run, engine.async_generate(*batch)))
        wait_until(lambda: running(engine) > 500)
        engine.shutdown()
        assert len(mesh) >= 6
        assert are_gone(mesh)
        for call in *calls, threads.submit(engine.generate, "A"):
            with pytest.raises(RuntimeError, match="shut down"):
                call.result()
    engine.shutdown()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({}, "name a model"),
        ({"model_path": "/no/such/folder"}, "no folder /no/such/folder"),
        ({"model_path": ".", "enable_telepathy": True}, "--enable-telepathy"),
        ({"model_path": ".", "enable_lora": False, "enable_lara": False}, "--enable-lara"),
        ({"model_path": ".", "served_model_name": False}, "served_model_name cannot be False"),
        ({"model_path": ".", "page_size": 3}, "--page-size"),
    ],
)
def test_a_failed_start_says_why(flags, words, capsys):
    before = set(psutil.Process().children())
    with pytest.raises(StartupError, match=words):
        Engine(**flags)
    assert set(psutil.Process().children()) == before
    assert capsys.readouterr() == ("", "")
