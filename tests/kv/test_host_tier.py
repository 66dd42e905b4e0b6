"""Real engines whose prefixes come back from the host, with the logprobs that they had before."""

import pytest

from radixmesh.errors import StartupError
from radixmesh.services.worker.moving.mover import Mover
from tests.families import CASES
from tests.speculation.pairs import Watched, pair  # noqa: F401
from tests.support.gpu import ON_GPU
from tests.support.replica import Replica, check
from tests.support.sameness import difference
from tests.support.tier import FLAGS, PROMPT, evict, order, there_and_back
from tests.updates.support import hold, retrain


def start(folder, **flags):
    return Replica(folder, **{"dtype": "float32"} | FLAGS | flags)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("llama")), CASES["llama"](folder)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", {"kv_cache_dtype": "fp8_e4m3"}),
        ("llama", {"attention_backend": "torch"}),
        ("mistral", {"max_total_tokens": 48}),
        ("gemma3", {}),
        ("deepseek_v32", {}),
        ("falcon_h1", {"max_mamba_cache_size": 5}),
        ("qwen3_next", {"max_mamba_cache_size": 5}),
    ],
)
def test_every_kind_of_cache_comes_back_bit_for_bit(tmp_path, name, flags):
    CASES[name](tmp_path)
    _, near, far = there_and_back(start(tmp_path, **flags).engine)
    assert not difference(far, near)


def test_deterministic_answers_are_those_without_a_cache(llama):
    dtype = "bfloat16" if ON_GPU else "float32"
    replica = start(llama[0], enable_deterministic_inference=True, dtype=dtype)
    computed, _, far = there_and_back(replica.engine)
    assert not difference(far, computed)


@pytest.mark.parametrize("name", ["standalone", "eagle3"])
def test_a_draft_model_need_not_read_the_prefix_again(pair, name):  # noqa: F811
    folder, _, flags, reference = pair(name)
    replica = start(folder, **flags)
    watched = Watched(replica.engine)
    replica.run(order(PROMPT, max_tokens=9))
    evict(replica)
    watched.fed.clear()
    watched.rounds.clear()
    replica.run(order(PROMPT, max_tokens=9))
    assert replica.core.stats().restored_tokens == 64
    assert min(watched.fed) == 64
    assert watched.error(reference) < 1e-3


def test_after_a_copy_that_fails_halfway_the_prompt_is_computed(llama, monkeypatch):
    replica = start(llama[0])
    replica.run(order(PROMPT))
    evict(replica)
    packer = replica.engine.feature(Mover).packers[0]

    def fail(units, buffer, rows, inward, move=packer.move):
        move(units, buffer, rows[::-1] if inward else rows, inward)
        assert not inward

    monkeypatch.setattr(packer, "move", fail)
    (answer,) = replica.run(order(PROMPT))
    assert (answer.cached_tokens, replica.core.stats().failed_copies) == (0, 1)
    check(llama[1], answer)


def test_it_works_after_an_update_and_a_release(llama, tmp_path):
    engine = start(llama[0]).engine
    old, *_ = there_and_back(engine)
    assert not hold(engine, retrain(llama[0], tmp_path), released=["kv_cache"])
    assert not hold(engine)
    _, near, far = there_and_back(engine)
    assert difference(far, old)
    assert not difference(far, near)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"enable_hierarchical_cache": False}, "--hicache-ratio needs --enable-hier"),
        ({"hicache_size": 1}, "give only one"),
        ({"disable_radix_cache": True}, "no use with --disable-radix-cache"),
        ({"hicache_ratio": None, "hicache_size": 1e-6}, "more than the .* that the device caches"),
        ({"hicache_ratio": None, "hicache_size": 1e6}, "needs 1e.06 GB, and the host has"),
    ],
)
def test_a_size_that_cannot_work_is_refused(llama, flags, cause):
    with pytest.raises(StartupError, match=cause):
        start(llama[0], **flags)
