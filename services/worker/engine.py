"""Plans in, results out, with any number of steps in flight on the device."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import torch

from radixmesh.mesh.v1.common_pb2 import Capacity, ModelInfo
from radixmesh.mesh.v1.weights_pb2 import Holding
from radixmesh.mesh.v1.worker_pb2 import Admission, Plan, Preparation, Prepared, Result
from radixmesh.services.worker.backends import Trunk
from radixmesh.services.worker.feature import Feature, Preparer
from radixmesh.services.worker.generation import Generator
from radixmesh.services.worker.guides.turn import Turn
from radixmesh.services.worker.ranks.relay import Followers
from radixmesh.services.worker.slots import NO_JUMPS, Jumps, Slots, Step
from radixmesh.services.worker.transfers import Delivery
from radixmesh.services.worker.updates.keeper import Keeper

UNANSWERED = 2**64 - 1
"""The number of a step that no scheduler has planned."""

_MEDIA_TOKENS = 4
"""Of a step's time limit, an encoded token is given as much as so many others."""

_Kind = TypeVar("_Kind", bound=Feature)


class _Mark:
    """A point in the device's work."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self._time = time.perf_counter()
        self._event = None if stream is None else torch.cuda.Event(enable_timing=True)
        if self._event:
            self._event.record(stream)

    def reached(self) -> bool:
        return not self._event or self._event.query()

    def since(self, earlier: "_Mark") -> float:
        if self._event and earlier._event:
            return float(earlier._event.elapsed_time(self._event)) / 1000
        return self._time - earlier._time


class Runner(Protocol):
    """What a kind of model does with a step: generate, or pool."""

    @property
    def backend(self) -> Trunk: ...

    def admit(self, admission: Admission) -> None: ...

    def run(self, step: Step) -> list[Delivery]: ...


@dataclass
class _Flight:
    """A launched step."""

    plan: Plan
    rows: int
    deliveries: list[Delivery]
    began: _Mark
    ended: _Mark
    pause: tuple[_Mark, _Mark] | None = None
    """From its trunk's end to the launch of a head that needed masks."""


def _tokens(plan: Plan, rows: int) -> int:
    return rows + _MEDIA_TOKENS * sum(each.tokens for each in plan.encodings)


