"""The scheduler without I/O: orders and results go in, plans and progress come out."""

import math

from radixmesh.mesh.v1 import scheduler_pb2 as pb
from radixmesh.mesh.v1.common_pb2 import Capacity, ModelInfo
from radixmesh.mesh.v1.worker_pb2 import Plan, Result
from radixmesh.services.scheduler.batch import Batch
from radixmesh.services.scheduler.checks import find_fault
from radixmesh.services.scheduler.extras import Extras, needs_extras
from radixmesh.services.scheduler.pacing import Pacer
from radixmesh.services.scheduler.pages import PagePool
from radixmesh.services.scheduler.radix_tree import EVICTION_POLICIES
from radixmesh.services.scheduler.sequence import Client, ProtocolError, Sequence
from radixmesh.services.scheduler.step import Step
from radixmesh.services.scheduler.waiting import WaitingQueue, make_policy
from radixmesh.settings import Settings

DEADLINE_GRAIN_SECONDS = 0.02
"""Deadlines are searched at most this often."""


class Scheduler:
    """The state of one epoch. After any event, call `expire`, then `plan` until it gives None."""

    def __init__(self, settings: Settings, model: ModelInfo, capacity: Capacity) -> None:
        self.totals = pb.Stats()
        self._model = model
        self._capacity = capacity
        self._max_queued = settings.max_queued_requests
        eviction = EVICTION_POLICIES[settings.radix_eviction_policy]
        self._pool = PagePool(capacity, eviction, not settings.disable_radix_cache)
        self._queue = WaitingQueue(
            make_policy(settings.schedule_policy, self._pool.find_prefix, settings.random_seed)
        )
        self._batch = Batch(capacity, self._pool, self._queue, self.totals)
        self._pacer = Pacer(not settings.disable_overlap_schedule, model.device == "cpu")
        self._deadlines: dict[Sequence, float] = {}
        self._next_expiry = math.inf
        self._live = 0
        self._next_step = 0
        self._rested = True
        self._flush_due = False

    def submit(self, client: Client, order: pb.Sequence, now: float) -> None:
        if order.id in client.sequences:
            raise ProtocolError(f"sequence id {order.id} is in use on this link")
        if fault := find_fault(order, self._model, self._capacity):
            client.progress.ended.add(id=order.id, reason=pb.END_REASON_INVALID, message=fault)
            return
        # Sequences for which a slot is free are only passing through the queue.
        if len(self._queue) >= self._max_queued + len(self._pool.free_slots):
            message = f"the queue is full (--max-queued-requests is {self._max_queued})"
            client.progress.ended.add(id=order.id, reason=pb.END_REASON_OVERLOADED, message=message)
            return
        extras = Extras(order, self._model, self._capacity) if needs_extras(order) else None
        sequence = client.sequences[order.id] = Sequence(client, order, extras)
        self._live += 1
        self._queue.add(sequence)
        if order.HasField("seconds_left"):
            deadline = self._deadlines[sequence] = now + order.seconds_left
            self._next_expiry = min(self._next_expiry, deadline)

    def cancel(self, client: Client, sequence_id: int) -> None:
        if sequence := client.sequences.get(sequence_id):
            self.totals.cancellations += 1
            self._drop(sequence)

    def disconnect(self, client: Client) -> None:
        for sequence_id in list(client.sequences):
            self.cancel(client, sequence_id)

    def execute(self, command: pb.Command) -> pb.Reply:
        if command.kind == pb.COMMAND_KIND_STATS:
            return pb.Reply(id=command.id, stats=self.stats())
        if command.kind != pb.COMMAND_KIND_FLUSH_CACHE:
            return pb.Reply(id=command.id, error=f"unknown command {command.kind}")
        if self._live:
            error = f"cannot flush the cache while requests run or wait ({self._live} now)"
            return pb.Reply(id=command.id, error=error)
        # Steps of ended sequences may still be in flight. Nothing is planned until they are back.
        self._flush_due = True
        self._flush_if_drained()
        return pb.Reply(id=command.id)

    def stats(self) -> pb.Stats:
        stats = pb.Stats(
            running=self._live - len(self._queue),
            waiting=len(self._queue),
            free_pages=len(self._pool.free_pages),
            evictable_pages=self._pool.tree.evictable_pages,
            held_pages=self._pool.num_pages - self._pool.available(),
        )
        stats.MergeFrom(self.totals)
        return stats

    def expire(self, now: float) -> None:
        if now < self._next_expiry:
            return
        for sequence in [one for one, deadline in self._deadlines.items() if deadline <= now]:
            self._end(sequence, pb.END_REASON_DEADLINE)
        earliest = min(self._deadlines.values(), default=math.inf)
        self._next_expiry = max(earliest, now + DEADLINE_GRAIN_SECONDS)

    def wake_time(self, now: float) -> float:
        """When there is something to do even if no event comes; infinite if never."""
        hold = self._pacer.hold_until
        return min(self._next_expiry, hold if hold > now else math.inf)

    def may_plan(self, now: float) -> bool:
        has_room = len(self._batch.in_flight) < self._pacer.depth
        return has_room and now >= self._pacer.hold_until and not self._flush_due

    def plan(self, now: float) -> Plan | None:
        if not self._live or not self.may_plan(now):
            return None
        in_flight = self._batch.in_flight
        step = Step(self._next_step, self._capacity.max_feed_tokens)
        self._batch.fill(step)
        if not step.size:
            return None
        if self._rested and not in_flight and step.budget > 0:
            self._pacer.gather(step.size, now)
        step.follows_rest, self._rested = self._rested, False
        self._next_step += 1
        in_flight.append(step)
        return step.seal()

    def apply(self, result: Result) -> None:
        if not self._batch.in_flight:
            raise ProtocolError(f"the worker answered step {result.step}, which was not planned")
        step = self._batch.in_flight.popleft()
        if result.readouts:
            self._take_readouts(step, result)
        self._take_tokens(step, result)
        for sequence in step.completes:
            if not sequence.ended:
                sequence.start()
                self._end(sequence, pb.END_REASON_LENGTH)
        for sequence in step.releases:
            self._batch.release(sequence)
        self._flush_if_drained()
        self._pacer.observe(step.size, result.busy_seconds)
        self.totals.steps += 1
        self.totals.fed_tokens += step.fed_tokens
        self.totals.device_busy_seconds += result.busy_seconds
        if not step.follows_rest:
            self.totals.device_idle_seconds += result.idle_seconds

    def check_for_leaks(self) -> None:
        """Raise LeakError if nothing runs and something is still held. Takes constant time."""
        if not self._live and not self._batch.in_flight:
            self._pool.check_unused()

    def _take_readouts(self, step: Step, result: Result) -> None:
        by_slot = {sequence.slot: sequence for sequence in step.samplers + step.fed_with_extras}
        for readout in result.readouts:
            sequence = by_slot.get(readout.id)
            if not sequence or not sequence.extras:
                raise ProtocolError(f"step {step.number} asked for no readout of slot {readout.id}")
            if not sequence.ended:
                sequence.start()
                sequence.extras.note(readout)
                readout.id = sequence.id
                sequence.client.progress.readouts.append(readout)

    def _take_tokens(self, step: Step, result: Result) -> None:
        logprobs = iter(result.logprobs)
        page_size = self._pool.page_size
        taken = 0
        for sequence, token in step.read(result):
            client = sequence.client
            if sequence.wants_logprobs:
                if (entry := next(logprobs, None)) is None:
                    raise ProtocolError(f"the worker sent too few logprobs in step {step.number}")
                if not sequence.ended:
                    client.progress.logprobs.append(entry)
            if sequence.ended:
                continue
            if not sequence.started:
                sequence.start()
            taken += 1
            client.ids.append(sequence.id)
            client.tokens.append(token)
            # The new token has no KV yet.
            written = len(sequence.tokens)
            sequence.tokens.append(token)
            if not written % page_size:
                self._pool.share(sequence, written)
            if token in sequence.stop_ids:
                self._end(sequence, pb.END_REASON_STOP_TOKEN)
            elif written + 1 == sequence.limit:
                self._end(sequence, pb.END_REASON_LENGTH)
        self.totals.generated_tokens += taken

    def _end(self, sequence: Sequence, reason: pb.EndReason.ValueType) -> None:
        ended = sequence.client.progress.ended
        ended.add(id=sequence.id, reason=reason, preemptions=sequence.preemptions)
        self._drop(sequence)

    def _drop(self, sequence: Sequence) -> None:
        sequence.ended = True
        del sequence.client.sequences[sequence.id]
        self._deadlines.pop(sequence, None)
        self._batch.remove(sequence)
        self._live -= 1
        if not self._live:
            self._rested = True
            self._batch.horizon.reset()

    def _flush_if_drained(self) -> None:
        if self._flush_due and not self._batch.in_flight:
            self._pool.flush()
            self._flush_due = False
