"""The interpreter runs no Gluon and knows no limits, so the largest kernels are also compiled."""

import os
import subprocess
import sys

import pytest

from tests.support.pace import slow


@pytest.mark.parametrize(("capability", "kernels", "kib"), [(90, 28, 227), slow(86, 22, 99)])
def test_kernels_compile_and_fit_in_shared_memory(capability, kernels, kib):
    command = [sys.executable, "-m", "tests.kernels.compile_for", str(capability)]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    lines = subprocess.check_output(command, env=env, text=True).splitlines()
    assert len(lines) == kernels
    assert all(int(line.split()[1]) <= kib * 1024 for line in lines), lines
