"""How far to plan ahead: enough to keep the device busy, since arrivals wait behind the rest."""

import math

ROUND_TRIP_SECONDS = 0.003
"""From a step's end to the launch of the plan that answers it, on a slow host."""

MAX_DEPTH = 6

LONG_CPU_STEP_SECONDS = 0.05
"""Above this, a round trip costs a CPU less than a queued step costs a new request."""


class Pacer:
    def __init__(self, overlap: bool, on_cpu: bool) -> None:
        self._overlap = overlap
        self._on_cpu = on_cpu
        self.depth = 2 if overlap else 1
        # No plan leaves before this time, unless a result arrives.
        self.hold_until = -math.inf
        self._least_step_seconds = math.inf
        self._least_token_seconds = math.inf

    def observe(self, tokens: int, busy_seconds: float, guide_seconds: float = 0) -> None:
        self.hold_until = -math.inf
        self._least_step_seconds = min(self._least_step_seconds, busy_seconds)
        self._least_token_seconds = min(self._least_token_seconds, busy_seconds / tokens)
        if not self._overlap or (self._on_cpu and busy_seconds > LONG_CPU_STEP_SECONDS):
            self.depth = 1
        else:
            delay = ROUND_TRIP_SECONDS + guide_seconds
            # Guides hold a result back for most of the next step, and unevenly.
            least = 3 if guide_seconds and not self._on_cpu else 2
            self.depth = min(max(2 + int(delay / max(busy_seconds, 1e-6)), least), MAX_DEPTH)

    def gather(self, tokens: int, now: float) -> None:
        """A step has just left for an idle device, and may be the head of a burst.

        The next plan waits for the rest, for half of the least time that this step can take.
        """
        least = max(self._least_step_seconds, tokens * self._least_token_seconds)
        if least < math.inf:
            self.hold_until = now + least / 2
