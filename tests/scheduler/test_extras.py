"""Sequences that are read, rather than only continued. The simulator mixes them with faults."""

import pytest

from radixmesh.arrays import pack, unpack
from radixmesh.mesh.v1.common_pb2 import ModelInfo
from radixmesh.mesh.v1.worker_pb2 import Result
from radixmesh.services.scheduler import extras
from radixmesh.services.scheduler.sequence import ProtocolError
from tests.scheduler.fake_worker import VOCABULARY, capacity
from tests.scheduler.simulator import Rig, order

PROMPT = list(range(20))


@pytest.mark.parametrize(
    ("fields", "cached"),
    [
        ({"max_tokens": 0}, 19),
        ({"prompt_logprobs_start": 1}, 0),
        ({"prompt_logprobs_start": 10}, 9),
        ({"prompt_logprobs_start": 20}, 19),
        ({"hidden_states_start": 0}, 0),
        ({"hidden_states_start": 10, "prompt_logprobs_start": 15}, 10),
        ({"hidden_states_start": 2**32 - 1}, 19),
        ({"prompt_embeddings": pack(PROMPT)}, 0),
    ],
)
def test_the_cache_gives_all_that_need_not_be_read(fields, cached):
    rig = Rig(capacity(page_size=1))
    rig.submit(order(1, PROMPT))
    rig.finish()
    record = rig.submit(order(2, PROMPT, **fields))
    rig.finish()
    assert record.cached_tokens == cached


def test_only_equal_embeddings_share_pages():
    rig = Rig(capacity(page_size=1))
    records = [
        rig.submit(order(id, [0] * 20, prompt_embeddings=pack([first, *PROMPT[1:]])))
        for id, first in enumerate([5, 6, 5])
    ]
    rig.finish()
    assert [record.cached_tokens for record in records] == [0, 0, 19]


def test_a_step_carries_a_bounded_payload(monkeypatch):
    monkeypatch.setattr(extras, "STEP_PAYLOAD_BYTES", 32)
    rig = Rig(capacity())
    for id in range(3):
        rig.submit(order(id, PROMPT, 0, hidden_states_start=0))
    rig.finish()
    assert {len(plan.tokens) for plan in rig.plans[:-1]} == {32}


def test_an_encoder_gets_whole_prompts_and_only_pools():
    model = ModelInfo(vocab_size=VOCABULARY, context_length=32, pooled_size=1)
    pool = capacity()
    pool.whole_prompts = True
    rig = Rig(pool, model)
    records = [rig.submit(order(id, PROMPT[:size], 0)) for id, size in enumerate([20, 20, 12, 1])]
    refused = rig.submit(order(9, PROMPT, 1))
    rig.finish()
    assert [unpack(plan.spans)[2::4].tolist() for plan in rig.plans] == [[20], [20, 12], [1]]
    assert [record.cached_tokens for record in records] == [0] * 4
    assert "only embeds or classifies" in refused.ended.message


def test_a_readout_that_nobody_asked_for_is_an_error():
    rig = Rig(capacity())
    rig.submit(order(1, [1]))
    rig.turn()
    with pytest.raises(ProtocolError, match="no readout"):
        rig.core.apply(Result(tokens=bytes(4), readouts=[{"id": 0}]))
