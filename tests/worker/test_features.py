"""Rules and readouts, alone and together, through the real scheduler and against transformers."""

import random
from itertools import combinations_with_replacement

import pytest
import torch

from radixmesh.mesh.v1 import scheduler_pb2 as pb
from radixmesh.services.worker import readouts
from tests.scheduler.simulator import ShortHorizon
from tests.support.checkpoints import tiny_model
from tests.support.replica import Replica, check, order

VOCABULARY = 48
"""So small that tokens repeat, and penalties decide draws."""

EMBEDDINGS = torch.randn(30, 64, generator=torch.Generator().manual_seed(0)).numpy().tobytes()
FEATURES = {
    "min_p": {"min_p": 0.2},
    "top_p": {"top_p": 0.7},
    "top_k": {"top_k": 6},
    "greedy": {"temperature": 0},
    "repetition": {"repetition_penalty": 1.8},
    "presence": {"presence_penalty": 1.5},
    "frequency": {"frequency_penalty": -0.4},
    "bias": {"logit_bias": {0: 2, 5: 3, 47: -100}},
    "min_tokens": {"min_tokens": 9, "stop_token_ids": [-1, *range(1, 16), VOCABULARY]},
    "logprobs": {"top_logprobs": 3},
    "chosen": {"top_logprobs": 0, "chosen_ids": [47, 0, 47]},
    "prompt_logprobs": {"prompt_logprobs_start": 7},
    "hidden_states": {"hidden_states_start": 5},
    "embeddings": {"prompt_embeddings": EMBEDDINGS},
}


@pytest.fixture(scope="module")
def model():
    return tiny_model(vocab_size=VOCABULARY, tie_word_embeddings=False)


@pytest.fixture(scope="module")
def start(model, tmp_path_factory):
    model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    sizes = {"page_size": 4, "max_total_tokens": 256, "chunked_prefill_size": 13}
    return lambda **flags: Replica(folder, device="cpu", dtype="float32", **sizes | flags)


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def test_every_pair_survives_chunks_the_cache_preemption_and_a_restart(model, start):
    orders = [
        order(prompt_of(30, seed % 3), 24, seed=seed, **{"temperature": 0.8} | first | second)
        for seed, (first, second) in enumerate(combinations_with_replacement(FEATURES.values(), 2))
        if not {"prompt_embeddings", "prompt_logprobs_start"} <= set(first | second)
    ]
    replica = start()
    replica.core._batch.horizon = ShortHorizon(0)
    answers = replica.run(*orders)
    assert sum(answer.ended.preemptions > 0 for answer in answers) > 20
    assert sum(answer.cached_tokens > 0 for answer in answers) > 20
    kept = [random.Random(one.order.id).randrange(1, len(one.tokens)) for one in answers]
    again = start(max_total_tokens=2048).run(*map(lambda a, k: a.continued(k), answers, kept))
    for answer, count, rest in zip(answers, kept, again, strict=True):
        check(model, answer)
        check(model, rest)
        assert rest.tokens == answer.tokens[count:]


@pytest.mark.parametrize("name", ["min_p", "repetition", "presence", "frequency", "bias"])
def test_a_rule_changes_the_draws_and_leaves_with_its_sequence(start, name):
    replica = start(max_running_requests=1)
    plain, ruled, after = replica.run(
        *(order(prompt_of(3), 30, temperature=1, **fields) for fields in ({}, FEATURES[name], {}))
    )
    assert plain.tokens == after.tokens != ruled.tokens


def test_top_p_judges_the_distribution_from_before_min_p(model, start):
    both = {"temperature": 1.5, "top_p": 0.5, "min_p": 0.3}
    for answer in start().run(*(order([1], 20, seed=seed, **both) for seed in range(8))):
        check(model, answer)


@pytest.mark.parametrize("least", [0, 1, 5, 6, 2**32 - 1])
def test_a_stop_token_comes_right_after_min_tokens(start, least):
    [answer] = start().run(order([1], 6, min_tokens=least, stop_token_ids=[2], logit_bias={2: 100}))
    assert len(answer.tokens) == min(least + 1, 6)
    assert (answer.ended.reason == pb.END_REASON_STOP_TOKEN) == (2 in answer.tokens) == (least < 6)


@pytest.mark.parametrize(
    "fields",
    [
        {"min_p": 1},
        {"min_p": 1e-45, "top_p": 0},
        {"repetition_penalty": 1e-45, "min_p": 0.5, "top_p": 0.5},
        {"repetition_penalty": 3e38, "frequency_penalty": -3e38, "presence_penalty": 3e38},
        {"logit_bias": dict.fromkeys(range(VOCABULARY), -3e38), "temperature": 1e-5},
        {"min_tokens": 9, "stop_token_ids": range(VOCABULARY), "top_p": 0.5, "min_p": 0.1},
        {"min_tokens": 9},
    ],
)
def test_extreme_values_give_tokens_and_harm_no_neighbour(model, start, fields):
    extreme, neighbour = start().run(
        order([1, 2], 8, **{"temperature": 1} | fields), order([1, 2], 8, top_logprobs=1)
    )
    assert extreme.tokens
    assert set(extreme.tokens) <= set(range(VOCABULARY))
    check(model, neighbour)


def test_a_prompt_is_read_from_any_position_with_no_output(model, start):
    replica = start()
    for length in (1, 2, 14):
        for first in (*range(length + 1), 2**32 - 2):
            starts = {"prompt_logprobs_start": first + 1, "hidden_states_start": first}
            [answer] = replica.run(order(prompt_of(length), **starts, top_logprobs=20))
            assert (answer.tokens, answer.ended.reason) == ([], pb.END_REASON_LENGTH)
            check(model, answer)


def test_a_long_prompt_is_scored_in_slices(model, start, monkeypatch):
    monkeypatch.setattr(readouts, "SLICE_LOGITS", 50 * VOCABULARY)
    replica = start(max_total_tokens=2048, chunked_prefill_size=1024)
    backend, rows = replica.engine.backend, []
    real = backend.logits
    monkeypatch.setattr(backend, "logits", lambda x, *rest: rows.append(len(x)) or real(x, *rest))
    for answer in replica.run(
        order(prompt_of(70), prompt_logprobs_start=1, top_logprobs=2, chosen_ids=[3]),
        order(prompt_of(1900), prompt_logprobs_start=1),
    ):
        check(model, answer)
    assert max(rows) == 50


def test_the_embeddings_of_tokens_give_what_the_tokens_give(model, start):
    prompt = prompt_of(20)
    values = model.get_input_embeddings().weight[prompt].numpy().tobytes()
    zeros, tokens, embedded = start().run(
        order([0] * 20, 8), order(prompt, 8), order([0] * 20, 8, prompt_embeddings=values)
    )
    assert zeros.tokens != tokens.tokens == embedded.tokens
