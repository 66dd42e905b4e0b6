"""Ranks against the references that one rank is held to. THOROUGH=1 runs every family."""

import random
import re
import sys
from functools import partial

import pytest
import torch

from radixmesh.errors import StartupError
from tests.families import CASES, other
from tests.families.tiny import VOCABULARY
from tests.families.trial import SIZES, full_trial, load, short_trial
from tests.guides.conftest import END, folder, grammar, model, tokenizer  # noqa: F401
from tests.lora import mixing
from tests.ranks.crew import Crew, answers_to, brief_trial, compared_trial
from tests.speculation.pairs import pair, watched_trial  # noqa: F401
from tests.support import tier
from tests.support.drafting import always_draft
from tests.support.driving import logprob_error
from tests.support.gpu import ON_GPU, needs_gpu
from tests.support.pace import THOROUGH
from tests.support.replica import Replica, check, floats, order

# With four ranks there are fewer KV heads than ranks. Falcon has one Mamba group, Nemotron four.
NAMES = "llama", "gpt_oss", "deepseek_v3", "falcon_h1", "nemotron_h"
trial = full_trial if THOROUGH else brief_trial
PROMPT = random.Random(0).choices(range(VOCABULARY), k=40)


@pytest.fixture(scope="module")
def crew():
    yield (made := Crew())
    made.dismiss()


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    made = {}

    def write(name):
        if name not in made:
            made[name] = (path := tmp_path_factory.mktemp(name)), CASES[name](path)
        return made[name]

    return write


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("name", sorted(CASES.keys() - other.CASES) if THOROUGH else NAMES)
def test_ranks_give_the_logprobs_of_one(crew, write, name, ranks):
    path, reference = write(name)
    [jobs] = crew.run(path, trial, tp_size=ranks)
    assert logprob_error(reference, jobs) < 5e-4


@pytest.mark.parametrize(
    ("name", "ranks", "groups"),
    [("deepseek_v3", 2, 2), ("gpt_oss", 4, 2), ("nemotron_h_latent", 4, 4)],
)
def test_ranks_that_hold_different_experts(crew, write, name, ranks, groups):
    path, reference = write(name)
    [jobs] = crew.run(path, trial, tp_size=ranks, ep_size=groups)
    assert logprob_error(reference, jobs) < 5e-4


@pytest.mark.skipif(ON_GPU, reason="gloo waits for the device")
@pytest.mark.parametrize(("name", "groups"), [("llama", 1), ("gpt_oss", 2)])
def test_deterministic_ranks_sum_in_one_order(crew, write, name, groups):
    path, reference = write(name)
    flags = {"tp_size": 4, "ep_size": groups, "enable_deterministic_inference": True}
    [(jobs, found)] = crew.run(path, compared_trial, **flags)
    assert (logprob_error(reference, jobs) < 5e-4, found) == (True, {})


@pytest.mark.parametrize(
    ("name", "trials", "ranks", "groups"),
    [
        ("deepseek_v32", [short_trial, full_trial], 2, 1),
        ("deepseek_v2", [trial, short_trial], 4, 2),
        ("deepseek_v3", [short_trial, short_trial, trial, short_trial], 4, 4),
    ],
)
def test_replicas_that_share_experts_run_different_steps(crew, write, name, trials, ranks, groups):
    path, reference = write(name)
    for jobs in crew.run(path, *trials, tp_size=ranks, ep_size=groups):
        assert logprob_error(reference, jobs) < 5e-4


@pytest.mark.skipif(ON_GPU, reason="gloo waits for the device")
def test_each_rank_has_its_part_of_the_host_tier(crew, write):
    flags = tier.FLAGS | {"tp_size": 2, "max_mamba_cache_size": 5}
    [(_, near, far)] = crew.run(write("falcon_h1")[0], tier.there_and_back, **flags)
    assert far.logprobs == near.logprobs


def featured(hidden):
    # More than a plan's first part.
    embeddings = (0.15 * torch.randn(40, hidden)).numpy().tobytes()
    wants = {"top_logprobs": 2, "chosen_ids": [5, VOCABULARY - 1], "temperature": 0.8}
    return [
        order(PROMPT[:38], prompt_logprobs_start=1, **wants),
        order([0] * 40, 5, prompt_embeddings=embeddings, hidden_states_start=8, **wants),
        order(PROMPT, 9, prompt_logprobs_start=20, hidden_states_start=39, repetition_penalty=2),
        order(PROMPT[:1], 9, min_p=0.1, top_p=0.9, frequency_penalty=1, **wants),
        order(PROMPT[:2], 9, min_tokens=4, stop_token_ids=[7], logit_bias={7: 99}),
    ]


def after_a_broken_epoch(orders, engine):
    """A trial. The first epoch ends while a head waits for masks, as is usual on a GPU."""
    collect = engine.collect
    engine.collect = lambda: sys.exit() if engine.unfinished else collect()
    with pytest.raises(SystemExit):
        answers_to(orders, engine)
    engine.collect = collect
    engine.reset()
    return answers_to(orders, engine)


