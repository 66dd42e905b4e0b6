"""Tiny targets with what drafts for them, and a way to see and to steer the drafts."""

import random
from functools import cache, partial

import pytest
import torch

from radixmesh.arrays import unpack
from radixmesh.services.worker.slots import ragged_range
from radixmesh.services.worker.speculation.speculator import Speculator
from tests.families import CASES
from tests.families.tiny import VOCABULARY, case
from tests.speculation import heads
from tests.support import replica as support
from tests.support.drafting import always_draft
from tests.support.replica import Replica

order = partial(support.order, temperature=1, top_logprobs=1)
PROMPT = random.Random(0).choices(range(VOCABULARY), k=70)
SPARSE = {"index_topk": 11, "index_n_heads": 28, "index_head_dim": 22}
TARGETS = CASES | {
    "deep": case("llama", num_hidden_layers=8),
    "windows": case("mistral", num_hidden_layers=4, sliding_window=9),
}
PAIRS = {
    "standalone": ("deep", lambda folder, _: heads.standalone(CASES["gemma3"](folder))),
    "standalone padded": (
        "llama",
        lambda folder, _: heads.standalone(case("qwen2", vocab_size=320)(folder)),
    ),
    "standalone short": (
        "windows",
        lambda folder, _: heads.standalone(case("qwen3", vocab_size=280)(folder)),
    ),
    "eagle": ("qwen2", heads.eagle),
    "eagle sglang": ("windows", partial(heads.eagle, authors=False)),
    "eagle3": ("deep", heads.eagle3),
    "eagle3 specforge": ("windows", partial(heads.eagle3, layout="specforge")),
    "eagle3 speculators": ("windows", partial(heads.eagle3, layout="speculators")),
    "nextn": ("deepseek_v3", heads.nextn),
    "nextn own": ("deepseek_v32", partial(heads.nextn, **SPARSE)),
}


def start(folder, **flags):
    sizes = {"max_total_tokens": 1024, "page_size": 4, "max_running_requests": 16}
    sizes |= {"chunked_prefill_size": 32, "context_length": 160}
    return Replica(folder, **{"dtype": "float32"} | sizes | flags)


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    @cache
    def write(name):
        """The target's folder and model, the flags for drafts, and the drafts' reference."""
        (kind, make), root = PAIRS[name], tmp_path_factory.mktemp("pair")
        model = TARGETS[kind](root / "target")
        flags = {"speculative_algorithm": name.split()[0], "speculative_num_steps": 3}
        if name.endswith("own"):
            return root / "target", model, flags, make(root / "draft", model, root / "target")
        flags["speculative_draft_model_path"] = str(root / "draft")
        return root / "target", model, flags, make(root / "draft", model)

    return write


class Watched:
    """Has every draft verified, notes its logits, and may then put another in its place."""

    def __init__(self, engine):
        self.drafter = drafter = always_draft(engine).feature(Speculator).drafter
        self.texts, self.right, self.rounds, self.fed = [], 0, [], []
        self._draft, self._backend = drafter.draft, drafter.backend
        self._rng, self.asynchronous = random.Random(0), drafter.backend.asynchronous
        drafter.draft, drafter.grade, drafter.backend = self.draft, self.grade, self

    def grade(self, story, most):
        story.rates = [1]
        return 1

    def forward(self, step):
        self.fed += ragged_range(step.starts, step.counts).tolist()
        return self._backend.forward(step)

    def sample(self, step, states):
        sampled = self._backend.sample(step, states)
        for slot, row in zip(step.slots.tolist(), states.rows.tolist(), strict=True):
            self._logits[slot].append(sampled.logits[row].clone())
        return sampled

    def draft(self, stories, lengths):
        self._logits = {story.slot: [] for story in stories}
        drafts = self._draft(stories, lengths)
        for story, own in zip(stories, drafts, strict=True):
            known = story.tokens(0)
            self.rounds.append((known, own, self._logits[story.slot]))
        return [
            self._mend(story.tokens(0), own) for story, own in zip(stories, drafts, strict=True)
        ]

    def _mend(self, known, drafts):
        text = next((text for text in self.texts if text[: len(known)] == known), [])
        return [
            token if self._rng.random() < self.right else (token + 1) % VOCABULARY
            for token in text[len(known) :][: len(drafts)]
        ] or drafts

    def error(self, reference, every=1):
        """Of the logits since the last call, in their deviations. A draft may stand for padding."""
        worst, rounds, self.rounds = 0.0, self.rounds, []
        assert rounds
        for known, drafts, found in rounds[::every]:
            for draft, ours, theirs in zip(drafts, found, reference(known, drafts), strict=True):
                ours, theirs = ours[: len(theirs)].float().cpu(), theirs[: len(ours)]
                assert ours.isinf().equal(theirs.isinf())
                ours, theirs = ours[ours.isfinite()], theirs[ours.isfinite()]
                worst = max(worst, ((ours - theirs).abs().max() / theirs.std()).item())
                if draft == VOCABULARY - 1:
                    break
        return worst


def texts_of(answers):
    return [unpack(one.order.prompt + one.order.output).tolist() + one.tokens for one in answers]


def orders(steps):
    return [
        order(PROMPT, steps, temperature=0),
        order(PROMPT[:41], steps + 2, seed=3, top_k=40, top_p=0.9, prompt_logprobs_start=38),
        order([5], steps - 3, frequency_penalty=1),
    ]


def watched_trial(engine):
    watched = Watched(engine)
    answers = Replica("", engine).run(order(PROMPT[:21], 8))
    return answers, [(*own, torch.stack(logits).tolist()) for *own, logits in watched.rounds]
