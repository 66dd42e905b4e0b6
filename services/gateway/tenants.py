"""Who is calling. Each protocol checks the key and names its tenant before a handler runs."""

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class Tenant:
    name: str
    weight: float = 1.0
    admin: bool = False
    """Whether it may manage the server."""


EVERYONE = Tenant("", admin=True)
"""The one tenant of a server that has no keys."""

_caller = ContextVar("caller", default=EVERYONE)
caller = _caller.get
"""The tenant of the call that this task serves, or that started this task."""
set_caller = _caller.set
