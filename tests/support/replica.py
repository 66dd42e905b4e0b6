"""The real scheduler and a real engine in one process, and what transformers says they owe."""

import os
from collections import deque
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import torch
import transformers

from radixmesh.arrays import pack, unpack
from radixmesh.kernels.draws import gumbel, noise_keys
from radixmesh.mesh.v1 import scheduler_pb2 as pb
from radixmesh.services.scheduler.core import Scheduler
from radixmesh.services.scheduler.sequence import Client
from radixmesh.services.worker.loading import load_engine
from radixmesh.services.worker.moving.mover import Mover
from radixmesh.services.worker.ranks.joining import SHARE_GPU
from radixmesh.settings import Settings

_SAMPLING = set(pb.Sequence().sampling.DESCRIPTOR.fields_by_name)


def order(prompt, max_tokens=0, **fields):
    """`fields` are those of a Sequence and of its Sampling."""
    sampling = {"top_p": 1} | {key: fields.pop(key) for key in _SAMPLING & set(fields)}
    return pb.Sequence(prompt=pack(prompt), max_tokens=max_tokens, sampling=sampling, **fields)


@dataclass
class Answer:
    order: pb.Sequence
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    hidden_states: bytes = b""
    pooled: bytes = b""
    cached_tokens: int | None = None
    forced: int = 0
    verified: list = field(default_factory=list)
    ended: pb.Ended | None = None

    def continued(self, kept):
        """The order that a gateway sends again once it has `kept` tokens."""
        again = pb.Sequence()
        again.CopyFrom(self.order)
        again.output = pack(self.tokens[:kept])
        again.ClearField("prompt_logprobs_start")
        if again.HasField("hidden_states_start"):
            again.hidden_states_start = len(again.prompt) // 4 + kept - 1
        return again


def floats(data):
    return torch.from_numpy(np.frombuffer(data, "<f4").copy())


class Replica:
    """Runs three steps ahead. On a GPU, a launch that waits for the device fails."""

    def __init__(self, folder, engine=None, **flags):
        settings = Settings(str(folder), **flags)
        self.engine = engine or load_engine(settings)
        self.core = Scheduler(settings, self.engine.info, self.engine.capacity)
        self._ids = count()

    def run(self, *orders, may_fail=False):
        client, answers, now = Client(), {}, 0
        for one in orders:
            one.id = next(self._ids)
            answers[one.id] = Answer(one)
            self.core.submit(client, one, now)
        results, plans = [], deque()
        copied, pool = deque(), self.core.pools[0]
        if mover := self.engine.feature(Mover):
            mover.answer = copied.append
        while client.sequences or self.engine.in_flight or results or plans or pool.parcels:
            now += 1
            plans += self._prepare_guides()
            while copied:
                self.core.take_copied(copied.popleft())
            while plan := self.core.plan(now):
                plans += [plan, *self._prepare_guides()]
            with _never_waiting(self.engine):
                self.engine.finish()
                while plans and not (self.engine.unfinished or self.engine.needs_results(plans[0])):
                    self.engine.launch(plans.popleft())
            results += self.engine.collect()
            if results:
                results[0].busy_seconds = 0
                self.core.apply(results.pop(0))
        self.core.check_for_leaks()
        _hear(answers, client.take_progress(), self.engine.info.hidden_size)
        self._prepare_guides()
        assert may_fail or not any(answer.ended.message for answer in answers.values())
        return list(answers.values())

    def _prepare_guides(self):
        """Returns the plans of copies."""
        plans = []
        frames = self.core.preparations.frames
        while frames:
            frame = frames.pop(0)
            plans += frame.plans
            self.engine.forget(frame.forgotten)
            for outcome in map(self.engine.prepare, frame.preparations):
                self.core.take_prepared(outcome.result() if type(outcome) is Future else outcome)
        return plans


@contextmanager
def _never_waiting(engine):
    # Ranks that share a GPU use gloo, which waits for the device.
    if engine.backend.asynchronous and SHARE_GPU not in os.environ:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if engine.backend.asynchronous:
            torch.cuda.set_sync_debug_mode("default")


