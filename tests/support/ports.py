"""Ports that stay free until a test's server listens, and while it is down.

They are below those that Linux hands out by itself, and each of pytest's processes has its own.
"""

import os
import random
import socket
from itertools import cycle, islice

_ALL = range(20_000, 30_000, 8)
"""With gaps, since further ranks listen on the ports after the one that is given."""

_process = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_processes = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
_own = _ALL[_process % _processes :: _processes]
# Two runs on one machine begin in different places.
_next = islice(cycle(_own), random.SystemRandom().randrange(len(_own)), None)


def free_ports(count):
    ports = [*islice(filter(_is_free, islice(_next, len(_own))), count)]
    assert len(ports) == count, "too few ports are free"
    return ports


def _is_free(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
