import shutil
import subprocess
import sys

import pytest

from tests.support.mesh import ROOT


@pytest.fixture
def generate(tmp_path):
    """Replace words in a copy of the public proto, and run the generator there."""
    protos = shutil.copytree(ROOT / "protos", tmp_path / "protos")
    for package in "v1", "v1alpha", "mesh/v1", "stored/v1":
        (tmp_path / "radixmesh" / package).mkdir(parents=True)

    def run(old, new):
        proto = protos / "radixmesh/v1/inference.proto"
        assert old in proto.read_text()
        proto.write_text(proto.read_text().replace(old, new))
        command = [sys.executable, protos / "generate.py"]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def test_a_field_may_be_added_and_can_then_not_be_changed(generate):
    assert generate("message Usage {", "message Usage { uint32 added = 99;").returncode == 0
    renamed = generate("uint32 added", "uint32 renamed")
    assert "would break clients" in renamed.stderr
    assert '"added" to "renamed"' in renamed.stdout
    assert "would break clients" in generate("uint32 renamed = 99;", "").stderr
