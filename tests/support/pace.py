"""A pytest plugin that shortens a run, above all one with `--dist loadgroup`."""

from collections import defaultdict

import pytest

from radixmesh.startup import importing

SHARED = "smollm2_mesh", "typescript", "echo", "front"
"""Costly fixtures. One process runs all the files that use one, so that it is set up once."""

LONGEST = (
    "smollm2_mesh",
    "tests/deploy/test_stack.py",
    "tests/replicas/test_faults.py",
    "typescript",
    "echo",
    "tests/kernels/test_models.py",
    "tests/worker/test_whole_mesh.py",
)
"""These start first, so that no core is idle at the end."""


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("loadgroup", False):
        return
    files, groups = defaultdict(list), {name: [] for name in LONGEST}
    for item in items:
        files[item.nodeid.partition("::")[0]].append(item)
    for path, tests in files.items():
        used = {name for test in tests for name in test.fixturenames}
        group = next((name for name in SHARED if name in used), path)
        groups.setdefault(group, []).extend(tests)
        for test in tests:
            test.add_marker(pytest.mark.xdist_group(group))
    items[:] = [test for tests in groups.values() for test in tests]
