"""Speculation that does not depend on timing: every draft is verified, and may be scripted."""

import random

from radixmesh.arrays import pack
from radixmesh.services.worker.speculation import Drafter
from radixmesh.services.worker.speculation.prices import Prices
from radixmesh.services.worker.speculation.speculator import Speculator


class Free(Prices):
    def choose(self, chances, batch, room):
        return [min(len(own), room // len(chances)) for own in chances]


def always_draft(engine):
    speculator = engine.feature(Speculator)
    speculator.prices, speculator.drafter.rates = Free(False), [1] * 40
    return engine


class Scripted(Drafter):
    """Each draft is that of the text which a story begins, with a chance of `right`."""

    rates = (1,) * 40

    def __init__(self, texts, right, vocabulary):
        self._texts, self._right, self._vocabulary = texts, right, vocabulary
        self._rng = random.Random(0)
        self.drafted = 0

    def grade(self, story, most):
        story.rates = list(self.rates)
        return 1

    def draft(self, stories, lengths):
        drafts = [self._draft(*each) for each in zip(stories, lengths, strict=True)]
        self.drafted += sum(map(len, drafts))
        return drafts

    def _draft(self, story, length):
        text = next((text for text in self._texts if pack(text).startswith(story.text)), [])
        length = length if self._rng.random() < 0.8 else self._rng.randint(0, length)
        return [
            token if self._rng.random() < self._right else (token + 1) % self._vocabulary
            for token in text[len(story) :][:length]
        ]


def script(engine, texts, right):
    always_draft(engine).feature(Speculator).drafter = Scripted(
        texts, right, engine.info.vocab_size
    )
