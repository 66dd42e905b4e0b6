"""Mixed batches against PEFT: in plain torch, and on a GPU through kernels and graphs."""

import pytest

from tests.families import CASES
from tests.families.trial import load
from tests.lora.mixing import LORA, check, mixed_trial, write_three

NAMES = ["llama", "phi3", "gemma3"]


@pytest.mark.parametrize("name", NAMES)
def test_a_mixed_batch_matches_peft(tmp_path, name):
    models = write_three(CASES[name](tmp_path), tmp_path)
    check(models, mixed_trial(tmp_path, load(tmp_path, **LORA)))
