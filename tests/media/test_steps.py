"""Pictures beside the worker's other features. Each is held to the plain path's logprobs."""

import hashlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import torch

from radixmesh import tracing
from radixmesh.arrays import pack, unpack
from radixmesh.errors import StartupError
from radixmesh.media import to_pieces
from radixmesh.mesh.v1 import scheduler_pb2 as pb
from radixmesh.mesh.v1.media_pb2 import MODALITY_IMAGE, Media
from radixmesh.mesh.v1.tokenizer_pb2_grpc import TokenizerServicer, add_TokenizerServicer_to_server
from radixmesh.mesh.v1.worker_pb2 import Plans
from radixmesh.services.worker.traces import Traces
from tests.families import CASES as TEXTS
from tests.families import trial
from tests.lora.mixing import LORA
from tests.media.checkpoints import CASES, FIRST
from tests.ranks.crew import Crew, answers_to
from tests.speculation.pairs import Watched
from tests.support import lora, tier
from tests.support.drafting import script
from tests.support.gpu import ON_GPU, needs_gpu
from tests.support.pace import slow
from tests.support.replica import Replica, floats, order
from tests.support.sameness import differences
from tests.updates.support import hold, retrain

QWEN, GEMMA, SMOL = NAMES = "qwen2_5_vl", "gemma3", "smolvlm"
"""M-RoPE, tokens that see each other, and an item of several runs."""


class Shelf(TokenizerServicer):
    def __init__(self):
        self.kept, self.address = {}, ""

    def Fetch(self, request, context):
        if request.hash not in self.kept:
            context.abort(grpc.StatusCode.NOT_FOUND, "")
        return to_pieces(self.kept[request.hash])

    def ask(self, name, seeds, before=5, after=3, steps=4, **fields):
        """A prompt with a picture for each seed."""
        ids, media = list(range(10, 10 + before)), []
        shape, counts = ((1, 16, 40, 3), [10]) if name == QWEN else ((1, 24, 24, 3), [9])
        shape, counts = ((3, *shape[1:]), counts * 3) if name == SMOL else (shape, counts)
        for seed in seeds:
            key, runs = hashlib.sha256(f"{name} {seed}".encode()).digest(), []
            pixels = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
            colours = {"mean": np.full(3, 120, np.float32), "std": np.full(3, 60, np.float32)}
            self.kept[key] = {"pixels": pixels} | colours
            for count in counts:
                runs += len(ids), count
                ids += [FIRST] * count + [7]
            place = {"runs": pack(runs), "grid": [1, 2, 5], "source": self.address}
            media.append(Media(hash=key, modality=MODALITY_IMAGE, **place))
        return order(ids + list(range(after)), steps, top_logprobs=3, media=media, **fields)

    def mixed(self, name, **fields):
        ask = partial(self.ask, name, **fields)
        return [ask([]), ask([0]), ask([1, 0], before=2), ask([0], after=7)]


@pytest.fixture(scope="module")
def shelf():
    server = grpc.server(ThreadPoolExecutor(2))
    add_TokenizerServicer_to_server(made := Shelf(), server)
    made.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield made
    server.stop(0)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return cache(lambda name: (folder := tmp_path_factory.mktemp(name), CASES[name](folder)))


def start(folder, **flags):
    return Replica("", trial.load(folder, **{"max_total_tokens": 512} | flags))


def plain(folder, orders, **flags):
    """Each alone, in one chunk and with nothing cached."""
    engine = trial.load(folder, attention_backend="torch", chunked_prefill_size=200, **flags)
    return [Replica("", engine).run(one)[0] for one in orders]


def error(answers, expected):
    def table(answers):
        found = [entry for one in answers for entry in (*one.prompt_logprobs, *one.logprobs)]
        return torch.tensor([[entry.logprob, *entry.top_logprobs] for entry in found])

    return (table(answers) - table(expected)).abs().max()


@pytest.mark.parametrize("name", [QWEN, slow(GEMMA)])
def test_the_kernels(case, shelf, name):
    orders = shelf.mixed(name) if ON_GPU else [shelf.ask(name, [0], 1, 0, 2)]
    answers = start(folder := case(name)[0], attention_backend="triton").run(*orders)
    assert error(answers, plain(folder, orders)) < 5e-4


