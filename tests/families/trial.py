"""What every family goes through."""

from radixmesh.services.worker.loading import load_engine
from radixmesh.settings import Settings
from tests.families.tiny import VOCABULARY
from tests.support.driving import Job, shared_prefix_jobs
from tests.support.scheduled import Scheduled

SIZES = {
    "page_size": 4,
    "max_total_tokens": 224,
    "max_running_requests": 8,
    "chunked_prefill_size": 23,
    "context_length": 200,
}


def load(folder, **settings):
    return load_engine(Settings(str(folder), **({"dtype": "float32"} | SIZES | settings)))


def full_trial(engine):
    """Jobs that ran in a batch, in chunks, from the cache and after a preemption."""
    driver = Scheduled(engine)
    first = shared_prefix_jobs(VOCABULARY, [(30, 3), (30, 41), (13, 1), (0, 1)], 6)
    before = driver.run(first)
    again = [Job([*job.prompt, *job.tokens, 7, 8], 3) for job in first[:2]]
    assert driver.run(again).cached_tokens >= before.cached_tokens + 96
    crowd = shared_prefix_jobs(VOCABULARY, [(0, 22), (0, 25), (0, 18), (0, 21), (0, 20)], 30, 1)
    # If every layer has a window, no crowd outgrows the pool.
    midway = driver.scheduler.stats().steps + 20 if engine.capacity.window else None
    assert driver.run(crowd, preempt_at=midway).preemptions
    return first + again + crowd


def short_trial(engine):
    """For Triton's interpreter: a prompt in two chunks, beside single rows."""
    jobs = shared_prefix_jobs(VOCABULARY, [(0, 2), (0, 29)], 3)
    Scheduled(engine).run(jobs)
    return jobs
