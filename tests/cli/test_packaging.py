import tomllib

from radixmesh.settings import SERVICES
from tests.support.mesh import ROOT


def test_the_services_groups_add_up_to_a_plain_install():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    groups = [project["dependency-groups"][name] for name in ("shared", *SERVICES)]
    needed = {entry for group in groups for entry in group if isinstance(entry, str)}
    assert needed == set(project["project"]["dependencies"])
