import subprocess
import sys

import pytest


@pytest.mark.parametrize("service", ["gateway", "detokenizer"])
def test_the_service_loads_neither_torch_nor_transformers(service):
    program = f"import sys, radixmesh.services.{service}.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert f"radixmesh.services.{service}.main" in modules
    assert not {"torch", "transformers"} & set(modules)
