import subprocess

import pytest

from tests.support.mesh import RADIXMESH, ROOT, Mesh


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.support.checkpoints import tiny_checkpoint

    folder = tmp_path_factory.mktemp("tiny model")
    return tiny_checkpoint(folder, max_position_embeddings=8192)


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
def tiny_mesh(tiny):
    # A model this small gains nothing from threads, and loses much when they share cores.
    with Mesh(tiny, "--device", "cpu", env={"OMP_NUM_THREADS": "1"}) as mesh:
        yield mesh
