"""The echo scheduler is fast enough to fill a connection's buffers in a moment."""

import http.client
import json
import sys
import time
import urllib.request

import pytest

from radixmesh import Client
from tests.api.clients import fetch, stats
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


@pytest.fixture(autouse=True)
def _small_window(monkeypatch):
    """Left to itself, gRPC would buffer megabytes."""
    options = [("grpc.http2.bdp_probe", 0)]
    monkeypatch.setattr("radixmesh.client.sync.channel_options", lambda *_: options)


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
def test_a_grpc_client_that_stops_reading_is_paused_and_loses_nothing(front, batch):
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


def test_a_client_that_stays_away_is_given_up_and_an_sdk_then_resumes(front, monkeypatch):
    hasty = "import runpy, radixmesh.services.gateway.limits as limits; limits.STALLED_SECONDS = 2"
    command = [sys.executable, "-c", f"{hasty}; runpy.run_module('radixmesh', run_name='__main__')"]
    front.kill("gateway")
    monkeypatch.setattr("tests.gateway.front.RADIXMESH", command)
    front.start("gateway")
    front.wait_until_ready()

    options, params = {"max_tokens": TOKENS, "top_logprobs": 10}, {"max_new_tokens": TOKENS}
    body = {"input_ids": PROMPT, "sampling_params": params, "return_logprob": True, "stream": True}
    with (
        Client(front.grpc_address) as client,
        urllib.request.urlopen(f"{front.url}/generate", json.dumps(body).encode()) as events,
    ):
        next(stream := client.stream(PROMPT, **options))
        first = next(batch := client.stream_batch([PROMPT], **options))
        wait_until(lambda: not fetch(front, "/v1alpha/status")["replicas"][0]["sequences"])
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            events.read()
        assert [*stream, *batch]
    for result in stream.result, first.result:
        assert result.token_ids == [each.id for each in result.logprobs] == PROMPT * (TOKENS // 3)
    assert "Traceback" not in front.log()
    # The HTTP stream counts as far as it went, and each resumed one only once.
    with urllib.request.urlopen(f"{front.url}/metrics") as page:
        counts = [line.split()[-1] for line in page if line.startswith(b"sglang:prompt_tokens")]
    assert sum(map(float, counts)) == 3 * len(PROMPT)
