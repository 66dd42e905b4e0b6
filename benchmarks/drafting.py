"""What a draft model costs the worker, with random weights and no mesh around it.

python -m benchmarks.drafting benchmarks/shapes/llama-3.1-8b eagle3 \
    benchmarks/shapes/llama-3.1-8b-eagle3

First steps without drafts, beside those of a worker that has no drafter. Then rounds of drafting
and verifying, in which the drafts are replaced so that half of them are right. A round
includes the scheduler's work, which a server does in another process.
"""

import argparse
import random
import time
from dataclasses import replace
from itertools import pairwise
from statistics import median

from benchmarks.steps import plans_of, run
from radixmesh.services.worker.engine import Engine
from radixmesh.services.worker.loading import load_engine
from radixmesh.services.worker.speculation.speculator import Speculator
from radixmesh.settings import Settings
from tests.support.drafting import always_draft
from tests.support.replica import Replica, order


def busy(engine: Engine, case: str) -> float:
    before, plans = plans_of(engine, case)
    run(engine, before)
    return 1e3 * median(result.busy_seconds for result in run(engine, plans)[0])


def rounds(plain: Engine, engine: Engine, batch: int, depth: int, length: int) -> None:
    prompts = [random.choices(range(10_000), k=length) for _ in range(batch)]
    # So hot that the noise decides, and rounding does not.
    orders = [order(prompt, 40 + 20 * depth, temperature=1e4) for prompt in prompts]
    answers = Replica("", plain).run(*orders)
    texts = {(*one[:4],): one + answer.tokens for one, answer in zip(prompts, answers, strict=True)}
    drafter, marks = always_draft(engine).feature(Speculator).drafter, []

    def grade(story, most):
        story.rates = [1] * depth + [0]
        return 1

    def draft(stories, lengths):
        began = time.perf_counter()
        type(drafter).draft(drafter, stories, lengths)
        if lengths == [depth] * batch:
            marks.append((began, time.perf_counter() - began))
        texts_ahead = (texts[*story.tokens(0, 4)][len(story) :] for story in stories)
        return [
            (ahead[: length // 2] + [0] * length)[:length]
            for ahead, length in zip(texts_ahead, lengths, strict=True)
        ]

    drafter.grade, drafter.draft = grade, draft
    engine.reset()
    Replica("", engine).run(*orders)
    whole = median(second[0] - first[0] for first, second in pairwise(marks))
    drafting = median(seconds for _, seconds in marks)
    print(f"{batch} x {depth} drafts: {1e3 * drafting:.3f} ms, of a round of {1e3 * whole:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "shape", "algorithm", "draft":
        parser.add_argument(name)
    parser.add_argument("--cases", nargs="*", default=["1x400", "64x400", "1x2048:prefill"])
    parser.add_argument("--rounds", nargs="*", default=["1x1", "1x4", "1x7", "8x4"])
    parser.add_argument("--prompt", type=int, default=400)
    options = parser.parse_args()
    sizes = {"max_running_requests": 64, "chunked_prefill_size": 2048, "max_total_tokens": 40_000}
    settings = Settings(options.shape, load_format="dummy", **sizes)
    flags = {
        "speculative_algorithm": options.algorithm,
        "speculative_draft_model_path": options.draft,
    }
    plain, engine = load_engine(settings), load_engine(replace(settings, **flags))
    for case in options.cases:
        without, beside = busy(plain, case), busy(engine, case)
        print(f"{case}: {beside:.3f} ms, and {without:.3f} with no drafter")
    for case in options.rounds:
        rounds(plain, engine, *map(int, case.split("x")), options.prompt)


if __name__ == "__main__":
    main()
