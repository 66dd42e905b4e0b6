"""The tokenizer's files, or a generated tokenizer: what the tokenizer and detokenizer share."""

import hashlib
from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from radixmesh.checkpoint import locate, read_json, read_text
from radixmesh.errors import StartupError
from radixmesh.settings import Settings

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]

BYTE_OF_LETTER = {
    **{chr(byte): byte for byte in _PRINTABLE},
    **{chr(0x100 + rank): byte for rank, byte in enumerate(_OTHERS)},
}
"""The alphabet in which a byte-level vocabulary spells its tokens."""


def find_tokenizer(settings: Settings) -> Path | Tokenizer:
    """The folder with tokenizer.json; for dummy weights that have none, a generated tokenizer."""
    if settings.tokenizer_path:
        folder = locate(settings.tokenizer_path, None, weights=False)
    else:
        folder = locate(settings.model_path, settings.revision, weights=False)
    if (folder / "tokenizer.json").is_file():
        return folder
    if settings.load_format != "dummy" or settings.tokenizer_path:
        raise StartupError(
            f"{folder} has no tokenizer.json: name a folder that has one with --tokenizer-path. "
            "From a tokenizer.model or vocab.json, save_pretrained of transformers' AutoTokenizer "
            "writes one"
        )
    config = read_json(folder / "config.json")
    text = inner if isinstance(inner := config.get("text_config"), dict) else {}
    size = (config | text).get("vocab_size")
    if not isinstance(size, int) or size < 256:
        raise StartupError(
            f"a generated tokenizer needs a vocab_size of at least 256, not {size}: "
            "state one in config.json, or give --tokenizer-path"
        )
    return generated_tokenizer(size)


def tokenizer_id(settings: Settings) -> bytes:
    """Equal wherever the same prompt gives the same tokens, by the model's own files."""
    if not isinstance(found := find_tokenizer(settings), Path):
        return b"generated %d" % found.get_vocab_size()
    digest = hashlib.sha256()
    for name in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
        if (found / name).is_file():
            digest.update(read_text(found / name).encode())
    return digest.digest()[:16]


def generated_tokenizer(size: int) -> Tokenizer:
    """The 256 bytes in order, then the words " a", " b", ... " aa", ... up to `size` tokens."""
    letters = sorted(BYTE_OF_LETTER, key=BYTE_OF_LETTER.__getitem__)
    words = (
        letters[ord(" ")] + "".join(word)
        for length in count(1)
        for word in product(ascii_lowercase, repeat=length)
    )
    tokens = [*letters, *islice(words, size - len(letters))]
    vocabulary = dict(zip(tokens, range(size), strict=True))
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
