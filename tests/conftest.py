import os
import shutil
import signal

import pytest

from radixmesh.checkpoint import locate
from tests.support.mesh import SMOLLM2, Mesh

# A shell's background job ignores SIGINT, and so would every process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported.


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    """No test may write to the store in its user's home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def smollm2():
    """The folder of the real SmolLM2, downloaded on first use."""
    return locate(SMOLLM2, None, weights=True)


@pytest.fixture(scope="session")
def smollm2_mesh(smollm2):
    """SmolLM2 in float32 on the CPU, under its hub name. Tests share it, so leave it running."""
    flags = ["--device", "cpu", "--dtype", "float32", "--served-model-name", SMOLLM2]
    with Mesh(smollm2, *flags) as mesh:
        yield mesh
