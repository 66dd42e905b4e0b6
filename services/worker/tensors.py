"""Finding the parts of a built model. Their paths are today's, so nothing stored may hold one."""

from collections.abc import Iterable, Iterator
from enum import Enum
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from radixmesh.services.worker.group import Group, Team
from radixmesh.services.worker.layers import Cache

_CLOSED = Tensor, Cache, Group, Team, Enum, type, FunctionType, ModuleType


def find(model: object, *kinds: type) -> dict[str, Any]:
    """The outermost parts of these kinds, by path. One that is shared comes under each of its."""

    def walk(part: object, path: tuple[str, ...], above: set[int]) -> Iterator[tuple[str, Any]]:
        if isinstance(part, kinds):
            yield ".".join(path), part
        elif not isinstance(part, _CLOSED) and id(part) not in above:
            for name, inner in _members(part):
                yield from walk(inner, (*path, str(name)), above | {id(part)})

    return dict(walk(model, (), set()))


def tensors_of(model: object) -> dict[str, Tensor]:
    """Those within packed matrices too, but no caches."""
    return find(model, Tensor)


def _members(part: object) -> Iterable[tuple[object, object]]:
    if isinstance(part, list | tuple):
        return enumerate(part)
    if isinstance(part, dict):
        return part.items()
    if isinstance(part, partial):
        return [*enumerate(part.args), *part.keywords.items()]
    if isinstance(part, MethodType):
        return [("self", part.__self__)]
    return getattr(part, "__dict__", {}).items()
