"""Outside programs that tests need. `.ci/run` installs them, so in CI none may be missing."""

import os
import shutil
import subprocess
import sys

import pytest


def missing(what):
    """Skip this test by name, or fail it in CI."""
    if os.environ.get("CI", "").lower() not in ("", "0", "false"):
        pytest.fail(f"needs {what}, which .ci/run must install", pytrace=False)
    pytest.skip(f"needs {what}")


def need(program):
    """The program's path, in this Python's environment or on PATH."""
    beside_python = shutil.which(program, path=os.path.dirname(sys.executable))
    return beside_python or shutil.which(program) or missing(program)


def output_of(*command, timeout=240, **options):
    """Run a command that must succeed."""
    done = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}\n{done.stderr}"
    return done.stdout
