"""SGLang's batch arguments, taken apart into one request for each prompt."""

from collections.abc import Iterator
from typing import Any

from radixmesh.client.errors import invalid

_INPUT_DEPTHS = {"text": 0, "input_ids": 1, "input_embeds": 2}
_DEPTHS = _INPUT_DEPTHS | {"token_ids_logprob": 1}
"""How many lists deep an argument is for one prompt. One more makes it a value for each."""


class Prompts:
    def __init__(self, arguments: dict[str, Any]) -> None:
        self.body = {name: _plain(value) for name, value in arguments.items() if value is not None}
        inputs = [name for name in _INPUT_DEPTHS if name in self.body]
        if len(inputs) != 1:
            raise invalid("prompt", "or input_ids or input_embeds is needed, and only one of them")
        self.is_batch = _is_for_each(inputs[0], self.body[inputs[0]])
        self.count = len(self.body[inputs[0]]) if self.is_batch else 1
        self._for_each = {
            name: values
            for name, values in self.body.items()
            if self.is_batch and _is_for_each(name, values)
        }
        for name, values in self._for_each.items():
            if len(values) != self.count:
                raise invalid(name, f"has {len(values)} values for {self.count} prompts")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for position in range(self.count):
            body = self.body | {name: each[position] for name, each in self._for_each.items()}
            if "rid" in body and "rid" not in self._for_each:
                body["rid"] = f"{body['rid']}_{position}"
            yield body


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _is_for_each(name: str, value: Any) -> bool:
    for _ in range(_DEPTHS.get(name, 0)):
        if not isinstance(value, list | tuple):
            return False
        value = _plain(next((each for each in value if each is not None), None))
    return isinstance(value, list | tuple)