class Engine:
    def __init__(
        self,
        runner: Runner,
        info: ModelInfo,
        capacity: Capacity,
        keeper: Keeper,
        features: Sequence[Feature] = (),
        followers: Followers | None = None,
    ) -> None:
        self.keeper, self._features, self.followers = keeper, features, followers
        self._preparers = [each for each in features if isinstance(each, Preparer)]
        self.unfinished: tuple[_Flight, Turn, Callable[[], list[Delivery]]] | None = None
        """A step whose head waits for `finish`. No other may be launched before."""
        self.info, self.capacity, self.backend = info, capacity, runner.backend
        self.runner = runner
        self._stream = torch.cuda.default_stream() if info.device == "cuda" else None
        self._slots = Slots(capacity, info.context_length)
        self._flights: deque[_Flight] = deque()
        self._abandoned: list[_Flight] = []
        """Steps that outlasted their epoch, and are only watched."""
        self._launching: tuple[object, Plan] | None = None
        self._last_end = _Mark(self._stream)

    @property
    def in_flight(self) -> int:
        return len(self._flights) + bool(self.unfinished)

    def feature(self, kind: type[_Kind]) -> _Kind | None:
        return next((each for each in self._features if isinstance(each, kind)), None)

    def oldest(self) -> tuple[object, int] | None:
        """What marks the step that the device is on, and its tokens. Any thread may ask."""
        stream, launching = self._stream, self._launching
        with torch.cuda.device(stream.device if stream else -1):
            # Steps that have ended stay uncollected while there is no scheduler.
            if running := self._running():
                return running[0].began, _tokens(running[0].plan, running[0].rows)
            # A launch may be waiting for its own first part, such as a draft model's step.
            if launching and stream and not stream.query():
                return launching[0], _tokens(launching[1], self.capacity.max_feed_tokens)
        return None

    def _running(self) -> list[_Flight]:
        return [each for each in [*self._abandoned, *self._flights] if not each.ended.reached()]

    def reset(self) -> None:
        """Start an epoch. Slots need no clearing: a plan writes all that it will read."""
        self._abandoned = [replace(flight, deliveries=[]) for flight in self._running()]
        self._flights.clear()
        if self.followers:  # They have launched the whole step.
            self.finish()
            self._flights.clear()
        self.unfinished = self._launching = None
        for feature in self._features:
            feature.reset()

    def discard_results(self) -> None:
        """On a rank that follows. Its epoch goes on, and so does what it has lent."""
        self._flights.clear()

    def hold(self, wanted: Holding) -> None:
        """Between two epochs."""
        self.reset()
        if self.followers:
            self.followers.hold(wanted)
        self.keeper.hold(wanted)

    def prepare(self, preparation: Preparation) -> Prepared | Future[Prepared]:
        for preparer in self._preparers:
            if preparation.HasField(preparer.reads):  # type: ignore[arg-type]
                return preparer.prepare(preparation)
        return Prepared(id=preparation.id, error="the worker was not started for that")

    def forget(self, ids: Sequence[int]) -> None:
        for preparer in self._preparers:
            preparer.forget(ids)

    def needs_results(self, plan: Plan) -> bool:
        return any(feature.needs_results(plan) for feature in self._features)

    @torch.inference_mode()
    def launch(self, plan: Plan, jumps: Jumps = NO_JUMPS) -> None:
        if plan.copies and not self._start_copies(plan).spans:
            return
        self._launching = object(), plan
        for feature in self._features:
            jumps = feature.revise(plan, jumps)
        step = self._slots.apply(plan, jumps)
        if self.followers:
            self.followers.launch(plan, jumps)
        began = _Mark(self._stream)
        for admission in step.admissions:
            self.runner.admit(admission)
        deliveries = [each for feature in self._features if (each := feature.load(plan, step))]
        turn = next(filter(None, [feature.turn(step, jumps) for feature in self._features]), None)
        if turn:
            assert isinstance(self.runner, Generator)
            draw = self.runner.run_guided(step, turn)
        else:
            deliveries += self.runner.run(step)
        deliveries += [each for feature in self._features if (each := feature.follow(step))]
        flight = _Flight(plan, len(step.tokens), deliveries, began, _Mark(self._stream))
        if turn:
            self.unfinished = flight, turn, draw
            self.finish()
        else:
            self._launched(flight)

    def finish(self) -> None:
        """Launch the waiting head, if every step before it has been collected. Never waits."""
        if self.unfinished and not self._flights:
            (flight, turn, draw), self.unfinished = self.unfinished, None
            with torch.inference_mode():
                turn.make_masks()
                resumed = _Mark(self._stream)
                flight.deliveries[:0] = draw()
            flight.pause, flight.ended = (flight.ended, resumed), _Mark(self._stream)
            self._launched(flight)

    def collect(self) -> list[Result]:
        """The results of the steps that have ended. Never waits."""
        results = []
        while self._flights and self._flights[0].ended.reached():
            if (result := self._result(self._flights.popleft())).step != UNANSWERED:
                results.append(result)
        return results

    def _launched(self, flight: _Flight) -> None:
        self._flights.append(flight)
        self._launching = None

    def _start_copies(self, plan: Plan) -> Plan:
        """Returns what is left of the plan."""
        copies = Plan(copies=plan.copies)
        plan.ClearField("copies")
        if self.followers:
            self.followers.launch(copies, NO_JUMPS)
        for feature in self._features:
            feature.start_copies(copies)
        return plan

    def _result(self, flight: _Flight) -> Result:
        result = Result(
            step=flight.plan.step,
            busy_seconds=flight.ended.since(flight.began),
            idle_seconds=flight.began.since(self._last_end),
        )
        if flight.pause:
            waited = flight.pause[1].since(flight.pause[0])
            result.busy_seconds -= waited
            result.idle_seconds += waited
        self._last_end = flight.ended
        for deliver in flight.deliveries:
            deliver(result)
        return result
