"""What a sequence gives, in the form that every protocol starts from."""

from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from radixmesh.mesh.v1.detokenizer_pb2 import ScoredToken
from radixmesh.services.gateway.deltas import Delta, merged


class Logprob(msgspec.Struct, gc=False):
    id: int
    piece: bytes
    logprob: float
    text_offset: int = 0
    top: Sequence["Logprob"] = ()
    chosen: Sequence["Logprob"] = ()

    @classmethod
    def of(cls, token: ScoredToken) -> "Logprob":
        top = [cls(other.id, other.piece, other.logprob) for other in token.top]
        chosen = [cls(other.id, other.piece, other.logprob) for other in token.chosen]
        return cls(token.id, token.piece, token.logprob, token.text_offset, top, chosen)

    @property
    def token(self) -> str:
        return spell(self.piece)


class Finish(msgspec.Struct):
    reason: Literal["stop", "length", "cancelled", "tool_calls"]
    matched: str | int | None = None


class Output(msgspec.Struct, gc=False):
    """Consecutive tokens, with the text that they released. Only a last output may have none."""

    offset: int
    token_ids: list[int]
    text: str
    logprobs: Sequence[Logprob] = ()
    hidden_states: bytes = b""
    """Floats, one row for each token."""
    finish: Finish | None = None
    deltas: Sequence[Delta] = ()
    """If the answer is parsed: all of it, of which `text` is the part that is plain."""

    @property
    def end(self) -> int:
        return self.offset + len(self.token_ids)

    @classmethod
    def join(cls, parts: list["Output"]) -> "Output":
        return cls(
            parts[0].offset,
            [token_id for part in parts for token_id in part.token_ids],
            "".join([part.text for part in parts]),
            [logprob for part in parts for logprob in part.logprobs],
            b"".join([part.hidden_states for part in parts]),
            parts[-1].finish,
            merged([delta for part in parts for delta in part.deltas]),
        )


def spell(piece: bytes) -> str:
    """A piece as text; part of a character is spelled as OpenAI spells it."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def rows(floats: bytes | bytearray, width: int) -> NDArray[np.float32]:
    return np.frombuffer(floats, "<f4").reshape(-1, width)
