"""A made-up tokenizer whose masks cost about what a real one's do.

A mask's cost follows the size of the vocabulary's trie, and how many tokens have quotes, escapes
and the like. The tokenizer that comes with dummy weights has only short words.
"""

import random
import string

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from radixmesh.vocabulary import BYTE_OF_LETTER

_PRE_TOKEN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+"
_JSON = [
    '{"',
    '":',
    '",',
    ' "',
    '"}',
    '"},',
    ' {"',
    "},",
    " [",
    "],",
    ' ["',
    '"]',
    " true",
    " false",
]
_LETTERS = "eeeeettttaaaoooiiinnnsssrrrhhlldcumfpgwybvkxjqz"


def words_and_tokenizer(size: int) -> tuple[list[str], Tokenizer]:
    """Each word is one token after a space. Of the tokens, 4% are signs and 22% are not ASCII."""
    rng = random.Random(0)
    tokens = dict.fromkeys([bytes([byte]) for byte in range(256)] + [t.encode() for t in _JSON])
    tokens |= dict.fromkeys(b"%0*d" % (width, n) for width in (2, 3) for n in range(10**width))
    tokens |= dict.fromkeys(b" " * count + end for count in range(1, 64) for end in (b"", b"\n"))

    def grow(stems: list[str], letters: str, longest: int, until: int) -> list[str]:
        """As merges do, most tokens lengthen another."""
        while len(tokens) < until:
            stem = stems[int(len(stems) * rng.random() ** 4)]
            text = stem + "".join(rng.choices(letters, k=rng.randint(1, longest)))
            if text.encode() not in tokens:
                tokens[text.encode()] = None
                stems.append(text)
        return stems

    grow(["", " "], string.punctuation + '"",,::{}()\n', 1, len(tokens) + size // 25)
    others = "".join(map(chr, [*range(0x430, 0x450), *range(0x627, 0x63A), *range(0x4E00, 0x4E20)]))
    grow(["", " "], others, 1, len(tokens) + size * 22 // 100)
    grow(["", "_", ".", *string.ascii_uppercase], _LETTERS, 3, len(tokens) + size // 4)
    words = [each.strip() for each in grow([" "], _LETTERS, 3, size)[1:]]

    letter_of = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
    spelled = [token.decode("latin-1").translate(letter_of) for token in tokens]
    vocabulary = {token: token_id for token_id, token in enumerate(spelled[:size])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    split = pre_tokenizers.Split(Regex(_PRE_TOKEN), "isolated")
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, letters])
    tokenizer.decoder = decoders.ByteLevel()
    return words, tokenizer