def _hear(answers, progress, hidden_size):
    for started in progress.started:
        answers[started.id].cached_tokens = started.cached_tokens
        answers[started.id].forced = started.forced_tokens
    for index in progress.forced:
        answers[progress.sequence_ids[index]].forced += 1
    for step in progress.verified:
        answers[step.id].verified.append(step)
    for readout in progress.readouts:
        answer = answers[readout.id]
        if readout.prompt_logprobs:
            assert readout.start == answer.order.prompt_logprobs_start + len(answer.prompt_logprobs)
        if readout.hidden_states:
            have = len(answer.hidden_states) // (4 * hidden_size)
            assert readout.start == answer.order.hidden_states_start + have
        answer.prompt_logprobs += readout.prompt_logprobs
        answer.hidden_states += readout.hidden_states
        answer.pooled += readout.pooled
    logprobs = iter(progress.logprobs)
    for id, token in zip(progress.sequence_ids, progress.token_ids, strict=True):
        answers[id].tokens.append(token)
        if answers[id].order.sampling.HasField("top_logprobs"):
            answers[id].logprobs.append(next(logprobs))
    for ended in progress.ended:
        answers[ended.id].ended = ended


@torch.inference_mode()
def check(model, answer, tolerance=1e-3, draws=True, mask=None):
    """Compare all of `answer` with one pass of `model` over its tokens.

    `mask` takes the output so far, and gives what to add to the logits.
    """
    order, sampling = answer.order, answer.order.sampling
    prompt, earlier = unpack(order.prompt).tolist(), unpack(order.output).tolist()
    ids = prompt + earlier + answer.tokens
    inputs = model.get_input_embeddings()(torch.tensor(ids[: len(ids) - bool(answer.tokens)]))
    if order.prompt_embeddings:
        inputs[: len(prompt)] = floats(order.prompt_embeddings).view(len(prompt), -1)
    hidden = model.base_model(inputs_embeds=inputs[None]).last_hidden_state[0]
    logits = model.lm_head(hidden)
    drawn = range(len(prompt) + len(earlier), len(ids))
    stopped = answer.ended.reason == pb.END_REASON_STOP_TOKEN
    assert stopped or len(ids) == len(prompt) + order.max_tokens

    scored = list(zip(drawn, answer.logprobs, strict=sampling.HasField("top_logprobs")))
    if order.HasField("prompt_logprobs_start"):
        positions = range(order.prompt_logprobs_start, len(prompt))
        scored += zip(positions, answer.prompt_logprobs, strict=True)
    for position, got in scored:
        row = logits[position - 1].log_softmax(0)
        named = row[[ids[position], *sampling.chosen_ids, *got.top_ids]]
        expected = torch.cat([named, row.topk(sampling.top_logprobs).values])
        ours = [got.logprob, *got.chosen_logprobs, *got.top_logprobs, *got.top_logprobs]
        torch.testing.assert_close(torch.tensor(ours), expected, atol=tolerance, rtol=0)
    wanted = hidden[
        order.hidden_states_start if order.HasField("hidden_states_start") else len(ids) :
    ]
    ours = floats(answer.hidden_states).view(wanted.shape)
    torch.testing.assert_close(ours, wanted, atol=tolerance, rtol=0)
    for position in drawn if draws else ():
        output = ids[len(prompt) : position]
        scores = _scores(
            order, logits[position - 1] + (mask(output) if mask else 0), prompt, output
        )
        assert scores[ids[position]] >= scores.max() - tolerance, f"wrong draw at {position}"


def _scores(order, logits, prompt, output):
    """With their noise, so that the best is the draw."""
    sampling = order.sampling
    seen = torch.tensor([output if order.prompt_embeddings else prompt + output], dtype=torch.long)
    penalty = transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty or 1.0)
    scores = penalty(seen, logits[None])
    for token in set(output):
        scores[0, token] -= sampling.presence_penalty
        scores[0, token] -= sampling.frequency_penalty * output.count(token)
    for token, bias in sampling.logit_bias.items():
        scores[0, token] += bias
    if len(output) < order.min_tokens:
        scores[0, [token for token in order.stop_token_ids if 0 <= token < len(logits)]] = -np.inf
    if not sampling.temperature:
        return scores[0]
    scores /= sampling.temperature
    allowed = torch.stack(
        [
            transformers.TopKLogitsWarper(sampling.top_k or len(logits))(seen, scores),
            transformers.TopPLogitsWarper(sampling.top_p)(seen, scores),
            transformers.MinPLogitsWarper(sampling.min_p)(seen, scores),
        ]
    ).amin(0)
    position = np.array([len(prompt) + len(output)], np.int32)
    key = int(noise_keys(np.array([sampling.seed], np.uint64), position)[0])
    return allowed[0] + torch.from_numpy(gumbel(key, np.arange(len(logits), dtype=np.uint32)))
