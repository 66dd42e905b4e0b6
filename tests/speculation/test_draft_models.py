"""Models and heads that draft: their logits against references, and the output against none."""

from pathlib import Path

import pytest

from radixmesh.errors import StartupError
from tests.families.tiny import edit_config
from tests.speculation import heads
from tests.speculation.pairs import PAIRS, PROMPT, Watched, order, orders, start, texts_of
from tests.support import replica as support
from tests.support.gpu import ON_GPU
from tests.support.replica import Replica, check
from tests.updates.support import hold, retrain


def counts(replica):
    stats = replica.core.stats()
    return stats.draft_tokens, stats.accepted_tokens


@pytest.mark.parametrize("name", PAIRS)
def test_logits_are_the_references_at_depth_and_after_a_hit(pair, name):
    folder, model, flags, reference = pair(name)
    replica = start(folder, **flags)
    watched = Watched(replica.engine)
    answers = replica.run(*orders(12))
    for answer in answers:
        check(model, answer)
    assert watched.error(reference, every=3) < 1e-3

    # Accepted drafts, a hit that ends where the texts part, and one within a page.
    watched.texts, watched.right = texts_of(answers), 0.8
    for again in orders(12)[0], order([*PROMPT[:68], 1, 2], 9), order([*PROMPT[:66], 3], 9):
        watched.fed = []
        assert replica.run(again)[0].cached_tokens >= 64
        assert min(watched.fed) >= 64
        assert watched.error(reference) < 1e-3


@pytest.mark.parametrize("name", ["standalone", "eagle", "eagle3", "nextn"])
def test_drafts_change_no_token_and_survive_preemption(pair, name):
    folder, _, flags, reference = pair(name)
    expected = start(folder).run(*orders(24))
    replica = start(folder, **flags, max_total_tokens=112)
    watched = Watched(replica.engine)
    for watched.right in 1, 0, 0.7:
        watched.texts, before = texts_of(expected), counts(replica)
        assert texts_of(replica.run(*orders(24))) == watched.texts
        drafts, accepted = (new - old for new, old in zip(counts(replica), before, strict=True))
        assert drafts > 20
        assert {1: accepted == drafts, 0: not accepted}.get(watched.right, 0 < accepted < drafts)
    assert replica.core.totals.preemptions
    assert watched.error(reference, every=9) < 1e-3


