"""A scheduler with no model: each sequence repeats its prompt, one token a step.

Run as `python -m tests.gateway.echo_scheduler ADDRESS VOCAB_SIZE CONTEXT STEP_SECONDS WEIGHTS_ID`.
"""

import asyncio
import random
import sys
import time
from array import array
from contextlib import suppress

import uvloop

from radixmesh import links
from radixmesh.arrays import unpack
from radixmesh.mesh.v1 import scheduler_pb2 as pb
from radixmesh.mesh.v1.common_pb2 import Capacity, Hello, ModelInfo, Sampling, TokenLogprobs
from radixmesh.mesh.v1.scheduler_pb2_grpc import add_SchedulerServicer_to_server
from radixmesh.startup import freeze_heap

END_TOKEN = 2
CACHED_TOKENS = 1
REFUSED_SEED = 429
"""A sequence with this seed finds the queue full."""
CRASHING_SEED = 500
"""A sequence with this seed is found to crash the worker."""
_ENDS = {REFUSED_SEED: pb.END_REASON_OVERLOADED, CRASHING_SEED: pb.END_REASON_CRASHED}
UNEVEN_SEEDS = range(1000, 2000)
"""A sequence with one of these gets a random number of tokens in each step."""
HIDDEN_SIZE = 2


def logprob_at(position):
    return -(position % 64) / 8


def state_at(position):
    return [position, 0.5]


class Echo:
    def __init__(self, sequence):
        self.id = sequence.id
        self.prompt = memoryview(sequence.prompt).cast("i")
        self.length = len(unpack(sequence.output))
        self.max_tokens = sequence.max_tokens
        self.min_tokens = sequence.min_tokens
        self.stop_ids = sequence.stop_token_ids[:]
        sampling = sequence.sampling
        self.top = sampling.top_logprobs if sampling.HasField("top_logprobs") else None
        self.chosen = len(sampling.chosen_ids)
        self.scored = sequence.prompt_logprobs_start or len(self.prompt)
        has_states = sequence.HasField("hidden_states_start")
        self.states = sequence.hidden_states_start if has_states else None
        self.pace = random.Random(sampling.seed) if sampling.seed in UNEVEN_SEEDS else None
        self.started = False

    def advance(self, progress, ids, tokens):
        """Score some of the prompt, or add a token. Returns whether the sequence has ended."""
        if not self.started:
            self.started = True
            progress.started.add(id=self.id, cached_tokens=CACHED_TOKENS + self.length)
        if self.scored < len(self.prompt):
            positions = range(self.scored, len(self.prompt))[: 3 if self.pace else 512]
            logprobs = [self.logprobs(self.prompt[at], at) for at in positions]
            progress.readouts.add(id=self.id, start=self.scored, prompt_logprobs=logprobs)
            self.scored += len(positions)
            return False
        if self.states is not None:
            positions = range(self.states, len(self.prompt) + self.length)
            floats = array("f", [value for at in positions for value in state_at(at)]).tobytes()
            progress.readouts.add(id=self.id, start=self.states, hidden_states=floats)
            self.states += len(positions)
        stopped = False
        if self.max_tokens:
            ids.append(self.id)
            tokens.append(token := self.prompt[self.length % len(self.prompt)])
            if self.top is not None:
                progress.logprobs.append(self.logprobs(token, self.length))
            stopped = token in self.stop_ids and self.length >= self.min_tokens
            self.length += 1
        if ended := stopped or self.length >= self.max_tokens:
            reason = pb.END_REASON_STOP_TOKEN if stopped else pb.END_REASON_LENGTH
            progress.ended.add(id=self.id, reason=reason)
        return ended

    def logprobs(self, token, position):
        logprob = logprob_at(position)
        return TokenLogprobs(
            logprob=logprob,
            top_ids=[token, *range(100, 120)][: self.top],
            top_logprobs=[logprob, *[float("-inf")] * 20][: self.top],
            chosen_logprobs=[logprob - 1] * self.chosen,
        )


def step(echoes):
    """Advance each of `echoes`, and drop those that end."""
    progress, ids, tokens = pb.Progress(), [], []
    for echo in list(echoes.values()):
        for _ in range(echo.pace.choice([0, 1, 1, 2, 8, 1000])) if echo.pace else (0,):
            if echo.advance(progress, ids, tokens):
                del echoes[echo.id]
                break
    progress.sequence_ids.extend(ids)
    progress.token_ids.extend(tokens)
    return progress


class Link:
    def __init__(self, step_seconds):
        self.outbox = links.Outbox()
        self._step_seconds = step_seconds
        self._echoes = {}
        self._work = asyncio.Event()
        self._stats = pb.Stats()

    async def read(self, frames):
        async for orders in frames:
            for sequence in orders.submits:
                if reason := _ENDS.get(sequence.sampling.seed):
                    refusal = pb.Ended(id=sequence.id, reason=reason)
                    self.outbox.put(pb.Updates(progress=[pb.Progress(ended=[refusal])]))
                else:
                    self._echoes[sequence.id] = Echo(sequence)
                    self._work.set()
            for sequence_id in orders.cancels:
                self._stats.cancellations += self._echoes.pop(sequence_id, None) is not None
            self._stats.running = len(self._echoes)
            for command in orders.commands:
                busy = command.kind == pb.COMMAND_KIND_FLUSH_CACHE and self._echoes
                reply = pb.Reply(id=command.id, error="busy" if busy else "", stats=self._stats)
                self.outbox.put(pb.Updates(replies=[reply]))

    async def run(self):
        """An idle scheduler's first step takes no time, so that a first token times the hops."""
        while True:
            await self._work.wait()
            due = time.monotonic()
            while self._echoes:
                self.outbox.put(pb.Updates(progress=[step(self._echoes)]))
                due += self._step_seconds
                await asyncio.sleep(due - time.monotonic() if self._echoes else 0)
            self._work.clear()


class EchoScheduler:
    def __init__(self, hello, step_seconds):
        self._hello = hello
        self._step_seconds = step_seconds

    async def Link(self, frames, context):
        links.check_hello((await anext(frames)).hello)
        await context.write(pb.Updates(hello=self._hello))
        link = Link(self._step_seconds)
        with suppress(*links.BROKEN):
            await links.until_first_ends(
                link.read(frames),
                link.run(),
                link.outbox.pump(context.write),
                link.outbox.beat(pb.Updates),
            )


def greeting(vocab_size, context, weights_id="echo"):
    model = ModelInfo(
        path="echo",
        weights_id=weights_id,
        vocab_size=vocab_size,
        hidden_size=HIDDEN_SIZE,
        context_length=context,
        end_token_ids=[END_TOKEN],
        default_sampling=Sampling(temperature=1, top_p=1),
    )
    capacity = Capacity(page_size=16, num_pages=1 << 20, num_slots=512, max_feed_tokens=8192)
    return Hello(protocol=links.PROTOCOL, model=model, capacity=capacity)


async def main(address, vocab_size, context, step_seconds, weights_id):
    hello = greeting(int(vocab_size), int(context), weights_id)
    scheduler = EchoScheduler(hello, float(step_seconds))
    async with links.listen(address, lambda s: add_SchedulerServicer_to_server(scheduler, s)):
        freeze_heap()
        await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
