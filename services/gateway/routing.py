"""Which replica gets a sequence: the one that has cached most of it, unless that is too busy.

No I/O. A price in tokens for each unit of load would need tuning for every model and machine. A
bound on each replica's share needs none, and spreads a popular prefix as soon as it is worth it.
"""

from collections.abc import Iterable, Mapping
from statistics import fmean

from radixmesh.mesh.v1.scheduler_pb2 import Prefixes, Sequence, Stats
from radixmesh.prefixes import CachedPrefixes

_BOUND = 1.25
_SLACK = 2
"""A replica may have _BOUND times the mean and so many sequences more."""
_MEMORY = 128
"""About so many of each replica's latest sequences count as its recent share."""
_ADAPTERS = 4096
"""For so many, the router remembers where they went last."""
_TOKENS_PER_SEQUENCE = 1024
"""So many prompt tokens in a queue weigh as much as one running sequence."""


class _View:
    def __init__(self, recent: float) -> None:
        self.recent = recent
        self.other_load = 0.0
        """What our own count of sequences misses: other gateways', and the prompts in the queue."""
        self.cached = CachedPrefixes()
        self.sent: list[Sequence] = []
        """Since the last report of prefixes. The next may be too early to have them."""


class Router:
    def __init__(self) -> None:
        self._views: dict[str, _View] = {}
        self._homes: dict[str, str] = {}

    def use(self, replicas: Iterable[str]) -> None:
        """A newcomer owes no share of the past, or it would draw chats away from their caches."""
        usual = fmean([view.recent for view in self._views.values()] or [0])
        self._views = {name: self._views.get(name) or _View(usual) for name in replicas}

    def report_load(self, replica: str, stats: Stats, own_sequences: int) -> None:
        if view := self._views.get(replica):
            others = max(stats.running + stats.waiting - own_sequences, 0)
            view.other_load = others + stats.waiting_tokens / _TOKENS_PER_SEQUENCE

    def report_prefixes(self, replica: str, prefixes: Prefixes) -> None:
        if view := self._views.get(replica):
            view.cached = CachedPrefixes(prefixes)
            while view.sent:
                view.cached.expect(view.sent.pop())

    def choose(self, order: Sequence, own_sequences: Mapping[str, int]) -> str:
        """`own_sequences` says how many this gateway has on each replica now."""
        views = self._views
        loads = {name: own_sequences[name] + view.other_load for name, view in views.items()}
        most_load = _BOUND * fmean(loads.values()) + _SLACK
        most_recent = _BOUND * fmean(view.recent for view in views.values()) + _SLACK

        adapter = order.adapter.content_id if order.HasField("adapter") else ""
        home = self._homes.pop(adapter, None)

        def merit(name: str) -> tuple[bool, bool, tuple[int, bool], float, float]:
            view, load = views[name], loads[name]
            cached = view.cached.match(order), name == home
            return load < most_load, view.recent < most_recent, cached, -load, -view.recent

        chosen = views[name := max(views, key=merit)]
        if adapter:
            self._homes[adapter] = name
            if len(self._homes) > _ADAPTERS:
                del self._homes[next(iter(self._homes))]
        for view in views.values():
            view.recent *= 1 - 1 / (_MEMORY * len(views))
        chosen.recent += 1
        chosen.cached.expect(order)
        if len(chosen.sent) < _MEMORY:
            chosen.sent.append(order)
        return name
