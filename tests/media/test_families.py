"""Every family with a tower against transformers, from a file's bytes to logprobs.

On a GPU this runs through the kernels and graphs, and no launch may wait for the device.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import torch

from radixmesh.arrays import unpack
from radixmesh.media import runs, to_pieces
from radixmesh.mesh.v1 import tokenizer_pb2_grpc
from radixmesh.services.tokenizer.encoder import Encoder
from radixmesh.services.worker.models import gemma3_vision, llava, qwen2_vl
from radixmesh.services.worker.parts import pictures
from radixmesh.settings import Settings
from tests.media import references, samples
from tests.media.checkpoints import CASES, FIRST
from tests.media.samples import noise
from tests.support.gpu import needs_gpu
from tests.support.replica import Replica, order

SIZES = {"page_size": 4, "max_total_tokens": 2048, "max_running_requests": 8}
SIZES |= {"chunked_prefill_size": 23, "context_length": 700}
TOLERANCE = 5e-4
_WRITERS = {"image": samples.picture, "video": samples.video, "audio": samples.sound}
_WATCHERS = "qwen2_vl", "qwen2_5_vl", "llava_next_video", "llava_onevision", "llava_qwen"


def files_for(name):
    """Five as (kind, content). The last is another of the first one's size."""
    sizes = (50, 31), (17, 70), (66, 60), (9, 9), (50, 31)
    if name == "qwen2_audio":
        draw = np.random.default_rng(0).standard_normal
        return [("audio", draw(size) * 0.1) for size in (9001, 16000, 2900, 1300, 9001)]
    shape = (40, 24) if name.endswith("_vl") else (30, 30)
    videos = [[noise(*shape, 9 * seed + at) for at in range(4)] for seed in range(5)]
    files = [("image", noise(*size, seed)) for seed, size in enumerate(sizes)]
    if name in _WATCHERS:
        files[3] = "video", videos[0]
    return [("video", frames) for frames in videos] if name == "llava_vid" else files


class Trial(tokenizer_pb2_grpc.TokenizerServicer):
    """A tokenizer, a scheduler and a worker in one process."""

    def __init__(self, name, folder, address, **flags):
        self.name, self.folder, self.address = name, folder, address
        self.model = CASES[name](folder)
        self.encoder = Encoder(Settings(str(folder)))
        self.replica = Replica(folder, **SIZES | {"dtype": "float32"} | flags)

    def Fetch(self, request, context):
        return to_pieces(self.encoder.media.shelf.find(request.hash))

    def Attach(self, request, context): ...
    def Encode(self, request, context): ...
    def Decode(self, request, context): ...

    def ask(self, *prompts):
        """Each is a list of texts and files."""
        answers = self.replica.run(*map(self._order, prompts))
        for answer, prompt in zip(answers, prompts, strict=True):
            answer.files = [part for part in prompt if not isinstance(part, str)]
        return answers

    def _order(self, prompt):
        files = [part for part in prompt if not isinstance(part, str)]
        parts = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": part[0]}
            for part in prompt
        ]
        sent = samples.named(*((kind, _WRITERS[kind](content)) for kind, content in files))
        ids, media, _ = samples.encode(self.encoder, sent, [{"role": "user", "content": parts}])
        for item in media:
            item.source = self.address
        pads = {FIRST: -100, FIRST + 1: -100}  # transformers would take them for more of a file.
        media.sort(key=runs)
        return order(ids, 5, top_logprobs=5, logit_bias=pads, media=media)

    def error(self, answer, files=None):
        return (self.expected(answer, files) - _got(answer)).abs().max()

    def expected(self, answer, files=None):
        """Of the drawn and the likeliest tokens."""
        inputs = references.inputs_of(self.name, self.folder, self.model, files or answer.files)
        ids = unpack(answer.order.prompt).tolist() + answer.tokens[:-1]
        rows = references.logprobs(self.name, self.model, ids, answer.order.media, inputs)[-5:]
        steps = zip(answer.tokens, answer.logprobs, strict=True)
        named = torch.tensor([[token, *got.top_ids] for token, got in steps])
        return rows.gather(1, named)


