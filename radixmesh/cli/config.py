"""`--config FILE`: flags as a YAML mapping, such as `context-length: 4096`."""

import argparse
import json
import re
from pathlib import Path
from typing import NoReturn

import yaml

from radixmesh.checkpoint import read_text
from radixmesh.cli.security import name_of
from radixmesh.errors import CommandError

_MAX_BYTES = 1 << 16
_ON = "true", "yes", "on"
_OFF = "false", "no", "off"


class FileParser(argparse.ArgumentParser):
    """Reads each line of a file as the flag that it stands for."""

    def __init__(self, path: Path) -> None:
        super().__init__(add_help=False)
        self._path = path
        self._line = 0

    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{self._path}, line {self._line}: {message}")

    def read(self) -> dict[str, object]:
        values: dict[str, object] = {}
        for key, node in self._entries():
            self._line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                self.error("a key must be the name of a flag")
            flag = "--" + key.value.strip().lstrip("-").lower().replace("_", "-")
            if not re.fullmatch(r"[\w.-]+", flag):
                self.error(f"write a colon and a space after {name_of(flag)}")
            given, unknown = self.parse_known_args(self._arguments(flag, node))
            if unknown:
                self.error(f"{name_of(flag)} is not supported")
            for name, value in vars(given).items():
                if values.setdefault(name, value) != value:
                    self.error(f"{flag} was given another value before")
        return values

    def _entries(self) -> list[tuple[yaml.Node, yaml.Node]]:
        """As nodes, so that a name like 1.10 or `no` stays the text that was written."""
        if len(text := read_text(self._path)) > _MAX_BYTES:
            raise CommandError(f"{self._path} may have at most {_MAX_BYTES} characters")
        try:
            # To YAML, neither a tab nor a web page's no-break space is a space.
            root = yaml.compose(text.expandtabs().replace("\xa0", " "), yaml.SafeLoader)
        except (yaml.YAMLError, RecursionError) as error:
            for name in "problem_mark", "context_mark":
                if mark := getattr(error, name, None):
                    mark.buffer = None  # It would quote the line, which may hold a key.
            cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
            cause = re.sub(r"(alias|anchor|handle) '\S*", r"\1", cause)
            raise CommandError(f"{self._path} is not valid YAML: {cause}") from None
        if root is None or root.tag.endswith(":null"):
            return []
        if not isinstance(root, yaml.MappingNode):
            raise CommandError(f"{self._path} must have lines such as `port: 30000`")
        return list(root.value)

    def _arguments(self, flag: str, node: yaml.Node) -> list[str]:
        if node.tag.endswith(":null"):
            # To YAML, a key that begins with & is the name of an empty value.
            if not node.value and node.start_mark.index != node.end_mark.index:
                self.error(f"put the value of {name_of(flag)} in quotes")
            return []
        actions = self._option_string_actions
        matches = [flag] if flag in actions else [each for each in actions if each.startswith(flag)]
        kind = actions[matches[0]].nargs if len(matches) == 1 else "*"
        text = node.value.strip() if isinstance(node, yaml.ScalarNode) else None
        if kind is not None and (text or "").lower() in _OFF and matches:
            return []
        if kind == "*":  # unknown or refused, whatever its value
            return [flag]
        if kind == "+" and isinstance(node, yaml.SequenceNode):
            return [flag, *map(_word, node.value)]
        if kind == "+" and isinstance(node, yaml.MappingNode):
            return [flag, _word(node)]
        if text is None:
            self.error(f"{flag} takes one value, not a list or a mapping")
        if kind == 0 and text.lower() not in _ON:
            self.error(f"{flag} must be true or false, not {text!r}")
        return [flag] if kind == 0 else [f"{flag}={text}"]


def _word(node: yaml.Node) -> str:
    """A mapping of plain values is given as JSON. Anything deeper is empty, and so is refused."""
    if not isinstance(node, yaml.MappingNode):
        return node.value if isinstance(node.value, str) else ""
    fields: dict[str, object] = {}
    for key, value in node.value:
        if not (isinstance(key.value, str) and isinstance(value.value, str)):
            return ""
        is_switch = value.tag.endswith(":bool")
        fields[key.value] = value.value.lower() in _ON if is_switch else value.value
    return json.dumps(fields)
