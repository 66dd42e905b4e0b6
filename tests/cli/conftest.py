import subprocess

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.mesh import RADIXMESH, ROOT, Mesh


@pytest.fixture(scope="session")
def radixmesh():
    """Run the command to its end."""

    def run(*arguments, input=""):
        command = [*RADIXMESH, *map(str, arguments)]
        return subprocess.run(
            command, cwd=ROOT, input=input, capture_output=True, text=True, timeout=120
        )

    return run


@pytest.fixture(scope="module")
def tiny_mesh(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("tiny model"), max_position_embeddings=8192)
    with Mesh(folder, "--device", "cpu") as mesh:
        yield mesh
