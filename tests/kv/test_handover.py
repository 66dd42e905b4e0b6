"""Real engines as a pair, held to what one of them answers alone."""

import random
import socket
from importlib import import_module
from queue import SimpleQueue

import pytest
import torch

from radixmesh.arrays import pack, unpack
from radixmesh.errors import StartupError
from radixmesh.mesh.v1.handover_pb2 import Batch
from radixmesh.mesh.v1.ranks_pb2 import Relay
from radixmesh.mesh.v1.weights_pb2 import Holding
from radixmesh.mesh.v1.worker_pb2 import Copy, Plan
from radixmesh.services.worker.loading import load_engine
from radixmesh.services.worker.moving.libraries import Mooncake
from radixmesh.services.worker.moving.mover import Mover
from radixmesh.services.worker.moving.transports import Transport, UnreachableError
from radixmesh.services.worker.ranks.main import follow
from radixmesh.settings import Settings
from tests.families import CASES
from tests.families.tiny import VOCABULARY
from tests.kv.pairs import SIZES, Pair
from tests.media.test_families import TOLERANCE, files_for, trial_of
from tests.speculation.pairs import Watched, pair  # noqa: F401
from tests.support.driving import Job, make_plans
from tests.support.gpu import ON_GPU
from tests.support.lora import prepare, write_adapter
from tests.support.programs import missing
from tests.support.replica import Replica, check, order
from tests.support.sameness import difference

pytestmark = pytest.mark.filterwarnings("ignore:The given buffer is not writable")

PROMPT, OTHER = (random.Random(seed).choices(range(VOCABULARY), k=90) for seed in range(2))


def asked(prompt=PROMPT, **fields):
    return order(prompt, 12, **{"temperature": 1, "top_logprobs": 3} | fields)


def assert_same(answers, expected):
    def logprobs(answer):
        return [each.logprob for each in answer.prompt_logprobs + answer.logprobs]

    for answer, alone in zip(answers, expected, strict=True):
        assert answer.tokens == alone.tokens
        assert logprobs(answer) == pytest.approx(logprobs(alone), abs=1e-3)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("llama")), CASES["llama"](folder)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", {}),
        ("llama", {"kv_cache_dtype": "fp8_e4m3"}),
        ("gemma3", {}),
        ("deepseek_v32", {}),
        ("falcon_h1", {}),
        ("qwen3_next", {"enable_hierarchical_cache": True}),
    ],
)
def test_every_kind_of_cache_crosses_and_only_what_is_missing(tmp_path, name, flags):
    def rounds():
        choices = [asked(seed=seed) for seed in range(3)]
        return [choices, [asked(PROMPT + OTHER[:30])], [asked(OTHER, prompt_logprobs_start=42)]]

    CASES[name](tmp_path)
    alone = Replica(tmp_path, **SIZES | flags)
    with Pair(tmp_path, **flags) as both:
        for orders, same, crossing in zip(rounds(), rounds(), (88, 28, 40), strict=True):
            answers, expected = both.run(*orders), alone.run(*same)
            assert_same(answers, expected)
            assert answers[0].cached_tokens == expected[0].cached_tokens
            assert (both.transferred, both.failures) == (crossing, 0)
        both.run(asked())
        assert not both.transferred
        assert both.stats("decode").fed_tokens == 3 * 2 + 4 + 50 + 2
        assert not both.stats("prefill").generated_tokens + both.stats("prefill").held_pages


def test_tenants_salts_and_adapters_get_pages_of_their_own(llama, tmp_path):
    model = write_adapter(llama[1], tmp_path)
    with Pair(llama[0], enable_lora=True, link_secret="s" * 16) as both:
        adapter = {
            "path": str(tmp_path),
            "content_id": prepare(both.engines["decode"], 999, tmp_path).content_id,
        }
        both.engines["decode"].forget([999])
        for fields in {}, {"tenant": "t"}, {"cache_key": b"salt"}, {"adapter": adapter}:
            (answer,) = both.run(asked(**fields))
            assert (both.transferred, answer.cached_tokens) == (88, 0)
    check(model.get_base_model(), answer)


def test_a_deterministic_pair_changes_no_bit(llama):
    flags = {"enable_deterministic_inference": True}
    flags["dtype"] = "bfloat16" if ON_GPU else "float32"
    with Pair(llama[0], {"chunked_prefill_size": 50}, **flags) as both:
        (answer,) = both.run(asked())
        assert both.transferred == 88
    assert not difference(answer, *Replica(llama[0], **SIZES | flags).run(asked()))


def test_a_head_drafts_from_states_that_crossed(pair):  # noqa: F811
    folder, _, flags, reference = pair("eagle3")
    with Pair(folder, **flags) as both:
        watched = Watched(both.engines["decode"])
        answers = both.run(asked())
        assert both.transferred == 88
    assert watched.error(reference) < 1e-3
    assert_same(answers, Replica(folder, **SIZES).run(asked()))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3"])