def _got(answer):
    return torch.tensor([[got.logprob, *got.top_logprobs] for got in answer.logprobs])


@contextmanager
def trial_of(name, folder, **flags):
    server = grpc.server(ThreadPoolExecutor(2))
    trial = Trial(name, folder, f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", **flags)
    tokenizer_pb2_grpc.add_TokenizerServicer_to_server(trial, server)
    server.start()
    try:
        yield trial
    finally:
        server.stop(1).wait()


def first_round(trial):
    one, tall, large, last, _ = files_for(trial.name)
    several = ["A", tall, "or", last, one, "?"] if trial.name != "llava_vid" else ["A", tall, "?"]
    return trial.ask(["See", one, "Who is it?"], several, ["Only words"], [large, "And this?"])


@pytest.mark.parametrize("name", CASES)
def test_logprobs_match_in_a_batch_in_chunks_and_from_the_cache(tmp_path, name):
    one, *_, other = files_for(name)
    with trial_of(name, tmp_path) as trial:
        answers = first_round(trial)
        again, moved, changed = later = trial.ask(
            ["See", one, "Where is it?"], ["Look at", one, "Who is it?"], ["See", other, "Who?"]
        )
    assert max(map(trial.error, answers + later)) < TOLERANCE
    first, last = (runs(again.order.media[0])[at] for at in (0, -1))
    assert again.cached_tokens > sum(last) - 4
    assert max(moved.cached_tokens, changed.cached_tokens) <= first[0]
    assert trial.error(changed, [one]) > 40 * TOLERANCE


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3"])
def test_a_sequence_goes_on_from_its_tokens_in_another_replica(tmp_path, name):
    with trial_of(name, tmp_path) as trial:
        answers = first_round(trial)
        fresh = Replica(tmp_path, trial.replica.engine, **SIZES)
        rests = fresh.run(*(answer.continued(3) for answer in answers))
    for answer, rest in zip(answers, rests, strict=True):
        torch.testing.assert_close(_got(rest), _got(answer)[3:], atol=TOLERANCE, rtol=0)


def _one_axis(self, media):
    return np.tile(np.arange(count := np.prod(media.grid), dtype=np.int32), (3, 1)), int(count)


_LAYOUT = pictures._layout
FAULTS = {
    "a causal picture": ("gemma3", gemma3_vision.Vision, "bidirectional", False),
    "plain RoPE": ("qwen2_vl", qwen2_vl.Vision, "positions", _one_axis),
    "no windows": ("qwen2_5_vl", pictures, "_layout", lambda *sizes: _LAYOUT(*sizes[:3], 0)),
    "frames thinned": ("llava_onevision", llava, "_halve", lambda grids: grids[..., ::2, ::2]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_comparison_finds_a_fault(tmp_path, monkeypatch, fault):
    name, *change = FAULTS[fault]
    monkeypatch.setattr(*change)
    with trial_of(name, tmp_path) as trial:
        assert max(map(trial.error, first_round(trial))) > 40 * TOLERANCE


@needs_gpu
@pytest.mark.parametrize("name", CASES)
def test_bfloat16_errs_no_more_than_twice_the_reference(tmp_path, name):
    """By the median, since a rounding may send a token to another expert."""
    with trial_of(name, tmp_path, dtype="bfloat16") as trial:
        answers = first_round(trial)
    exact, ours = torch.cat([*map(trial.expected, answers)]), torch.cat([*map(_got, answers)])
    for module in trial.model.modules():
        if hasattr(module, "config"):  # transformers' grouped product takes no awkward size.
            module.config._experts_implementation = "eager"
    for parameter in trial.model.parameters():
        parameter.data = parameter.data.bfloat16()
    theirs = torch.cat([*map(trial.expected, answers)])
    assert (ours - exact).abs().median() < 2 * (theirs - exact).abs().median()
