"""Both distributions, built from the files that git knows, and run away from the checkout."""

import os
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata

import pytest

from tests.clients.cases import W
from tests.support import mesh
from tests.support.mesh import ROOT
from tests.support.programs import output_of

CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def unpacked(checkout, project, folder):
    """An sdist is built first, and the wheel from it, as for a release."""
    output_of(sys.executable, "-m", "build", "--no-isolation", "-o", folder, checkout / project)
    [wheel] = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


@pytest.fixture(scope="module")
def light(checkout, tmp_path_factory):
    """The light wheel, beside its dependencies and nothing else."""
    site = unpacked(checkout, "clients/python", tmp_path_factory.mktemp("light"))
    for name in "grpcio", "protobuf", "typing_extensions":
        for top in {file.parts[0] for file in metadata.files(name)} - {"__pycache__"}:
            (site / top).symlink_to(metadata.distribution(name).locate_file(top))
    return site


def test_the_light_one_needs_only_grpc_and_protobuf(light, smollm2_mesh):
    light_project, main_project = (
        tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
        for folder in ("clients/python", ".")
    )
    assert len(light_project["dependencies"]) == 2
    assert set(light_project["dependencies"]) < set(main_project["dependencies"])

    def run(program):
        command = [sys.executable, "-S", "-c", program, smollm2_mesh.grpc_address]
        return subprocess.run(command, cwd=light, env=CLEAN, capture_output=True, text=True)

    generated = run(
        "import sys; from radixmesh import AsyncClient, Client\n"
        f"print(Client(sys.argv[1]).generate({W!r}, max_tokens=2, temperature=0).text)"
    )
    assert (generated.stdout, generated.stderr) == (" Thursday,\n", "")
    assert "in place of radixmesh-client" in run("from radixmesh import Engine").stderr


def test_the_light_one_carries_its_types(light, tmp_path):
    (tmp_path / "radixmesh").symlink_to(light / "radixmesh")
    (tmp_path / "user.py").write_text(
        "from radixmesh import Client\n"
        "chat = [{'role': 'user', 'content': 'Hello'}]\n"
        "tokens: int = Client().generate(chat, max_tokens=3).usage.output\n"
        "Client().generate('Hello', max_tokens='three')\n"
    )
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "user.py"]
    checked = subprocess.run(command, cwd=tmp_path, env=CLEAN, capture_output=True, text=True)
    assert checked.stdout.startswith('user.py:4: error: Argument "max_tokens"')
    assert "Found 1 error" in checked.stdout
    assert (light / "radixmesh/py.typed").is_file()


def test_the_main_one_holds_every_module_and_serves(checkout, tiny, tmp_path, monkeypatch):
    site = unpacked(checkout, ".", tmp_path)
    assert {path.name for path in site.iterdir() if "-info" not in path.name} == {"radixmesh"}

    def sources(root):
        walked = os.walk(root / "radixmesh", followlinks=True)
        paths = (os.path.join(folder, name) for folder, _, names in walked for name in names)
        return {os.path.relpath(path, root) for path in paths if "__pycache__" not in path}

    assert sources(site) == sources(checkout)

    monkeypatch.setattr(mesh, "ROOT", site)  # Where the command starts, and so what it imports.
    with mesh.Mesh(tiny, "--device", "cpu", env={"PYTHONPATH": ""}) as served:
        program = (
            "import sys, radixmesh as r; print(r.Client(sys.argv[1]).tokenize('A'), r.__file__)"
        )
        output = output_of(sys.executable, "-c", program, served.grpc_address, cwd=site, env=CLEAN)
    assert output == f"[49] {site}/radixmesh/__init__.py\n"