def test_only_the_prefill_replica_encodes_a_picture(tmp_path, name):
    with (
        trial_of(name, tmp_path) as trial,
        Pair(tmp_path, chunked_prefill_size=64) as trial.replica,
    ):
        (answer,) = trial.ask(["See", files_for(name)[0], "Who is it, and where?"])
        assert trial.error(answer) < TOLERANCE
        assert trial.replica.stats("prefill").media_encodings
        assert not trial.replica.stats("decode").media_encodings


@pytest.mark.parametrize(
    ("prefill", "cause"),
    [
        ({"page_size": 8}, "--page-size is 8 there and 4 here"),
        ({"kv_cache_dtype": "fp8_e4m3"}, "--kv-cache-dtype is fp8_e4m3 there and auto here"),
        ({"load_format": "dummy"}, "the weights' id is"),
        ({"link_secret": "s" * 16}, "give every service the same --link-secret"),
        ({"max_total_tokens": 64}, "the KV pool holds 64"),
    ],
)
def test_a_lender_that_does_not_fit_is_named_and_the_prompt_computed(llama, prefill, cause, caplog):
    with Pair(llama[0], prefill) as both:
        (answer,) = both.run(asked())
        assert (both.transferred, both.failures) == (0, 1)
    assert cause in caplog.text
    check(llama[1], answer)


def test_a_transport_that_does_not_lead_there_gives_way_to_the_next(llama):
    class Far(Transport):
        def take(self, *_):
            raise UnreachableError("it is on another machine")

    with Pair(llama[0]) as both:
        reader = both.engines["decode"].feature(Mover)._lanes["peer", True].place
        reader._transports.insert(0, Far(torch.device("cpu"), 1, "", 1))
        (answer,) = both.run(asked())
        assert both.transferred == 88
    check(llama[1], answer)


@pytest.mark.parametrize(
    ("name", "module"), [("nixl", "nixl_cu12"), ("mooncake", "mooncake.engine")]
)
def test_a_library_carries_pages(llama, name, module, monkeypatch):
    flags = {"disaggregation_transfer_backend": name}
    try:
        import_module(module)
    except ImportError as error:
        missing(f"{name} ({error})")
    monkeypatch.setattr("radixmesh.services.worker.moving.libraries._Library.half_bytes", 1)
    with Pair(llama[0], **flags) as both:
        (answer,) = both.run(asked())
        assert both.transferred == 88
    check(llama[1], answer)


def test_mooncake_does_not_wait_for_a_frozen_lender_to_greet_it():
    try:
        mooncake = Mooncake(torch.device("cpu"), 1, "127.0.0.1", 0.5)
    except StartupError as error:
        missing(str(error))
    buffer, own = mooncake.lend()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        frozen = Batch(buffer=own[:8] + b"%d" % silent.getsockname()[1])
        for error in TimeoutError, ConnectionError:
            with pytest.raises(error, match="Mooncake"):
                mooncake.take("unix:lender", frozen, 1)
    assert mooncake._last.result(30)
    buffer[0, 0] = 7
    assert mooncake.take("unix:lender", Batch(buffer=own), 1).tolist() == [7]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"disable_radix_cache": True}, "does not work with --disable-radix-cache"),
        ({"is_embedding": True}, "decodes nothing"),
        ({"disaggregation_transfer_backend": "cuda_ipc", "device": "cpu"}, "needs a GPU"),
        ({"disaggregation_transfer_backend": "nixl", "link_tls": True}, "cannot guard"),
    ],
)
def test_what_cannot_work_is_refused(llama, flags, cause):
    with pytest.raises(StartupError, match=cause):
        Pair(llama[0], **flags)


def test_a_following_rank_lends_through_its_steps_until_its_memory_may_go(llama, monkeypatch):
    engine = load_engine(Settings(str(llama[0]), disaggregation_mode="prefill", **SIZES))
    mover, answers = engine.feature(Mover), SimpleQueue()
    counter, mover.answer = mover.counter, answers.put
    [(step, _)] = make_plans(engine.capacity, [Job([1, 2], 1)])

    def lends():
        buffer = torch.empty(mover.packers[0].unit_bytes, dtype=torch.uint8)
        return counter._pack(0, unpack(pack([0])), buffer, b"") is not None

    def relays():
        yield Relay(plan=Plan(copies=[Copy(place="peer")]))
        assert not answers.get(timeout=30).error
        yield Relay(plan=step)
        assert (lends(), engine.in_flight) == (True, 0)
        yield Relay(holding=Holding())

    monkeypatch.setattr(engine.keeper, "hold", lambda wanted: None)
    follow(relays(), engine)
    assert not lends()
