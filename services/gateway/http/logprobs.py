"""Logprobs in OpenAI's formats."""

from collections.abc import Iterator, Sequence

import msgspec

from radixmesh.mesh.v1.detokenizer_pb2 import ScoredToken
from radixmesh.services.gateway.http.io import encoded
from radixmesh.services.gateway.http.schema import Json
from radixmesh.services.gateway.output import Logprob, spell

Columns = dict[str, list[object]]

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def entries(tokens: Sequence[Logprob]) -> list[msgspec.Raw]:
    """As chat completions and Responses have them."""

    def entry(token: Logprob) -> Json:
        return {"token": token.token, "logprob": token.logprob, "bytes": list(token.piece)}

    return [encoded(entry(token) | {"top_logprobs": [*map(entry, token.top)]}) for token in tokens]


def columns(tokens: Sequence[Logprob | ScoredToken], shift: int = 0) -> Columns:
    """As completions have them, after `shift` characters of echo."""
    return {
        "tokens": [spell(token.piece) for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [encoded(_alternatives(token)) for token in tokens],
        "text_offset": [shift + token.text_offset for token in tokens],
    }


def echo_columns(text: str, first_piece: bytes, others: Sequence[ScoredToken]) -> Columns:
    """Nothing predicts a prompt's first token."""
    scored = columns(others)
    return {
        "tokens": [spell(first_piece), *scored["tokens"]],
        "token_logprobs": [None, *scored["token_logprobs"]],
        "top_logprobs": [None, *scored["top_logprobs"]],
        "text_offset": [*_offsets(text, [first_piece, *(token.piece for token in others)])],
    }


def _alternatives(token: Logprob | ScoredToken) -> dict[str, float]:
    """The token itself is always among them. Of two that read alike, the likelier stays."""
    found: dict[str, float] = {}
    for other in token.top:
        found.setdefault(spell(other.piece), other.logprob)
    found.setdefault(spell(token.piece), token.logprob)
    return found


def _offsets(text: str, pieces: Sequence[bytes]) -> Iterator[int]:
    """Where each piece starts in the text, in characters.

    The text may lack a piece, such as BOS, or spell it otherwise than the tokenizer's normalizer.
    So each piece that is missing widens the search for the next.
    """
    data, cursor, characters, slack = text.encode(), 0, 0, 0
    for piece in pieces:
        if not cursor and not data.startswith(piece):
            piece = piece.removeprefix(b" ")  # which SentencePiece puts before a text
        if (start := data.find(piece, cursor, cursor + slack + len(piece))) < 0:
            slack = min(slack + 2 * len(piece), 256)
            yield characters
            continue
        characters += len(data[cursor:start].translate(None, _CONTINUATION_BYTES))
        inside = bool(piece) and piece[0] in _CONTINUATION_BYTES
        yield characters - inside
        characters += len(piece.translate(None, _CONTINUATION_BYTES))
        cursor, slack = start + len(piece), 0
