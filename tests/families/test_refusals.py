"""What holds for all families."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from radixmesh.errors import StartupError
from radixmesh.services.worker.models import DECODERS, ENCODERS
from tests.families import CASES
from tests.families.tiny import edit_config
from tests.families.trial import load
from tests.support.mesh import ROOT


@pytest.mark.parametrize("name", CASES)
def test_what_a_family_cannot_honour_stops_the_start_with_its_name(tmp_path, name):
    def refuses(cause):
        with pytest.raises(StartupError, match=re.escape(cause)):
            load(tmp_path, device="cpu")

    CASES[name](tmp_path)
    tensors = load_file(path := max(tmp_path.glob("*.safetensors")))
    path.unlink()  # The tensors are mapped from it.
    needed = max(
        key for key in tensors if re.search(r"(layers|h)\.0\.", key) and "vision" not in key
    )
    layer, _, inner = needed.partition(".0.")
    save_file({key: tensors[key] for key in tensors if key != needed}, path)
    refuses(f".0.{inner}")
    save_file(tensors | {needed: torch.zeros(1, 1)}, path)
    refuses(f".0.{inner} has shape")
    save_file(tensors | {f"{layer}.0.stray.weight": torch.zeros(1)}, path)
    refuses(".0.stray.weight")
    save_file(tensors, path)
    edit_config(tmp_path, is_causal=False)
    refuses("is_causal")
    edit_config(tmp_path, architectures=["StrayForCausalLM"])
    refuses("StrayForCausalLM")


def test_the_scheduler_names_no_model():
    names = {
        re.sub(r"v?\d+.*|moe|next|linear", "", name.lower()) for name in [*DECODERS, *ENCODERS]
    }
    paths = list((ROOT / "services/scheduler").glob("*.py"))
    words = {word for path in paths for word in re.findall("[a-z]+", path.read_text().lower())}
    assert paths
    assert {"llama", "qwen", "gemma"} <= names
    assert not words & (names | {"gpt", "kimi", "falcon", "nemotron", "mamba"})
