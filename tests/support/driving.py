"""Drives an engine with hand-made plans, and compares what it says with transformers."""

import random
from dataclasses import dataclass, field

import torch

from radixmesh.arrays import ADVANCE, pack, unpack
from radixmesh.mesh.v1.common_pb2 import Sampling
from radixmesh.mesh.v1.worker_pb2 import Plan


@dataclass
class Job:
    prompt: list
    steps: int
    sampling: Sampling = field(default_factory=lambda: Sampling(top_p=1, top_logprobs=5))
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)


def make_plans(capacity, jobs, seed=0):
    """Plans, each with the jobs that it samples for. Equal prefixes share their full pages.

    No window page is taken back, and a model with states shares nothing.
    """
    size, pages = capacity.page_size, min(capacity.num_pages, capacity.num_window_pages or 1 << 30)
    free = random.Random(seed).sample(range(pages), pages)
    known, done, tables = {}, [None] * len(jobs), [[] for _ in jobs]
    totals = [len(job.prompt) + job.steps - 1 for job in jobs]
    number = 0
    while done != totals:
        plan, sampled, budget = Plan(step=number), [], capacity.max_feed_tokens
        spans, writes, tokens = [], [], []
        for slot, job in enumerate(jobs):
            table, prompt = tables[slot], job.prompt
            if done[slot] is None and budget:
                plan.admissions.add(slot=slot, sampling=job.sampling)
                while (end := len(table) * size + size) < len(prompt) and (*prompt[:end],) in known:
                    writes += slot, len(table), known[*prompt[:end]]
                    table.append(writes[-1])
                done[slot] = len(table) * size
            start = done[slot]
            if start is None or start == totals[slot] or (start < len(prompt) and not budget):
                continue
            count = min(len(prompt) - start, budget) if start < len(prompt) else 1
            done[slot] = end = start + count
            while len(table) * size < end:
                writes += slot, len(table), free.pop()
                table.append(writes[-1])
            if start < len(prompt):
                budget -= count
                tokens += prompt[start:end]
                for index in () if capacity.num_states else range(start // size, end // size):
                    known.setdefault((*prompt[: index * size + size],), table[index])
            spans += slot, start if start < len(prompt) else ADVANCE, count, end >= len(prompt)
            sampled += [job] * (end >= len(prompt))
        plan.spans, plan.page_writes, plan.tokens = pack(spans), pack(writes), pack(tokens)
        if capacity.window:
            writes[2::3] = [pages - 1 - page for page in writes[2::3]]
            plan.window_writes = pack(writes)
        number += 1
        yield plan, sampled


def run_jobs(engine, jobs):
    run_plans(engine, list(make_plans(engine.capacity, jobs)))
    return jobs


def run_plans(engine, plans):
    """Launch every step before reading any result, as far ahead as a scheduler could run."""
    for plan, _ in plans:
        engine.launch(plan)
    results = []
    while engine.in_flight:
        results += engine.collect()
    for (_, sampled), result in zip(plans, results, strict=True):
        logprobs = iter(result.logprobs)
        for job, token in zip(sampled, unpack(result.tokens).tolist(), strict=True):
            job.tokens.append(token)
            if job.sampling.HasField("top_logprobs"):
                job.logprobs.append(next(logprobs))


def shared_prefix_jobs(vocabulary, lengths, steps, seed=0):
    """A job for each (tokens of a common prefix, own tokens)."""
    rng = random.Random(seed)
    prefix = rng.choices(range(vocabulary), k=max(shared for shared, _ in lengths))
    return [
        Job(prefix[:shared] + rng.choices(range(vocabulary), k=own), steps)
        for shared, own in lengths
    ]


@torch.inference_mode()
def logprob_error(model, jobs):
    """The largest difference from `model`, over the sampled and the likeliest tokens."""
    errors = []
    for job in jobs:
        ids = torch.tensor([job.prompt + job.tokens[:-1]], device=model.device)
        expected = model(ids, logits_to_keep=job.steps).logits[0].float().log_softmax(-1).cpu()
        for row, token, got in zip(expected, job.tokens, job.logprobs, strict=True):
            ours = torch.tensor([got.logprob, *got.top_logprobs])
            errors.append(row[[token, *got.top_ids]] - ours)
            errors.append(row.topk(len(got.top_ids)).values - ours[1:])
    return torch.cat(errors).abs().max().item()
