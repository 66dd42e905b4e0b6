"""What a row's mesh goes through. Each stage also shows that its features were at work."""

import os
import random
import re
import signal
from dataclasses import dataclass
from itertools import cycle

import psutil
import torch

from radixmesh import Media
from radixmesh.client import Request
from tests.media.samples import noise, picture
from tests.monitoring.test_series import Scrape, gains
from tests.support.mesh import wait_until

PAGE, PROMPT, OUTPUT, POOL = 8, 72, 80, 384
"""The pool has room for all four prompts, but not for three whole answers."""

_FREE, _FORCED = 6, "-and-"
_FIRST_LETTER = ord("!")
"""Of the token 0. The rest of ASCII follows it."""

_TOLERANCE = 5e-4
_ROUNDED_TOLERANCE = 0.05
"""In FP8 KV, a number may round the other way. That shifts what follows, and may change experts."""


@dataclass
class Ask:
    prompt: list
    adapter: str | None = None
    picture: object = None
    letters: str = ""
    """The first and the last of those that its grammar leaves to the model, if it has one."""
    temperature: float = 0
    logprobs: bool = True
    """Without them, a grammar's forced tokens are jumped over."""

    def request(self, output=(), **options):
        options |= {"adapter": self.adapter, "temperature": self.temperature, "seed": 1}
        if self.picture:
            options["media"] = Media(picture(self.picture))
        if self.logprobs:
            options["top_logprobs"] = 3
        if self.letters:
            options["regex"] = f"([{'-'.join(self.letters)}]{{{_FREE}}}{_FORCED}){{20}}"
        else:  # So that those with every feature are the ones to be preempted.
            options |= {"priority": 1, "ignore_eos": True}
        return Request([*self.prompt, *output], **options)

    def allowed(self, shape):
        mask = torch.full(shape, not self.letters)
        ranges = [self.letters] * _FREE + [letter * 2 for letter in _FORCED]
        for row, ends in zip(mask, cycle(ranges) if self.letters else (), strict=False):
            first, last = (ord(letter) - _FIRST_LETTER for letter in ends)
            row[first : last + 1] = True
        return mask


