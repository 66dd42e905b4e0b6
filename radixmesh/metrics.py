"""A process's Prometheus series.

Services count in plain numbers, since prometheus_client's take a lock each. It writes a series'
text once, and a scrape only fills in the value: a router may scrape twenty times a second.
"""

import asyncio
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate, chain
from types import SimpleNamespace

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.utils import floatToGoString

from radixmesh import startup

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

PATIENCE_SECONDS = 1.0
"""How long a scrape waits for another process."""

SHORT_SECONDS = (0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)

Labels = Mapping[str, str]


class Buckets:
    """A histogram's counts."""

    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float] = SHORT_SECONDS) -> None:
        self.bounds = (*map(float, bounds), math.inf)
        self.counts = [0] * len(self.bounds)
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times


class Page:
    """One scrape. A name may be given several times, with other labels."""

    def __init__(self, labels: Labels, families: dict[str, list[str]] | None = None) -> None:
        self._labels = tuple(labels.items())
        self._families = {} if families is None else families

    def __bytes__(self) -> bytes:
        return "".join(chain.from_iterable(self._families.values())).encode()

    def under(self, labels: Labels) -> "Page":
        """The same page, with these labels for the process's own."""
        return Page(labels, self._families)

    def gauge(self, name: str, help: str, value: float, /, **labels: str) -> None:
        self._add(name, help, "gauge", labels, (), [value])

    def counter(self, name: str, help: str, value: float, /, **labels: str) -> None:
        self._add(name, help, "counter", labels, (), [value])

    def histogram(self, name: str, help: str, buckets: Buckets, /, **labels: str) -> None:
        counts = [*accumulate(buckets.counts)]
        values = *counts, counts[-1], buckets.total
        self._add(name, help, "histogram", labels, buckets.bounds, values)

    def _add(
        self,
        name: str,
        help: str,
        kind: str,
        labels: Labels,
        bounds: tuple[float, ...],
        values: Sequence[float],
    ) -> None:
        head, starts = _form(name, help, kind, (*self._labels, *labels.items()), bounds)
        lines = self._families.setdefault(name, [head])
        lines += [f"{start}{float(value)}\n" for start, value in zip(starts, values, strict=True)]


@cache
def _form(
    name: str, help: str, kind: str, labels: tuple[tuple[str, str], ...], bounds: tuple[float, ...]
) -> tuple[str, list[str]]:
    """A family's heading, and each of a series' lines up to its value."""
    family, own = Metric(name.removesuffix("_total"), help, kind), dict(labels)
    for bound in bounds:
        family.add_sample(f"{name}_bucket", own | {"le": _spell(bound)}, 0)
    for suffix in ("_count", "_sum") if bounds else ("",):
        family.add_sample(name + suffix, own, 0)
    text = generate_latest(SimpleNamespace(collect=lambda: [family])).decode()
    help, kind, *lines, _ = text.split("\n")
    return f"{help}\n{kind}\n", [line.removesuffix("0.0") for line in lines]


class Link:
    """The links from this process to one kind of peer."""

    def __init__(self) -> None:
        self.round_trips = Buckets()
        self.losses = 0


async def _nothing(page: Page) -> None:
    pass


class Process:
    """What this process tells of itself. Its service sets `can_serve` and `describe`."""

    def __init__(self) -> None:
        self.labels: Labels = {}
        self.can_serve: Callable[[], bool] = lambda: True
        self.describe: Callable[[Page], Awaitable[None]] = _nothing
        self.neighbours: Callable[[], Awaitable[list[bytes]]] | None = None
        """The pages of the other processes, if this one speaks for them."""
        self.stopping = False
        self.unlisted = False
        """No gateway can find it yet, so an upgrade must not count on it."""
        self.links = defaultdict[str, Link](Link)
        self._usage = ProcessCollector(registry=None)

    @property
    def ready(self) -> bool:
        present = not (self.stopping or self.unlisted)
        return startup.settled.is_set() and present and self.can_serve()

    async def scrape(self) -> bytes:
        """On the service's loop, which alone may read its state."""
        page = Page(self.labels)
        if not self.neighbours:
            await self.describe(page)
            return self.finish(page)
        _, others = await asyncio.gather(self.describe(page), self.neighbours())
        return merge([self.finish(page), *others])

    def finish(self, page: Page) -> bytes:
        """Add what every process has."""
        tell_readiness(page, self.ready)
        for peer, link in list(self.links.items()):
            help = "Round trips to a peer, with the wait for its attention."
            page.histogram("radixmesh_link_latency_seconds", help, link.round_trips, peer=peer)
            help = "Working links that broke, or fell silent."
            page.counter("radixmesh_link_losses_total", help, link.losses, peer=peer)
        for family in self._usage.collect():
            add = page.counter if family.type == "counter" else page.gauge
            for sample in family.samples:
                add(sample.name, family.documentation, sample.value)
        return bytes(page)


def tell_readiness(page: Page, ready: bool) -> None:
    page.gauge("radixmesh_ready", "1 while the process can do its part.", ready)


def tenant_label(name: str) -> str:
    return name or "(default)"


def merge(pages: Iterable[bytes]) -> bytes:
    """One page, which has each family once."""
    families: dict[bytes, list[bytes]] = {}
    for page in pages:
        for family in (b"\n" + page.rstrip()).split(b"\n# HELP ")[1:]:
            help, kind, *samples = family.split(b"\n", 2)
            families.setdefault(kind, [b"# HELP " + help, kind]).extend(samples)
    return b"".join(line + b"\n" for family in families.values() for line in family)


_spell: Callable[[float], str] = floatToGoString

process = Process()
