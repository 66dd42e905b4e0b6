"""Plans in, results out, with any number of steps in flight on the device."""

import time
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from radixmesh.mesh.v1.common_pb2 import Capacity, ModelInfo
from radixmesh.mesh.v1.worker_pb2 import Plan, Result
from radixmesh.services.worker.backends import Backend, Sampled
from radixmesh.services.worker.slots import NO_LOGPROBS, Slots, Step


class _Mark:
    """A point in the device's work."""

    def __init__(self, on_gpu: bool) -> None:
        self._time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if on_gpu else None
        if self._event:
            self._event.record()

    def reached(self) -> bool:
        return not self._event or self._event.query()

    def since(self, earlier: "_Mark") -> float:
        if self._event and earlier._event:
            return float(earlier._event.elapsed_time(self._event)) / 1000
        return self._time - earlier._time


@dataclass
class _Flight:
    """A launched step. Its tensors are on the host, and filled once `ended` is reached."""

    number: int
    step: Step
    rows: np.ndarray
    tokens: Tensor
    logprobs: list[Tensor]
    began: _Mark
    ended: _Mark


class Engine:
    def __init__(self, backend: Backend, info: ModelInfo, capacity: Capacity) -> None:
        self.info, self.capacity, self.backend = info, capacity, backend
        self._on_gpu = info.device == "cuda"
        self._slots = Slots(capacity, info.context_length)
        self._flights: deque[_Flight] = deque()
        self._last_end = _Mark(self._on_gpu)

    @property
    def in_flight(self) -> int:
        return len(self._flights)

    def reset(self) -> None:
        """Start an epoch. Slots need no clearing: a plan writes all that it will read."""
        self._flights.clear()

    @torch.inference_mode()
    def launch(self, plan: Plan) -> None:
        step = self._slots.apply(plan)
        began = _Mark(self._on_gpu)
        sampled = self.backend.run(step)
        tokens = sampled.tokens.to("cpu", non_blocking=True, copy=True)
        logprobs = [part.to("cpu", non_blocking=True) for part in _logprobs(step, sampled)]
        self._flights.append(
            _Flight(plan.step, step, sampled.rows, tokens, logprobs, began, _Mark(self._on_gpu))
        )

    def collect(self) -> list[Result]:
        """The results of the steps that have ended. Never waits."""
        results = []
        while self._flights and self._flights[0].ended.reached():
            results.append(self._result(self._flights.popleft()))
        return results

    def _result(self, flight: _Flight) -> Result:
        step = flight.step
        result = Result(
            step=flight.number,
            counts=step.samples.astype("<i4").tobytes(),
            tokens=flight.tokens.numpy()[flight.rows[step.samples]].tobytes(),
            busy_seconds=flight.ended.since(flight.began),
            idle_seconds=flight.began.since(self._last_end),
        )
        self._last_end = flight.ended
        if flight.logprobs:
            counts = step.top_logprobs[step.top_logprobs != NO_LOGPROBS]
            parts = (part.tolist() for part in flight.logprobs)
            for count, own, values, ids in zip(counts, *parts, strict=True):
                result.logprobs.add(logprob=own, top_ids=ids[:count], top_logprobs=values[:count])
        return result


def _logprobs(step: Step, sampled: Sampled) -> list[Tensor]:
    """For the spans that ask: the sample's logprob, the highest logprobs, and their tokens."""
    most = int(step.top_logprobs.max())
    if most == NO_LOGPROBS:
        return []
    rows = torch.from_numpy(sampled.rows[step.top_logprobs != NO_LOGPROBS])
    rows = rows.to(sampled.logits.device, non_blocking=True)
    logprobs = sampled.logits[rows].log_softmax(dim=1, dtype=torch.float32)
    own = logprobs.gather(1, sampled.tokens[rows, None].long()).flatten()
    return [own, *logprobs.topk(min(most, logprobs.shape[1]))]
