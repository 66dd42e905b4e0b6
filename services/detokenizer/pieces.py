"""The bytes that each token adds to a text."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from radixmesh.checkpoint import read_json, read_text
from radixmesh.errors import StartupError
from radixmesh.settings import Settings
from radixmesh.vocabulary import BYTE_OF_LETTER, find_tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Every other Latin-1 letter maps to one that cannot be encoded, so its token counts as plain text.
_TO_LATIN_1 = dict.fromkeys(range(256), 0xFFFF) | {
    ord(letter): byte for letter, byte in BYTE_OF_LETTER.items()
}


@dataclass(frozen=True)
class Pieces:
    """Both lists are indexed by token id. In `visible`, special tokens are empty."""

    all: list[bytes]
    visible: list[bytes]

    def covering(self, vocab_size: int) -> "Pieces":
        """Models pad their vocabulary, and can sample ids that the tokenizer lacks."""
        padding = [b""] * (vocab_size - len(self.all))
        return Pieces(self.all + padding, self.visible + padding)


def load_pieces(settings: Settings) -> Pieces:
    found = find_tokenizer(settings)
    return pieces_of(_read_tokenizer(found) if isinstance(found, Path) else found)


def pieces_of(tokenizer: Tokenizer) -> Pieces:
    vocabulary: dict[str, int] = tokenizer.get_vocab()
    pieces = [b""] * (max(vocabulary.values()) + 1)
    decoder = repr(tokenizer.decoder)
    if "ByteLevel" in decoder:
        for token, token_id in vocabulary.items():
            pieces[token_id] = _byte_level_piece(token)
    else:
        # Decoders trim the start of a text, and output never is one: so decode after another token.
        for token, token_id in vocabulary.items():
            if "ByteFallback" in decoder and (byte := _BYTE_TOKEN.fullmatch(token)):
                pieces[token_id] = bytes.fromhex(byte[1])
            elif tokenizer.decoder is None:
                pieces[token_id] = f" {token}".encode()
            else:
                pieces[token_id] = tokenizer.decoder.decode(["a", token])[1:].encode()
    visible = pieces.copy()
    for token_id, added in tokenizer.get_added_tokens_decoder().items():
        if added.special:
            visible[token_id] = b""
    return Pieces(pieces, visible)


def _byte_level_piece(token: str) -> bytes:
    with suppress(UnicodeEncodeError):
        return token.translate(_TO_LATIN_1).encode("latin-1")
    return token.encode()


def _read_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    text = read_text(path)
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"cannot read {path}: {error}") from error
    # Some checkpoints name their newest tokens only here.
    if (config := folder / "tokenizer_config.json").is_file():
        added = read_json(config).get("added_tokens_decoder") or {}
        tokenizer.add_tokens(
            [
                AddedToken(added[key]["content"], special=added[key].get("special", False))
                for key in sorted(added, key=int)
            ]
        )
    return tokenizer
