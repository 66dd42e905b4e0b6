"""The published GPT-2, which has no family here."""

import transformers

from radixmesh.checkpoint import locate
from tests.families.trial import load
from tests.support.driving import Job, logprob_error
from tests.support.scheduled import Scheduled


def test_it_runs_as_the_modules_of_transformers(caplog):
    folder = locate("openai-community/gpt2", None, weights=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    engine = load(folder, device="cpu", dtype="auto", chunked_prefill_size=5)
    assert "GPT2LMHeadModel runs as the modules of transformers" in caplog.text
    week = tokenizer.encode("Monday, Tuesday, Wednesday, Thursday, Friday,")
    jobs, driver = [Job(week, 3), Job(week[:4], 3), Job(week[:9], 2)], Scheduled(engine)
    driver.run(jobs[:2])
    assert driver.run(jobs[2:]).cached_tokens == 8
    assert tokenizer.decode(jobs[0].tokens) == " Saturday, Sunday"
    assert logprob_error(transformers.AutoModelForCausalLM.from_pretrained(folder), jobs) < 1e-3
