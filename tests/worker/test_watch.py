"""Which steps count as stuck, with real threads."""

import asyncio
import hashlib
import subprocess
import sys
import threading
import time

import pytest

from radixmesh.services.worker import layers, watch

TIMEOUT = 0.4


@pytest.fixture(autouse=True)
def _quick_beats(monkeypatch):
    monkeypatch.setattr(watch, "BEAT_SECONDS", 0.02)


def sleep(over):
    over.wait()


def spin(over):
    while not over.is_set():
        pass


def one_long_kernel(over):
    while not over.is_set():
        hashlib.pbkdf2_hmac("sha256", b"", b"", 500_000)


def slow_layers(over):
    for _ in layers.each(range(1000)):
        if over.wait(TIMEOUT / 4):
            return


def is_stuck(watching, seconds):
    try:
        asyncio.run(asyncio.wait_for(watching, seconds))
    except (watch.StuckError, TimeoutError) as error:
        return isinstance(error, watch.StuckError)


def assert_watched(step, stuck):
    thread = threading.Thread(target=step, args=[over := threading.Event()])
    thread.start()
    try:
        watching = watch.watch_thread(lambda: layers.layers_begun, TIMEOUT)
        assert is_stuck(watching, 30 if stuck else 3 * TIMEOUT) == stuck
    finally:
        over.set()
        thread.join()


@pytest.mark.parametrize(
    ("step", "stuck"), [(sleep, True), (spin, True), (one_long_kernel, False), (slow_layers, False)]
)
def test_a_step_on_a_cpu(step, stuck):
    assert_watched(step, stuck)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which threads can run")
@pytest.mark.parametrize(("step", "stuck"), [(one_long_kernel, False), (sleep, True)])
def test_a_step_that_gets_no_time_is_stuck_only_if_it_wants_none(monkeypatch, step, stuck):
    """A thread that really starved could do so with the interpreter's lock, and hang the run."""
    monkeypatch.setattr(watch, "_others_time", lambda: 0.0)
    monkeypatch.setattr(watch, "_computes", lambda: False)
    assert_watched(step, stuck)


@pytest.mark.parametrize(
    ("oldest", "stuck"),
    [
        (lambda: ("step", 1), True),
        (lambda: ("a long prefill", 8192), False),
        (lambda: (time.monotonic() // 0.1, 1), False),
        (lambda: None, False),
    ],
)
def test_a_step_on_a_device(oldest, stuck):
    assert is_stuck(watch.watch_device(oldest, TIMEOUT), 30 if stuck else 2 * TIMEOUT) == stuck


BLOCKED = """
import asyncio, time
from radixmesh.services.worker import watch

async def main():
    watch.BEAT_SECONDS = 0.02
    watching = asyncio.create_task(watch.watch_device(lambda: {oldest}, 0.2))
    await asyncio.sleep(0)
    time.sleep({seconds})
    watching.cancel()

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("oldest", "last_words"),
    [
        ("('step', 1)", "the device has not finished a step"),
        ("watch._sleep_with_lock(30_000_000)", "in look"),
        ("None", ""),
    ],
    ids=["the device hangs", "the driver hangs too", "a kernel compiles"],
)
def test_a_launch_that_blocks_the_loop(oldest, last_words):
    code = BLOCKED.format(oldest=oldest, seconds=30 if last_words else 1.5)
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ended.returncode == bool(last_words)
    assert last_words in ended.stderr
    assert ("in main" in ended.stderr) == bool(last_words)


def test_idle_time_is_no_long_step():
    steps = iter([None, None, *[("step", 1)] * 3])
    device = watch._DeviceWatch(lambda: next(steps), 1.5)
    for _ in range(4):
        device.look(1)
    with pytest.raises(watch.StuckError):
        device.look(1)
