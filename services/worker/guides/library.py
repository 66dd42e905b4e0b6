"""What guides are made from: the vocabulary, compiled grammars, and the installed processors."""

import json
import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from radixmesh.errors import StartupError
from radixmesh.matchers import compile_grammar, load_vocabulary
from radixmesh.mesh.v1.common_pb2 import ModelInfo
from radixmesh.services.worker.guides.guide import Processor
from radixmesh.settings import Settings

log = logging.getLogger(__name__)

ENTRY_POINTS = "radixmesh.logit_processors"

_IDLE_BYTES = 256 << 20
"""About the most memory of the compiled grammars that no sequence is using."""
_MOST_TOKENS = 16_384
"""A lexer gains states with use, up to a limit. So one that has seen this many tokens goes."""


@dataclass
class Compiled:
    """A matcher at its start. Its copies share a lexer and that lexer's lock, so only one sequence
    at a time has a copy: masks are then computed in parallel, and one failure spoils no other."""

    grammar: str
    matcher: LLMatcher
    sets: list[str]
    tokens: int = 0


class Library:
    """Only `compile` and `make_processor` may be called from other threads."""

    def __init__(self, settings: Settings, info: ModelInfo) -> None:
        """Adds what it can do to `info`."""
        self.vocabulary: LLTokenizer | None = None
        self._idle: OrderedDict[str, list[Compiled]] = OrderedDict()
        self._idle_bytes = 0
        self._factories = _installed()
        info.processors.extend(sorted(self._factories))
        ends = [token for token in info.end_token_ids if 0 <= token < info.vocab_size]
        try:
            if not ends:
                raise ValueError("its config names no end token")
            self.vocabulary = load_vocabulary(settings, info.vocab_size, ends)
        except (StartupError, ValueError, KeyError, TypeError) as error:
            info.no_grammars = f"{error!s:.300}"
            log.info("this model's output cannot be constrained: %s", info.no_grammars)

    def borrow(self, grammar: str) -> Compiled | None:
        if not (idle := self._idle.get(grammar)):
            return None
        if len(idle) == 1:
            del self._idle[grammar]
        self._idle_bytes -= _bytes(grammar)
        return idle.pop()

    def compile(self, grammar: str) -> Compiled:
        assert self.vocabulary
        parts = json.loads(grammar)["grammars"] if '"sets":' in grammar else ()
        sets = [key for part in parts for key in part.get("sets", ())]
        return Compiled(grammar, compile_grammar(self.vocabulary, grammar), sets)

    def give_back(self, compiled: Compiled, tokens: int) -> None:
        compiled.tokens += tokens
        if compiled.tokens < _MOST_TOKENS:
            self._idle.setdefault(compiled.grammar, []).append(compiled)
            self._idle.move_to_end(compiled.grammar)
            self._idle_bytes += _bytes(compiled.grammar)
        while self._idle_bytes > _IDLE_BYTES:
            self.borrow(next(iter(self._idle)))

    def make_processor(self, name: str, params_json: str) -> Processor:
        return self._factories[name](json.loads(params_json or "{}"))


def _bytes(grammar: str) -> int:
    return (128 << 10) + 32 * len(grammar)


def _installed() -> dict[str, Callable[[dict[str, Any]], Processor]]:
    factories = {}
    for point in entry_points(group=ENTRY_POINTS):
        try:
            factories[point.name] = point.load()
        except Exception as error:  # an operator's code can fail in any way
            raise StartupError(f"cannot load the logit processor {point.name}: {error}") from error
    return factories
