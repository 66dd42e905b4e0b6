"""Every pair of features gives transformers' output through a whole mesh, or is refused by name.

Without THOROUGH, only the first row runs.
"""

import os
from pathlib import Path

import pytest
import torch

from radixmesh import Client
from radixmesh.errors import StartupError
from radixmesh.services.worker.group import Group, Team
from radixmesh.services.worker.loading import load_engine
from radixmesh.settings import Settings
from tests.support.mesh import ROOT, Mesh, python_path
from tests.support.pace import THOROUGH
from tests.together import matrix
from tests.together.reference import Reference, write_checkpoint
from tests.together.trial import PAGE, POOL, Trial

GPUS = torch.cuda.device_count()
ROWS = matrix.covering_rows() if THOROUGH else [matrix.QUICK]
SIZES = {"dtype": "float32", "page_size": PAGE, "max_total_tokens": POOL, "context_length": POOL}
SIZES |= {"max_running_requests": 16, "chunked_prefill_size": 44, "freeze_timeout": 60}


def features_of(row):
    """Ranks, unlike replicas, cannot share a GPU."""
    lacking = "ranks" if 0 < GPUS < 2 + 2 * ("roles" in row) else None
    return [feature for feature in row if feature not in (None, lacking)]


def flags_of(settings):
    flags = {f"--{name.replace('_', '-')}": value for name, value in settings.items()}
    return [flag if value is True else f"{flag}={value}" for flag, value in flags.items()]


@pytest.mark.parametrize("features", [*map(features_of, ROWS)], ids="-".join)
def test_a_row(tmp_path, features):
    reference = Reference(features, tmp_path)
    flags = flags_of(SIZES | matrix.settings_of(features, tmp_path))
    if reference.adapters:
        flags += "--lora-paths", *(f"{name}={path}" for name, path in reference.adapters.items())
    env = python_path(Path(__file__).parent / "inject", ROOT)
    if GPUS == 1 and "roles" in features:
        env["CUDA_VISIBLE_DEVICES"] = ",".join([os.environ.get("CUDA_VISIBLE_DEVICES", "0")] * 2)
    with Mesh(tmp_path, *flags, env=env) as mesh, Client(mesh.grpc_address) as client:
        try:
            Trial(features, reference, mesh, client).run()
        finally:
            print(mesh.log())


@pytest.mark.parametrize("pair", matrix.REFUSED, ids="-".join)
def test_a_refusal_names_its_flag_and_is_in_the_manual(tmp_path, pair):
    write_checkpoint(pair, tmp_path)
    settings = Settings(str(tmp_path), **SIZES | matrix.settings_of(pair, tmp_path))
    with pytest.raises(StartupError, match=(flag := matrix.REFUSED[pair])):
        load_engine(settings, Team(world=Group(0, settings.tp_size)))
    assert f"`{flag}`" in (ROOT / "docs/together.md").read_text()
