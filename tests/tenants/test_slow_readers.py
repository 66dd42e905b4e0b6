"""The echo scheduler is fast enough to fill a connection's buffers in a moment."""

import json
import time
import urllib.request

import pytest

from radixmesh import Client
from tests.api.clients import stats
from tests.gateway.front import Front
from tests.support.mesh import wait_until

TOKENS = 3000
PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("model")).joinpath("config.json").write_text(
        '{"vocab_size": 1000}'
    )
    with Front(folder, step_seconds=0.0005) as front:
        yield front


def assert_paused(front):
    """The echo runs nothing, stays so, and serves another client."""

    def rests():
        before = stats(front)
        time.sleep(0.3)
        return not before["running"] and stats(front) == before

    wait_until(rests)
    with Client(front.grpc_address) as other:
        assert other.generate(PROMPT, max_tokens=3).token_ids == PROMPT
    return stats(front)["cancellations"]


@pytest.mark.parametrize("batch", [False, True])
def test_a_grpc_client_that_stops_reading_is_paused_and_loses_nothing(front, batch, monkeypatch):
    # Left to itself, gRPC would buffer megabytes.
    monkeypatch.setattr(
        "radixmesh.client.sync.channel_options", lambda _: [("grpc.http2.bdp_probe", 0)]
    )
    options, before = {"max_tokens": TOKENS, "top_logprobs": 10}, stats(front)["cancellations"]
    with Client(front.grpc_address) as client:
        call = client.stream_batch if batch else client.stream
        first = next(stream := call([PROMPT] if batch else PROMPT, **options))
        assert assert_paused(front) > before
        for _ in stream:
            pass
    result = first.result if batch else stream.result
    assert result.token_ids == [each.id for each in result.logprobs] == PROMPT * (TOKENS // 3)
    assert result.usage.output == TOKENS


def test_an_http_client_that_stops_reading_is_paused_and_loses_nothing(front):
    """Each event of this route repeats all output, which fills the socket's buffers soon."""
    params = {"max_new_tokens": TOKENS}
    body = {"input_ids": PROMPT, "sampling_params": params, "return_logprob": True, "stream": True}
    before = stats(front)["cancellations"]
    with urllib.request.urlopen(f"{front.url}/generate", json.dumps(body).encode()) as stream:
        assert assert_paused(front) > before
        *events, done, _ = stream.read().split(b"\n\n")
    assert done == b"data: [DONE]"
    assert json.loads(events[-1][6:])["output_ids"] == PROMPT * (TOKENS // 3)
