"""What the cases share."""

import json

from tests.support.checkpoints import tiny_model

VOCABULARY = 301

AWKWARD = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "tie_word_embeddings": False,
    "rms_norm_eps": 0.01,
    "pad_token_id": 0,
}
"""No size is a power of two or follows from another, yet two or four ranks can divide them."""


def case(family, **config):
    """Of a family that transformers has."""

    def write(folder):
        model = tiny_model(family, **(AWKWARD | config))
        model.save_pretrained(folder)
        return model

    return write


def edit_config(folder, name="config.json", **changes):
    path = folder / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
