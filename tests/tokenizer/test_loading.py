import sys

from tests.support.mesh import ROOT
from tests.support.programs import output_of

PROGRAM = """
import sys
from radixmesh.services.tokenizer.loading import load_tokenizer
from radixmesh.settings import Settings

print(type(load_tokenizer(Settings(sys.argv[1]))).__name__, sys.modules["torch"])
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name as find
print(*(find(name).__name__ for name in sys.argv[2:]))
"""
FAMILIES = "BertTokenizer", "GemmaTokenizer", "LlamaTokenizer", "Qwen2Tokenizer"


def test_the_light_import_of_transformers_still_finds_each_familys_class(smollm2):
    """In a new process, since this one has imported all of transformers."""
    printed = output_of(sys.executable, "-c", PROGRAM, smollm2, *FAMILIES, cwd=ROOT)
    assert printed.split() == ["GPT2Tokenizer", "None", *FAMILIES]