@needs_gpu
def test_steps_with_pictures_and_after_them_stay_in_graphs(case, shelf):
    replica, orders = start(folder := case(QWEN)[0]), shelf.mixed(QWEN, steps=40)
    replica.engine.backend._trunk = None
    assert error(replica.run(*orders), plain(folder, orders)) < 5e-4


@pytest.mark.parametrize("name", NAMES)
def test_small_pools_preemption_and_hits_inside_a_picture(case, shelf, name):
    orders = [shelf.ask(name, [seed % 2], 2 + seed, steps=40) for seed in range(3)]
    sizes = {"max_total_tokens": 128, "mm_cache_tokens": 30, "chunked_prefill_size": 11}
    replica = start(folder := case(name)[0], **sizes)
    answers, last = replica.run(*orders), shelf.ask(name, [4], 6, after=0)
    assert replica.core.stats().preemptions
    answers += replica.run(last) + replica.run(last)
    assert name != GEMMA or answers[-1].cached_tokens == 12  # Its picture ends at 15.
    assert error(answers, plain(folder, [*orders, last, last])) < 5e-4


@pytest.mark.parametrize("name", [QWEN, GEMMA])
def test_prompt_logprobs_hidden_states_and_penalties(case, shelf, name):
    wants = {"prompt_logprobs_start": 1, "hidden_states_start": 6, "repetition_penalty": 1.5}
    orders = shelf.mixed(name, **wants)
    answers, expected = start(folder := case(name)[0]).run(*orders), plain(folder, orders)
    assert error(answers, expected) < 5e-4
    states = (floats(b"".join(one.hidden_states for one in each)) for each in (answers, expected))
    torch.testing.assert_close(*states, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_deterministic_results_are_the_same_in_any_company(case, shelf, name):
    flags = {"dtype": "bfloat16"} if ON_GPU else {}
    engine = start(case(name)[0], enable_deterministic_inference=True, **flags).engine
    assert not differences(engine, [*shelf.mixed(name), shelf.ask(name, [2], 6, after=0)])


def test_drafts_turn_by_their_own_positions(case, shelf):
    expected = plain(folder := case(QWEN)[0], orders := shelf.mixed(QWEN, steps=12))
    replica = start(folder, speculative_algorithm="ngram", max_running_requests=16)
    texts = [[*unpack(one.order.prompt), *one.tokens] for one in expected]
    script(replica.engine, texts, right=0.8)
    assert error(replica.run(*orders), expected) < 5e-4
    assert replica.core.stats().accepted_tokens


def test_a_draft_model_that_sees_no_picture_changes_no_answer(case, shelf, tmp_path):
    expected = plain(folder := case(QWEN)[0], orders := shelf.mixed(QWEN, steps=12))
    TEXTS["qwen2"](tmp_path)
    flags = {"speculative_algorithm": "standalone", "speculative_draft_model_path": str(tmp_path)}
    watched = Watched((replica := start(folder, max_running_requests=16, **flags)).engine)
    assert error(replica.run(*orders), expected) < 5e-4
    assert watched.rounds


@pytest.mark.parametrize("name", [QWEN, GEMMA])
def test_the_host_tier_gives_back_a_picture_and_no_other(case, shelf, name):
    one, other = (shelf.ask(name, [seed], before=12, after=20) for seed in (0, 1))
    replica = start(folder := case(name)[0], **tier.FLAGS)
    replica.run(one)
    for token in range(3):
        replica.run(order([token] * 70, 1))
    answers = replica.run(other) + replica.run(one)
    assert [answer.cached_tokens for answer in answers] == [0, 32]
    assert (replica.core.stats().restored_tokens, replica.core.stats().media_encodings) == (32, 2)
    assert error(answers, plain(folder, [other, one])) < 5e-4


def test_an_adapter_changes_the_text_and_not_a_pictures_embeddings(case, shelf, tmp_path):
    folder, model = case(QWEN)
    targets = r".*language_model.*(proj|embed_tokens)"
    adapted = lora.write_adapter(model, tmp_path / "adapter", target_modules=targets)
    shutil.copytree(folder, tmp_path / "merged")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    engine, orders = start(folder, **LORA).engine, shelf.mixed(QWEN)
    expected = plain(tmp_path / "merged", orders[:2]) + plain(folder, orders[2:])
    files = {"path": str(tmp_path / "adapter")}
    files["content_id"] = lora.prepare(engine, 999, files["path"]).content_id
    engine.forget([999])
    for one in orders[:2]:
        one.adapter.CopyFrom(pb.Adapter(**files))
    assert error(Replica("", engine).run(*orders), expected) < 5e-4


def test_quantized_text_weights_and_kv(case, shelf):
    """FP8 makes much of a small change in rounding, so a wrong picture sets the bound."""
    flags = {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}
    flags["dtype"] = "bfloat16" if ON_GPU else "float32"
    right, wrong = ([shelf.ask(GEMMA, [seed], prompt_logprobs_start=5)] for seed in (0, 1))
    replica = start(folder := case(GEMMA)[0], **flags)
    near, far = (error(replica.run(*right), plain(folder, one, **flags)) for one in (right, wrong))
    assert near < far / (2 if ON_GPU else 20)


def test_no_embedding_outlives_its_weights(case, shelf, tmp_path):
    replica, orders = start(folder := case(QWEN)[0]), shelf.mixed(QWEN)
    replica.run(*orders)
    assert not hold(replica.engine, released=["kv_cache", "weights"])
    assert not hold(replica.engine, new := retrain(folder, tmp_path))
    assert error(Replica("", replica.engine).run(*orders), plain(new, orders)) < 5e-4


def test_ranks_get_the_first_ones_embeddings(case, shelf):
    crew = Crew()
    try:
        for name in QWEN, GEMMA:
            folder, orders = case(name)[0], shelf.mixed(name)
            [answers] = crew.run(folder, partial(answers_to, orders), tp_size=2)
            assert error(answers, plain(folder, orders)) < 5e-4
    finally:
        crew.dismiss()


def test_bad_items_harm_no_other(case, shelf):
    orders = [shelf.ask(QWEN, [seed], before=1, after=0) for seed in (0, 10, 11, 12)]
    _, short, unfinite, gone = (one.media[0].hash for one in orders)
    shelf.kept[short]["pixels"] = shelf.kept[short]["pixels"][:, :8]
    shelf.kept[unfinite]["std"][0] = np.nan
    del shelf.kept[gone]
    good, *bad = start(folder := case(QWEN)[0]).run(*orders, may_fail=True)
    assert error([good], plain(folder, orders[:1])) < 5e-4
    causes = "makes 5 tokens of it, not 10", "std is not finite", f"{shelf.address}: not found"
    assert all(cause in one.ended.message for cause, one in zip(causes, bad, strict=True))
    reasons = pb.END_REASON_INVALID, pb.END_REASON_INVALID, pb.END_REASON_MEDIA_LOST
    assert tuple(one.ended.reason for one in bad) == reasons


def test_spans_tell_of_fetching_and_encoding(case, shelf, monkeypatch):
    spans, traces, trace = [], Traces(), bytes(range(24))
    monkeypatch.setattr(tracing, "exporter", SimpleNamespace(add=spans.append))
    replica = start(case(QWEN)[0])
    traces.received(Plans(marks=[{"slot": 0, "trace": trace}]))
    launch, apply = replica.engine.launch, replica.core.apply
    replica.engine.launch = lambda plan: (traces.received(Plans(plans=[plan])), launch(plan))
    replica.core.apply = lambda result: (traces.collected([result]), apply(result))
    replica.run(shelf.ask(QWEN, [0, 1, 0], trace=trace))
    assert [span.name for span in spans] == ["fetch", "fetch", "prefill"]
    assert spans[-1].attributes["radixmesh.encoded_tokens"] == 20


def test_replicas_on_other_nodes_are_refused(case):
    with pytest.raises(StartupError, match="--attn-dp-size with --nnodes"):
        start(case(QWEN)[0], nnodes=2, attn_dp_size=2, tp_size=2)