def test_rules_readouts_embeddings_and_guides(crew, folder, model, tokenizer, grammar):  # noqa: F811
    form = r"name: [a-z]{1,3}, a long run of forced text é, [0-9]{2}"
    guided = partial(order, guide={"grammar": grammar(regex=form)}, stop_token_ids=[END])
    orders = [
        guided([1, 2, 3], 60, temperature=1),
        guided([4] * 20, 60, temperature=1, repetition_penalty=2),
        guided([5], 60, temperature=1, top_logprobs=2),
        *featured(model.config.hidden_size),
    ]
    flags = {"chunked_prefill_size": 64, "max_total_tokens": 512}
    alone = Replica(folder, dtype="float32", **SIZES | flags).run(*orders)
    [answers] = crew.run(folder, partial(after_a_broken_epoch, orders), tp_size=2, **flags)
    assert [(one.tokens, one.forced) for one in answers] == [(a.tokens, a.forced) for a in alone]
    assert all(re.fullmatch(form, tokenizer.decode(one.tokens)) for one in answers[:3])
    for one in answers:
        check(model, one, draws=not one.order.HasField("guide"))


def test_one_replica_reads_every_row_while_another_does_not(crew, write):
    path, reference = write("deepseek_v3")
    lists = featured(reference.config.hidden_size), [order(PROMPT, 12, top_logprobs=1)]
    for answers in crew.run(path, *(partial(answers_to, each) for each in lists), tp_size=2):
        for one in answers:
            check(reference, one)


@needs_gpu
@pytest.mark.parametrize("spread", [False, True])
def test_graphs_capture_the_collectives_of_a_group_of_one(crew, write, spread):
    """All that one GPU can show of NCCL."""
    path, reference = write("deepseek_v3")
    features = partial(answers_to, featured(reference.config.hidden_size))
    [jobs] = crew.run(path, full_trial, tp_size=1, spread=spread)
    assert logprob_error(reference, jobs) < 5e-4
    for one in crew.run(path, features, tp_size=1, spread=spread)[0]:
        check(reference, one)


def test_a_decoder_embeds(crew, write):
    path, _ = write("llama")
    embed = partial(answers_to, [order(PROMPT), order(PROMPT[:1])])
    [answers] = crew.run(path, embed, tp_size=2, is_embedding=True)
    for ours, alone in zip(answers, embed(load(path, is_embedding=True)), strict=True):
        torch.testing.assert_close(floats(ours.pooled), floats(alone.pooled), atol=1e-4, rtol=0)


def test_each_rank_dumps_its_own_part(crew, write, tmp_path):
    path, _ = write("llama")
    crew.run(path, short_trial, tp_size=2, debug_tensor_dump_output_folder=str(tmp_path))
    short_trial(load(path, debug_tensor_dump_output_folder=str(tmp_path / "alone")))
    [whole], parts = (
        [torch.load(file) for file in sorted(tmp_path.glob(f"{where}TP?_*/Pass00000.pt"))]
        for where in ("alone/", "")
    )
    name = "model.layers.1.mlp.act_fn"
    close = partial(torch.testing.assert_close, atol=1e-4, rtol=0)
    close(torch.cat([part[name] for part in parts], 1), whole[name])
    close(parts[1]["lm_head"], whole["lm_head"])


@pytest.mark.parametrize(
    ("name", "replicas", "flags", "cause"),
    [
        ("llama", 1, {"tp_size": 3}, "3 ranks cannot divide the model's 2 KV heads"),
        ("llama", 1, {"tp_size": 2, "ep_size": 2}, "--ep-size: this model has no experts"),
        ("gpt_oss", 2, {"tp_size": 2}, "--attn-dp-size does not work with sliding windows"),
    ],
)
def test_what_cannot_be_divided_is_named(crew, write, name, replicas, flags, cause):
    with pytest.raises(StartupError, match=cause):
        crew.run(write(name)[0], *[short_trial] * replicas, **flags)


@pytest.mark.parametrize(("name", "ep_size"), [("llama", 1), ("gpt_oss", 1), ("gpt_oss", 2)])
def test_ranks_divide_adapters(crew, write, tmp_path, name, ep_size):
    path, reference = write(name)
    plain = name == "llama"
    models = (mixing.write_three if plain else mixing.write_for_experts)(reference, tmp_path)
    flags = (mixing.LORA if plain else mixing.EXPERTS) | {"tp_size": 2, "ep_size": ep_size}
    [jobs] = crew.run(path, partial(mixing.mixed_trial, tmp_path), **flags)
    mixing.check(models, jobs)


def test_replicas_of_attention_run_their_own_adapters(crew, write, tmp_path):
    path, reference = write("qwen3_moe")
    models, trial = mixing.write_three(reference, tmp_path), partial(mixing.mixed_trial, tmp_path)
    shorter = partial(trial, lengths=(3, 7, 2, 11), steps=2)
    for jobs in crew.run(path, trial, shorter, tp_size=2, **mixing.LORA):
        mixing.check(models, jobs)


@pytest.mark.parametrize("name", ["eagle", "nextn own"])
def test_the_first_rank_holds_a_whole_head(crew, pair, name):  # noqa: F811
    path, reference, flags, logits_of = pair(name)
    [([answer], rounds)] = crew.run(path, watched_trial, tp_size=2, **flags)
    check(reference, answer)
    known, drafts, logits = rounds[0]
    expected = torch.stack([*logits_of(known, drafts)])
    torch.testing.assert_close(torch.tensor(logits), expected, atol=2e-3, rtol=0)


def drafting_trial(engine):
    looping = order(PROMPT, 24, logit_bias={5: 9, 6: 9}, temperature=1, top_logprobs=2)
    replica = Replica("", always_draft(engine))
    return replica.run(looping, order(PROMPT[:9] * 2, 9)), replica.core.stats()


def test_ranks_verify_the_first_ranks_drafts(crew, write):
    path, reference = write("llama")
    [(answers, stats)] = crew.run(path, drafting_trial, tp_size=2, speculative_algorithm="ngram")
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    for answer in answers:
        check(reference, answer)
