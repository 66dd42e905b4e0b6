"""The checkpoints that write_checkpoints.py had libraries write."""

import json
from pathlib import Path

from radixmesh.mesh.v1.common_pb2 import Sampling
from tests.support.driving import Job
from tests.support.scheduled import Scheduled

FOLDER = Path(__file__).parent / "checkpoints"
KEPT = sorted(path.name for path in FOLDER.iterdir())
KEPT_TOLERANCE = 0.02
"""Those libraries compute in float16."""


def kept_error(name, engine):
    expected = json.loads((FOLDER / name / "expected.json").read_text())
    jobs = [Job(prompt, 1, Sampling(top_p=1, top_logprobs=20)) for prompt in expected["prompts"]]
    Scheduled(engine).run(jobs)
    return max(
        abs(row[token] - logprob)
        for row, job in zip(expected["logprobs"], jobs, strict=True)
        for token, logprob in zip(
            job.logprobs[0].top_ids, job.logprobs[0].top_logprobs, strict=True
        )
    )