class Trial:
    def __init__(self, features, reference, mesh, client):
        self._features, self._reference, self._mesh = features, reference, mesh
        self._client, self._rng = client, random.Random(0)
        first, second = [*reference.adapters] or [None, None]
        one, other = (noise(40, 24, seed) if "media" in features else None for seed in (0, 1))
        # All begin alike, and two have the same prompt for different adapters.
        shared = self._prompt(one)
        # Else two share a picture, and the later waits for the other's hand-over. That is the one
        # that jumps: a deep pipeline holds so many pages for it that none could start after it.
        third, last = (one, other) if first else (other, one)
        self._asks = [
            Ask(self._prompt(None)),
            Ask(shared, first, one, "ac"),
            Ask(shared if first else self._prompt(third), second, third, "!~", temperature=0.7),
            Ask(self._prompt(last), first, last, "az", logprobs=False),
        ]

    def run(self):
        workers = self._workers()
        assert len(workers) == (1 + ("roles" in self._features)) * (1 + ("ranks" in self._features))
        self._one_by_one()
        self._client.generate(self._letters(POOL - PAGE), max_tokens=1)  # It evicts all else.
        results = self._crowd()
        assert not re.search("Traceback|has failed", self._mesh.log())
        if "determinism" in self._features:
            self._score_again(results)
        if "kill" in self._features:
            self._kill(workers[-1], results)
        wait_until(lambda: not Scrape(self._mesh.url)("sglang:num_used_tokens"), 10)
        assert "LeakError" not in self._mesh.log()

    def _one_by_one(self):
        for ask in self._asks:
            with gains(self._mesh.url) as gain:
                [result] = self._client.generate_batch([ask.request()], max_tokens=12)
            self._check(ask, result, 12)
            if "roles" in self._features:
                # Pages that an earlier prompt has brought do not cross again.
                assert gain("radixmesh_kv_transferred_tokens_total") >= 2 * PAGE

    def _crowd(self):
        with gains(self._mesh.url) as gain:
            results = self._all_at_once()
        _, *guided = results
        assert any(each.timings.preemptions for each in guided), [each.timings for each in results]
        assert guided[-1].usage.forced
        if "host" in self._features:
            assert [result.usage.cached for result in results] == [PROMPT - PAGE] * len(results)
            assert gain("sglang:cached_tokens_total", cache_source="host") >= 2 * PROMPT
        elif "roles" in self._features:
            assert gain("radixmesh_kv_transferred_tokens_total") >= 2 * PROMPT
        if {"ngram", "draft"} & {*self._features}:
            accepted = sum(result.usage.accepted for result in guided)
            assert 0 < accepted < sum(result.usage.drafted for result in guided)
        return results

    def _score_again(self, results):
        """As one prompt, alone and with no cache, an answer has the bits that it was drawn with."""
        for ask, result in zip(self._asks[1:3], results[1:3], strict=True):
            options = {"prompt_logprobs_start": PROMPT, "cache_salt": "again", "max_tokens": 1}
            [again] = self._client.generate_batch([ask.request(result.token_ids, **options)])
            assert again.prompt_logprobs == result.logprobs

    def _kill(self, worker, undisturbed):
        def kill(update):
            if update.position and len(update.result.token_ids) >= PAGE and not killed:
                os.kill(worker, signal.SIGKILL)
                killed.append(worker)

        killed = []
        with gains(self._mesh.url) as gain:
            results = self._all_at_once(kill)
        assert gain("radixmesh_recoveries_total", lost="replica") >= 2
        if "determinism" in self._features:
            assert [each.choices for each in results] == [each.choices for each in undisturbed]

    def _all_at_once(self, watch=lambda update: None):
        results = [None] * len(self._asks)
        requests = [ask.request() for ask in self._asks]
        for update in self._client.stream_batch(requests, max_tokens=OUTPUT):
            update.check()
            watch(update)
            results[update.position] = update.result
        errors = [self._check(*each, OUTPUT) for each in zip(self._asks, results, strict=True)]
        # Were the KV not rounded as the reference's is, all with logprobs would be off.
        assert min(each.median() for each in errors[:-1]) < _TOLERANCE
        return results

    def _check(self, ask, result, length):
        tokens = result.token_ids
        assert (len(tokens), len(result.logprobs)) == (length, length * ask.logprobs)
        expected = self._reference.logprobs(ask.prompt, tokens, ask.adapter, ask.picture)
        allowed = expected.masked_fill(~ask.allowed(expected.shape), -torch.inf)
        drawn = allowed[range(length), tokens]
        assert drawn.isfinite().all(), result.text
        if ask.letters:
            assert result.text == "".join(chr(token + _FIRST_LETTER) for token in tokens)
        errors = torch.zeros(length) if ask.temperature else allowed.amax(1) - drawn
        for at, entry in enumerate(result.logprobs):
            ours = torch.tensor([one.logprob for one in (entry, *entry.top)])
            theirs = expected[at, [tokens[at], *(one.id for one in entry.top)]]
            errors[at] = errors[at].max((ours - theirs).abs().max())
        if "fp8_kv" in self._features:
            assert errors.quantile(0.9) < _ROUNDED_TOLERANCE, (ask, errors)
        else:
            assert errors.max() < _TOLERANCE, (ask, errors)
        return errors

    def _workers(self):
        """The process of each rank. The last is one of the replica that decodes."""
        members = sorted(self._mesh.status()["members"], key=lambda each: each.get("replica", ""))
        firsts = [psutil.Process(each["pid"]) for each in members if each["service"] == "worker"]
        ranks = [rank for first in firsts for rank in (first, *first.children())]
        return [rank.pid for rank in ranks if "worker" in rank.cmdline()]

    def _prompt(self, image):
        parts = ["Look at this:", *([Media(picture(image))] if image else [])]
        ids = self._client.tokenize([{"role": "user", "content": parts}])
        return [*ids, *self._letters(PROMPT - len(ids))]

    def _letters(self, count):
        assert count > 0
        return self._rng.choices(range(94), k=count)
