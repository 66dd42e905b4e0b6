"""A request's constraint as llguidance's grammars. The first is the whole, and is named "body"."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from typing import Any

from llguidance import regex_to_lark

from radixmesh.matchers import is_marker
from radixmesh.mesh.v1.tokenizer_pb2 import Constraint
from radixmesh.services.tokenizer.gbnf import to_lark
from radixmesh.services.tokenizer.runs import longest_run
from radixmesh.services.tokenizer.schemas import check_sets, schema_grammar
from radixmesh.services.tokenizer.templates import GrammarError

Grammar = dict[str, Any]

FREE_TEXT = "/(?s:.*)/"
LONGEST_RUN = 16_384
"""Of forced characters, which take a step some 30 ms to find."""
_LARK_WORD = re.compile(r'"(?:[^"\\\n]|\\.)*"|(?://|#)[^\n]*|/(?:[^/\\]|\\.)+/|<[^<>\s]+>')
_REGEX_WORD = re.compile(r"\\[pPxuU]\{|\\.|\{,(?=\d+\})|\{(?! *\d+ *(, *\d* *)?\})", re.DOTALL)
_FROM_PYTHON = {"{": r"\{", "{,": "{0,", r"\<": "<", r"\>": ">", r"\Z": "$"}
"""What Python's expressions may have, and Rust's spell differently."""


class Grammars:
    """Knows the tokenizer's markers: tokens that a grammar matches by their ids, not as text."""

    def __init__(self, added_tokens: dict[int, Any]) -> None:
        self._markers = {
            token.content: token_id
            for token_id, token in added_tokens.items()
            if token.content and is_marker(token.content, token.special)
        }
        longest_first = sorted(self._markers, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def translate(self, constraint: Constraint) -> list[Grammar]:
        kind = constraint.WhichOneof("kind")
        text: str = getattr(constraint, kind or "regex")
        match kind:
            case "json_schema":
                return [schema_grammar(_json(text, "the JSON Schema"), "body")]
            case "structural_tag":
                return _Tags(self).grammars(_json(text, "the structural tag"))
            case "choices":
                choices = map(json.dumps, _json(text, "the choices"))
                lark = f"start: CHOICE\nCHOICE: {' | '.join(choices)}"
            case "gbnf":
                lark = to_lark(text)
            case "lark":
                lark = _LARK_WORD.sub(self._by_id, text.removeprefix("\ufeff"))
            case _:
                lark = f"start: {_regex(text)}"
        return [{"name": "body", "lark_grammar": lark}]

    def literal(self, text: str) -> str:
        """Lark for a text that may have markers in it."""
        return " ".join(map(self._word, self.pieces(text))) or '""'

    def until(self, name: str, text: str) -> str:
        """Lark's rule `name`, for any text that ends with the first `text` in it."""
        first, *rest = self.pieces(text)
        if first in self._markers:
            return f"{name}: {FREE_TEXT} {self.literal(text)}"
        head = f"{name}_head[lazy]: {FREE_TEXT} {self._word(first)}"
        return f"{name}: {' '.join([f'{name}_head', *map(self._word, rest)])}\n{head}"

    def pieces(self, text: str) -> list[str]:
        """Its markers, and the texts between them."""
        return [piece for piece in self._marker.split(text) if piece]

    def names_marker(self, text: str) -> bool:
        return text in self._markers

    def _word(self, piece: str) -> str:
        return f"<[{self._markers[piece]}]>" if piece in self._markers else json.dumps(piece)

    def _by_id(self, word: re.Match[str]) -> str:
        return self._word(word[0]) if word[0] in self._markers else word[0]


def serialize(grammars: list[Grammar]) -> str:
    check_sets(grammars)
    return _bounded(json.dumps({"grammars": grammars}, separators=(",", ":")))


@lru_cache(64)
def _bounded(text: str) -> str:
    """One that might force too long a run forces nothing, and is followed by masks alone."""
    grammars = json.loads(text)["grammars"]
    if longest_run(grammars) <= LONGEST_RUN:
        return text
    lark = f'%llguidance {{"no_forcing": true}}\nstart: @{grammars[0]["name"]}'
    return json.dumps({"grammars": [{"name": "unforced", "lark_grammar": lark}, *grammars]})


class _Tags:
    """A structural tag, in SGLang's first form (structures and triggers) or its second (format)."""

    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._rules: list[str] = []
        self._others: list[Grammar] = []
        self._names: Iterator[str] = (f"part_{number}" for number in count())

    def grammars(self, tag: object) -> list[Grammar]:
        match tag:
            case {"format": dict(form)}:
                start = self._lark(form)
            case {"structures": [*structures], "triggers": [*triggers]}:
                start = self._triggered(triggers, structures, {})
            case _:
                raise GrammarError("a structural tag needs structures and triggers, or a format")
        lark = "\n".join([f"start: {start}", *self._rules])
        return [{"name": "body", "lark_grammar": lark}, *self._others]

    def _lark(self, form: Any) -> str:
        match form:
            case {"type": "const_string", "value": str(text)}:
                return self._grammars.literal(text)
            case {"type": "regex", "pattern": str(pattern)}:
                return _regex(pattern)
            case {"type": "any_text", **rest} if not any(rest.values()):
                return FREE_TEXT
            case {"type": "json_schema", "json_schema": schema, **rest} if _is_json(rest):
                self._others.append(schema_grammar(schema, name := next(self._names)))
                return f"@{name}"
            case {"type": "grammar", "grammar": str(text)}:
                name = next(self._names)
                self._others.append({"name": name, "lark_grammar": to_lark(text)})
                return f"@{name}"
            case {"type": "sequence" | "or" as kind, "elements": [_, *_] as elements}:
                return f"({(' | ' if kind == 'or' else ' ').join(map(self._lark, elements))})"
            case {"type": "tag"}:
                return self._tag(form, 0)
            case {"type": "triggered_tags", "triggers": [*triggers], "tags": [*tags], **rest}:
                return self._triggered(triggers, tags, rest)
            case {"type": "tags_with_separator", "tags": [_, *_] as tags, "separator": str(gap)}:
                one = self._rule(" | ".join(self._tag(tag, 0) for tag in tags))
                more = f"({self._grammars.literal(gap)} {one})*"
                more *= not form.get("stop_after_first")
                return f"({one} {more}){'?' * (not form.get('at_least_one'))}"
        raise GrammarError(f"a structural tag cannot have the format {json.dumps(form):.200}")

    def _tag(self, tag: Any, skipped: int) -> str:
        """Without the first `skipped` characters of its beginning."""
        literal = self._grammars.literal
        match tag:
            case {"begin": str(begin), "content": {"type": "any_text"}, "end": str(end)} if end:
                return f"{literal(begin[skipped:])} {self._until(end)}"
            case {"begin": str(begin), "content": content, "end": str(end)}:
                return f"{literal(begin[skipped:])} {self._lark(content)} {literal(end)}"
            case {"begin": str(), "end": str(), **rest}:
                schema = {"type": "json_schema", "json_schema": rest.get("schema") or {}}
                return self._tag(tag | {"content": schema}, skipped)
        raise GrammarError(f"a tag needs the texts begin and end, unlike {json.dumps(tag):.200}")

    def _triggered(self, triggers: list[Any], tags: list[Any], options: dict[Any, Any]) -> str:
        if not tags or not all(isinstance(each, str) and each for each in triggers):
            raise GrammarError("a structural tag needs tags, and triggers that are texts")
        if options.get("excludes"):
            raise GrammarError("a structural tag cannot have excludes")
        by_trigger: dict[str, list[str]] = {}
        for tag in tags:
            begin = str(tag.get("begin", "")) if isinstance(tag, dict) else ""
            if not (found := [each for each in triggers if begin.startswith(each)]):
                raise GrammarError(f"no trigger starts the tag that begins with {begin!r:.100}")
            first = self._grammars.pieces(begin)[0]
            trigger = first if self._grammars.names_marker(first) else min(found[0], first, key=len)
            by_trigger.setdefault(trigger, []).append(self._tag(tag, len(trigger)))
        rests = {trigger: self._rule(" | ".join(each)) for trigger, each in by_trigger.items()}
        later = self._rule(" | ".join(f"{self._until(key)} {rest}" for key, rest in rests.items()))
        literal = self._grammars.literal
        at_once = self._rule(" | ".join(f"{literal(key)} {rest}" for key, rest in rests.items()))
        if options.get("stop_after_first"):
            return at_once if options.get("at_least_one") else f"({later} | {FREE_TEXT})"
        return f"({at_once * bool(options.get('at_least_one'))} {later}* {FREE_TEXT})"

    def _rule(self, body: str) -> str:
        self._rules.append(f"{(name := next(self._names))}: {body}")
        return name

    def _until(self, text: str) -> str:
        self._rules.append(self._grammars.until(name := next(self._names), text))
        return name


def _is_json(options: dict[Any, Any]) -> bool:
    return bool(options.get("style", "json") == "json")


def _regex(pattern: str) -> str:
    pattern = _REGEX_WORD.sub(lambda word: _FROM_PYTHON.get(word[0], word[0]), pattern)
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def _json(text: str, what: str) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is no number")

    try:
        return json.loads(text.removeprefix("\ufeff"), parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise GrammarError(f"{what} is not JSON: {error}") from None
