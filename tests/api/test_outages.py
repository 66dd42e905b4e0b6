"""What clients see while services are missing, with a scheduler that repeats the prompt."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.api.clients import PROTOCOLS, Refused, call, channel_to, events, open_url, stats
from tests.gateway.front import Front, health
from tests.support.mesh import wait_until

# With a generated tokenizer each byte of this is a token, so a break falls inside a character, or
# inside the start of the stop string.
TEXT = "世界🙂"
STOP = "界🙂世界!"


@pytest.fixture
def dummy(tmp_path):
    (tmp_path / "config.json").write_text('{"vocab_size": 1000}')
    return tmp_path


def long_stream(front):
    return open_url(front, "/v1/completions", {"prompt": [97], "max_tokens": 4000, "stream": True})


def test_services_start_in_any_order_and_streams_outlive_each(dummy):
    with (
        Front(dummy, step_seconds=0.005, start=["gateway"]) as front,
        ThreadPoolExecutor(2 * len(PROTOCOLS)) as pool,
    ):
        for service in "detokenizer", "tokenizer", "scheduler":
            assert wait_until(lambda: health(front.url)) == 503
            for protocol in "grpc", "completions stream":
                with pytest.raises(Refused, match="not ready"):
                    call(front, protocol, TEXT)
            front.start(service)
        front.wait_until_ready()

        def start(length):
            options = {"max_tokens": length, "stop": [STOP], "logprobs": 1}
            return [pool.submit(call, front, each, TEXT, **options) for each in PROTOCOLS]

        expected = start(200)[0].result()
        assert expected.text == TEXT * 20
        for service in "scheduler", "detokenizer", "tokenizer":
            wait_until(lambda: stats(front)["running"] == 0)
            running = start(200)
            wait_until(lambda: stats(front)["running"] == len(PROTOCOLS))
            time.sleep(0.1)
            front.kill(service, signal.SIGTERM)
            wait_until(lambda: health(front.url) == 503)
            arriving = start(200)
            front.start(service)
            assert [each.result() for each in running + arriving] == [expected] * 2 * len(PROTOCOLS)
        assert front.log().count("continuing") == 2
        assert "Traceback" not in front.log()


def test_a_stream_that_cannot_go_on_ends_in_an_error(dummy):
    services = "gateway", "detokenizer", "scheduler"  # ids need no tokenizer
    with Front(dummy, "--recovery-timeout", 4, start=services) as front:

        def wait_for_model():
            def answers():
                try:
                    return stats(front)
                except (Refused, OSError):
                    return None

            wait_until(answers)

        wait_for_model()
        with long_stream(front) as response:
            front.kill("scheduler")
            with pytest.raises(Refused, match="did not come back within 4 s"):
                list(events(response))
        with pytest.raises(Refused, match="not ready") as raised:
            long_stream(front)
        assert raised.value.status == 503

        front.start("scheduler")
        wait_for_model()
        with long_stream(front) as response:
            front.kill("scheduler")
            front.weights_id = "retrained"
            front.start("scheduler")
            with pytest.raises(Refused, match="other weights"):
                list(events(response))

        with long_stream(front) as response:
            front.processes["gateway"].send_signal(signal.SIGINT)
            with pytest.raises(Refused, match="shutting down"):
                list(events(response))
        assert front.processes["gateway"].wait(10) == 0


def test_health_is_watched_and_a_response_that_is_cut_off_raises(dummy):
    with (
        Front(dummy) as front,
        channel_to(front) as channel,
        openai.OpenAI(base_url=f"{front.url}/v1", api_key="none") as client,
    ):
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        stream = client.responses.create(input=TEXT, stream=True, extra_body={"ignore_eos": True})
        front.kill("scheduler")
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        front.processes["gateway"].send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
