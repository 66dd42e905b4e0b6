"""The same requests alone and in company, and where their bits differ."""

import random

from radixmesh.arrays import unpack
from radixmesh.services.worker.speculation.speculator import Speculator
from tests.families.tiny import VOCABULARY
from tests.support.drafting import script
from tests.support.replica import Replica, order

_DRAWS = [
    {},
    {"temperature": 0.8, "top_p": 0.9, "top_logprobs": 9},
    {"temperature": 1, "min_p": 0.05, "top_p": 0.8, "frequency_penalty": 0.3},
    {"temperature": 1.2, "top_k": 20, "repetition_penalty": 1.2, "logit_bias": {5: 2}},
]


def random_orders(seed, count=4, longest=70, steps=6, vocabulary=VOCABULARY):
    """Most begin alike, and all repeat themselves, so that there is something to draft."""
    rng = random.Random(seed)
    common, orders = rng.choices(range(vocabulary), k=longest), []
    for number in range(count):
        length = longest if number == 0 else rng.randint(1, longest)
        prompt = common[: rng.randrange(length)]
        prompt += rng.choices(common[:9], k=length - len(prompt))
        fields = {"seed": number, "top_logprobs": 3} | _DRAWS[number % len(_DRAWS)]
        orders.append(order(prompt, rng.randint(steps // 2 + 1, steps), **fields))
    return orders


def differences(engine, orders, crowd=(), **flags):
    """By circumstance, how the answers differ from those that each order gets alone.

    If the engine speculates, it does so in all but those.
    """
    found = {}

    def run(orders):
        return Replica("", engine, **flags).run(*map(_copy, orders))

    def compare(name, answers, expected):
        pairs = enumerate(zip(answers, expected, strict=True))
        if wrong := [f"{at}: {what}" for at, pair in pairs if (what := difference(*pair))]:
            found[name] = wrong

    if engine.feature(Speculator):
        script(engine, [], right=0)
    alone = [run([one])[0] for one in orders]
    if engine.feature(Speculator):
        script(engine, [unpack(one.order.prompt).tolist() + one.tokens for one in alone], right=0.7)
        drafting = Replica("", engine, **flags)
        compare("with drafts", [drafting.run(_copy(one))[0] for one in orders], alone)
        assert 0 < drafting.core.stats().accepted_tokens < drafting.core.stats().draft_tokens
    replica = Replica("", engine, **flags)
    together = replica.run(*map(_copy, [*crowd, *orders]))
    compare("in a batch", together[-len(orders) :], alone)
    compare("from the cache", replica.run(*map(_copy, orders[::-1])), alone[::-1])
    if not all(len(answer.tokens) > 1 for answer in alone):
        return found
    # As after a preemption or a failover: what was decoded is now part of a prompt.
    kept = [len(answer.tokens) - 2 or 1 for answer in alone]
    rests = run([answer.continued(at) for answer, at in zip(alone, kept, strict=True)])
    for rest, answer, at in zip(rests, alone, kept, strict=True):
        rest.tokens[:0], rest.logprobs[:0] = answer.tokens[:at], answer.logprobs[:at]
    compare("continued", rests, alone)
    # As a trainer scores a rollout.
    scored = run([_scoring(answer) for answer in alone])
    for again, answer in zip(scored, alone, strict=True):
        again.tokens, again.logprobs = answer.tokens, again.prompt_logprobs
    compare("scored as a prompt", scored, alone)
    return found


def difference(answer, expected):
    if answer.pooled != expected.pooled:
        return "pooled"
    for at, (one, other) in enumerate(zip(answer.logprobs, expected.logprobs, strict=False)):
        if one != other:
            values = zip(*([x.logprob, *x.top_logprobs] for x in (one, other)), strict=True)
            return f"logprobs of token {at}, by {max(abs(a - b) for a, b in values):.1e}"
    same = answer.tokens == expected.tokens and len(answer.logprobs) == len(expected.logprobs)
    return None if same else "tokens"


def _scoring(answer):
    again = _copy(answer.order)
    again.prompt_logprobs_start = len(unpack(again.prompt))
    again.prompt += answer.continued(len(answer.tokens)).output
    again.max_tokens = 0
    again.ClearField("guide")
    return again


def _copy(one):
    return type(one).FromString(one.SerializeToString())
