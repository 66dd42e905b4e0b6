"""The sequences that wait for a slot, and the policies that order them."""

import random
from bisect import bisect_left, insort
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from itertools import islice

from radixmesh.services.scheduler.radix_tree import Node
from radixmesh.services.scheduler.sequence import Sequence

WINDOW = 128
"""A policy orders this many of the oldest waiters, which bounds its cost in a step."""

PATIENCE = 16
"""How many sequences may overtake the oldest waiter before it goes first."""

CACHE_AWARE_POLICIES = ("lpm", "dfs-weight")

Policy = Callable[[list[Sequence]], list[Sequence]]
"""Takes waiters, oldest first, and returns them in the order in which they should start."""

FindPrefix = Callable[[Sequence], Node]


def make_policy(name: str, find_prefix: FindPrefix, seed: int) -> Policy:
    generator = random.Random(seed)
    policies: dict[str, Policy] = {
        "fcfs": lambda waiters: waiters,
        "lpm": lambda waiters: sorted(waiters, key=lambda one: -find_prefix(one).end),
        "dfs-weight": lambda waiters: _heaviest_subtree_first(waiters, find_prefix),
        "lof": lambda waiters: sorted(waiters, key=lambda one: len(one.tokens) - one.limit),
        "random": lambda waiters: generator.sample(waiters, len(waiters)),
    }
    return policies[name]


def _heaviest_subtree_first(waiters: list[Sequence], find_prefix: FindPrefix) -> list[Sequence]:
    # A match may split a node, so paths are read only after the last one.
    prefixes = {waiter: find_prefix(waiter) for waiter in waiters}
    paths: dict[Node, list[Node]] = {}
    weights: Counter[Node] = Counter()
    for prefix, count in Counter(prefixes.values()).items():
        path = paths[prefix] = []
        node = prefix
        while node.parent is not node:
            path.append(node)
            weights[node] += count
            node = node.parent
    ranks = {node: rank for rank, (node, _) in enumerate(weights.most_common())}
    # The closing rank is above all others, so a node's own waiters follow its children's.
    keys = {
        prefix: [*(ranks[node] for node in reversed(path)), len(ranks)]
        for prefix, path in paths.items()
    }
    return sorted(waiters, key=lambda waiter: keys[prefixes[waiter]])


class WaitingQueue:
    """Those that were preempted or stood aside go first, then the rest in the policy's order."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._preempted: OrderedDict[Sequence, None] = OrderedDict()
        self._arrived: OrderedDict[Sequence, None] = OrderedDict()
        # Kept while the queue stands still, so that a full pool costs no sorting.
        self._order: deque[Sequence] = deque()
        self._changed = False
        self._turn = 0
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._preempted) + len(self._arrived)

    def add(self, sequence: Sequence) -> None:
        was_first = sequence.preemptions or sequence.stood_aside
        (self._preempted if was_first else self._arrived)[sequence] = None
        self._changed = True

    def remove(self, sequence: Sequence, started: bool) -> bool:
        """Whether it was here."""
        self._changed |= started
        if sequence in self._preempted:
            del self._preempted[sequence]
            return True
        if sequence not in self._arrived:
            return False
        if started:
            overtook = sequence is not next(iter(self._arrived))
            self._overtakes = self._overtakes + 1 if overtook else 0
        del self._arrived[sequence]
        if not self._arrived:
            self._order.clear()
            self._overtakes = 0
        return True

    def first(self, turn: int) -> Sequence:
        """Who starts next. Changes take effect on the order once `turn` is another."""
        if turn != self._turn:
            if self._changed:
                self._order.clear()
            self._turn, self._changed = turn, False
        if self._preempted or self._overtakes >= PATIENCE:
            return next(iter(self._preempted or self._arrived))
        while self._order and self._order[0] not in self._arrived:
            self._order.popleft()
        if not self._order:
            self._order.extend(self._policy(list(islice(self._arrived, WINDOW))))
        return self._order[0]


class PriorityQueue:
    """One tenant's waiters: a queue for each priority, of which the highest goes first."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._queues: dict[int, WaitingQueue] = {}
        self._priorities: list[int] = []
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def add(self, sequence: Sequence) -> None:
        if sequence.priority not in self._queues:
            self._queues[sequence.priority] = WaitingQueue(self._policy)
            insort(self._priorities, sequence.priority)
        self._queues[sequence.priority].add(sequence)
        self._length += 1

    def remove(self, sequence: Sequence, started: bool) -> bool:
        """Whether it was here."""
        queue = self._queues.get(sequence.priority)
        if queue is None or not queue.remove(sequence, started):
            return False
        self._length -= 1
        if not queue:
            del self._queues[sequence.priority]
            del self._priorities[bisect_left(self._priorities, sequence.priority)]
        return True

    def first(self, turn: int) -> Sequence:
        return self._queues[self._priorities[-1]].first(turn)
