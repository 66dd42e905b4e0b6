"""A bound on the text that a grammar can force in a row, from its source alone.

llguidance works out a whole forced run in one call, which nothing can interrupt, and a few lines
can force gigabytes. The bound is generous, and infinite where it is not sure.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

_TIMES = r"\{\s*(?P<times>\d{0,9})\s*(?:,\s*\d*\s*)?\}"
_CLASS = r"\[\^?+\]?+(?:[^][\\]|\\.|\[\^?+[^][\\]+\])*\]"
_REGEX_PART = re.compile(
    rf"""{_TIMES} | (?P<unsure>\(\?[a-zA-Z-]*x) | (?P<sign>[()|]) | [*+?]
    |(?P<letter>\\[pPxuU]\{{[^}}]*\}} | \\. | {_CLASS} | [^[{{]) | (?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_LARK_PART = re.compile(
    rf"""(?:^|\n)[ \t]*(?P<rule>[\w-]+)(?:\[lazy\])?[ \t]*: | [\s*+?] | (?://|\#)[^\n]*
    |(?P<letters>"(?:[^"\\\n]|\\.)*"|<[^<>\s]+>) | /(?P<regex>(?:[^/\\]|\\.)+)/[is]*
    |{_TIMES} | (?P<sign>[()|]) | (?P<name>[\w-]+) | (?P<other>.)""",
    re.VERBOSE,
)
_COUNTS = re.compile(r'"(?:minItems|maxItems|prefixItems)"|"items": \[')
_PIECE = 32
"""Bytes that are taken for one key or value, where merged schemas multiply each other."""


def longest_run(grammars: list[dict[str, Any]]) -> float:
    """In characters. A grammar may name only later ones."""
    sizes: dict[str, float] = {}
    # A grammar that raises is malformed, which llguidance will say, or too intricate.
    with suppress(
        LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError
    ):
        for each in reversed(grammars):
            lark = each.get("lark_grammar")
            size = _lark(lark, sizes) if lark else _Schema(each["json_schema"]).longest()
            sizes[each["name"]] = size
        return size
    return math.inf


def _measure(parts: Iterable[re.Match[str]], size_of: Callable[[re.Match[str]], float]) -> float:
    """Sequences add up, choices count as their longest, and a repeat as its least, or once."""
    outer: list[tuple[float, float]] = []
    best = total = last = 0.0
    for part in parts:
        if part.lastgroup == "times":
            last *= int(part["times"] or 0) or 1
        elif part[0] == "(":
            outer.append((best, total + last))
            best = total = last = 0
        elif part[0] == "|":
            best, total, last = max(best, total + last), 0, 0
        elif part[0] == ")":
            last = max(best, total + last)
            best, total = outer.pop()
        elif part.lastgroup:
            total, last = total + last, size_of(part)
    return math.inf if outer else max(best, total + last)


def _regex(pattern: str) -> float:
    parts = _REGEX_PART.finditer(pattern)
    return _measure(parts, lambda part: 1 if part["letter"] else math.inf)


def _lark(text: str, grammars: dict[str, float]) -> float:
    rules: dict[str, list[re.Match[str]]] = {}
    sizes: dict[str, float] = {}
    body: list[re.Match[str]] = []
    for part in _LARK_PART.finditer(text):
        if part["rule"]:
            body = rules.setdefault(part["rule"], [])
        elif part["other"] not in (None, "@"):
            return math.inf
        elif not part["other"]:
            body.append(part)

    def rule(name: str) -> float:
        if name not in sizes:
            sizes[name] = math.inf  # should it be recursive
            sizes[name] = _measure(rules[name], size_of)
        return sizes[name]

    def size_of(part: re.Match[str]) -> float:
        if part["name"]:
            return grammars[part[0]] if text[part.start() - 1] == "@" else rule(part[0])
        return _regex(part["regex"]) if part["regex"] else len(part[0])

    return rule("start")


class _Schema:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root, self._pending = root, [root]
        self._sizes: dict[int, float] = {}
        # An array of any length has a choice before and after each item, which ends a run.
        self._counts_items = bool(_COUNTS.search(json.dumps(root)))

    def longest(self) -> float:
        return max(self._size(node) for node in self._pending)

    def _size(self, node: Any) -> float:
        if not isinstance(node, dict):
            return 0
        if id(node) not in self._sizes:
            self._sizes[id(node)] = math.inf  # should it be recursive
            pieces = math.prod(1 + part / _PIECE for part in self._parts(node))
            self._sizes[id(node)] = (pieces - 1) * _PIECE
        return self._sizes[id(node)]

    def _parts(self, node: dict[str, Any]) -> Iterator[float]:
        if "$id" in node and node is not self._root:  # it changes where references lead
            yield math.inf
        if "$ref" in node:
            yield self._size(self._follow(node["$ref"]))
        for key in node.keys() & {"anyOf", "oneOf"}:
            yield max(map(self._size, node[key]), default=0)
        yield from map(self._size, node.get("allOf", ()))
        values = [node["const"]] if "const" in node else node.get("enum", ())
        yield (
            max((len(each if type(each) is str else str(each)) for each in values), default=0)
            + max(node.get("minLength", 0), 0)
            + (_regex(node["pattern"]) if "pattern" in node else 0)
            + self._array(node)
            + self._object(node)
        )

    def _array(self, node: dict[str, Any]) -> float:
        first, rest = node.get("prefixItems", ()), node.get("items")
        if not self._counts_items:
            self._pending += [rest] if rest else []
            return 0
        if isinstance(rest, list):
            first, rest = rest, node.get("additionalItems")
        least = max(node.get("minItems", 0), bool(rest))
        more = least * (self._size(rest) + 8) if least else 0
        return sum(self._size(each) + 8 for each in first) + more

    def _object(self, node: dict[str, Any]) -> float:
        listed = node.get("properties", {})
        unlisted = [key for key in node.get("required", ()) if key not in listed]
        other = self._size(node.get("additionalProperties"))
        for pattern, each in node.get("patternProperties", {}).items():
            other += _regex(pattern) + self._size(each)
        keys = sum(len(key) + 8 for key in (*listed, *unlisted))
        count = max(len(unlisted), node.get("minProperties", 0), 1)
        count += len(listed) * ("patternProperties" in node)
        return keys + sum(map(self._size, listed.values())) + count * other

    def _follow(self, reference: str) -> Any:
        start, *steps = unquote(reference).split("/")
        node: Any = {"#": self._root}[start]
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
        return node