@pytest.mark.parametrize("name", PAIRS if ON_GPU else ["eagle3 specforge"])
@pytest.mark.thorough
def test_the_kernels_draft_alike(pair, name):
    folder, model, flags, reference = pair(name)
    steps, prompt = (60, PROMPT) if ON_GPU else (5, PROMPT[:5])
    replica = start(folder, **flags, attention_backend="triton", max_running_requests=8)
    watched = Watched(replica.engine)
    wanted = [order(prompt, steps), order([4], steps, temperature=0)][: 1 + ON_GPU]
    for answer in (answers := replica.run(*wanted)):
        check(model, answer)
    if ON_GPU:
        watched.texts, watched.right = texts_of(answers), 0.7
        assert texts_of(replica.run(*wanted)) == watched.texts
    assert watched.error(reference, every=1 + steps // 10) < 2e-3


def test_a_model_that_drafts_for_itself_is_right_at_any_temperature(pair):
    folder, _, flags, _ = pair("standalone")
    replica = start(folder, **flags | {"speculative_draft_model_path": str(folder)})
    watched = Watched(replica.engine)
    replica.run(*orders(20)[:2], order([5], 20, temperature=2, seed=9))
    drafts, accepted = counts(replica)
    assert drafts == accepted > 35
    assert len(watched.fed) < 70 + 1 + 3 * 22


@pytest.mark.parametrize("name", ["standalone", "eagle3"])
def test_it_rests_while_no_draft_is_wanted_and_then_catches_up(pair, name):
    folder, _, flags, reference = pair(name)
    replica = start(folder, **flags)
    watched = Watched(replica.engine)
    watched.drafter.grade = lambda story, most: len(story) > 110 and watched.grade(story, most)
    (answer,) = replica.run(order(PROMPT, 30))
    assert not watched.fed
    replica.run(order(PROMPT + answer.tokens, 40))
    assert watched.error(reference, every=2) < 1e-3


def test_forced_text_spoils_no_draft(folder, model, grammar, tmp_path):
    reference = heads.eagle(tmp_path, model)
    replica = start(
        folder, speculative_algorithm="eagle", speculative_draft_model_path=str(tmp_path)
    )
    watched = Watched(replica.engine)
    form = grammar(regex="[a-z]{6}, a long run of forced text, [0-9]{40}")
    (answer,) = replica.run(support.order([1], 60, guide={"grammar": form}))
    assert answer.forced > 9
    assert len(watched.rounds[-1][0]) > 40
    assert watched.error(reference, every=3) < 1e-3


def test_a_poor_drafter_lowers_the_hopes_of_later_requests(pair):
    folder, _, flags, _ = pair("eagle")
    replica = start(folder, **flags)
    (drafter := Watched(replica.engine).drafter).rates = [0.7]
    replica.run(*(order([token], 25) for token in range(4)))
    assert drafter.rates[0] < 0.3


def test_new_weights_and_released_memory(pair, tmp_path):
    folder, model, flags, reference = pair("eagle")
    engine = start(folder, **flags).engine
    watched = Watched(engine)

    def error():
        Replica(folder, engine).run(order(PROMPT[:20], 9))
        return watched.error(reference)

    assert error() < 1e-3
    assert not hold(engine, released=["weights", "kv_cache"])
    assert not hold(engine)
    assert error() < 1e-3
    assert not hold(engine, retrain(folder, tmp_path))
    assert error() > 0.1
    reference = heads.eagle(tmp_path / "head", type(model).from_pretrained(tmp_path))
    assert error() < 1e-3


@pytest.mark.parametrize(
    ("target", "draft", "algorithm", "changes", "cause"),
    [
        (
            "eagle3",
            "eagle3",
            "eagle",
            {},
            "a head for EAGLE3, and --speculative-algorithm is EAGLE",
        ),
        ("eagle", "eagle", "standalone", {}, "a head for EAGLE,"),
        ("eagle", "standalone", "eagle3", {}, "no head that is known"),
        ("eagle", "eagle", "ngram", {}, "path needs --speculative-algorithm"),
        ("eagle", None, "eagle3", {}, "EAGLE3 needs --speculative-draft-model-path"),
        ("nextn", None, "nextn", {}, "no layer that predicts a further token"),
        ("eagle", "nextn", "nextn", {}, "for DeepSeek-V3, and not for Qwen2"),
        ("eagle", "eagle", "eagle", {"hidden_size": 64}, "for a model with a hidden size of 64"),
        ("eagle", "eagle", "eagle", {"intermediate_size": 8}, r"path \S+: tensor \S+ has shape"),
        ("eagle", "eagle3", "eagle3", {}, "inputs of layers .* and the model has 2"),
        ("eagle3", "eagle3", "eagle3", {"norm_output": True}, "norm_output"),
        ("eagle", "standalone", "standalone", {"vocab_size": 9000}, "the same tokenizer"),
        ("eagle", "standalone", "standalone", {"architectures": ["X"]}, "none of our families"),
    ],
)
def test_refusals(pair, tmp_path, target, draft, algorithm, changes, cause):
    if draft:
        retrain(Path(pair(draft)[2]["speculative_draft_model_path"]), tmp_path)
        edit_config(tmp_path, **changes)
    flags = {
        "speculative_algorithm": algorithm,
        "speculative_draft_model_path": draft and str(tmp_path),
    }
    with pytest.raises(StartupError, match=cause):
        start(pair(target)[0], **flags)
