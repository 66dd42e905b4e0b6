"""The Python SDK against gateways that are down, die, misbehave or are newer than it is."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from radixmesh import RadixmeshError
from radixmesh.v1 import inference_pb2 as pb
from radixmesh.v1 import inference_pb2_grpc
from tests.clients.cases import W
from tests.gateway.echo_scheduler import REFUSED_SEED
from tests.gateway.front import Front
from tests.support.mesh import wait_until
from tests.support.ports import free_ports


@pytest.fixture(scope="module")
def echo(smollm2):
    with Front(smollm2, step_seconds=0.005) as front:
        yield front


@pytest.fixture
def down():
    return f"127.0.0.1:{free_ports(1)[0]}"


def test_calls_pass_over_a_gateway_that_is_down(connect, echo, down):
    client = connect([down, echo.grpc_address])
    for _ in range(2):  # Each begins with another address.
        assert client.generate(W, max_tokens=6).text == W
        assert [each.text for each in client.generate_batch([W, W], max_tokens=6)] == [W, W]
        assert client.detokenize([28]) == ","
    with pytest.raises(RadixmeshError, match=down) as caught:
        connect(down).generate_batch([W])
    assert caught.value.code == "unavailable"


def test_a_full_server_says_when_to_come_back(connect, echo):
    client = connect(echo.grpc_address)
    with pytest.raises(RadixmeshError) as caught:
        client.generate(W, seed=REFUSED_SEED)
    assert (caught.value.code, caught.value.retry_after) == ("overloaded", 1)
    updates = client.stream_batch([W] * 3, seed=REFUSED_SEED)
    assert [update.error.code for update in updates] == ["overloaded"] * 3


def test_with_no_patience_a_gateways_death_is_an_error_until_it_is_back(connect, echo):
    client = connect([echo.grpc_address] * 2, recovery_timeout=0)
    streams = client.stream(W, max_tokens=4000), client.stream_batch([W], max_tokens=4000)
    for stream in streams:
        next(stream)
    echo.kill("gateway")
    echo.start("gateway")
    for stream in streams:
        with pytest.raises(RadixmeshError) as caught:
            list(stream)
        assert caught.value.code == "unavailable"
    assert (W * 1000).startswith(streams[0].result.text)
    assert not streams[0].result.done
    echo.wait_until_ready()

    def answer():
        try:
            return client.generate(W, max_tokens=6).text
        except RadixmeshError:
            return None

    assert wait_until(answer, 5) == W


class Scripted(inference_pb2_grpc.InferenceServicer):
    def Generate(self, request, context):
        self.metadata = dict(context.invocation_metadata())
        yield pb.GenerateResponse(
            started={}, chunks=[{"token_ids": [7], "deltas": [{"text": "a"}]}]
        )
        if request.text == "skip a token":
            yield pb.GenerateResponse(chunks=[{"token_offset": 2, "token_ids": [9]}], usage={})
        if request.text == "be newer":
            deltas = [pb.Delta.FromString(b"\x7a\x01x"), pb.Delta(text="b" * (5 << 20))]
            chunk = pb.Chunk(token_offset=1, deltas=deltas, finish=pb.Finish(reason=99))
            yield pb.GenerateResponse(chunks=[chunk], usage={})

    def GenerateBatch(self, requests, context):
        next(requests)
        yield pb.GenerateBatchResponse()


@pytest.fixture(scope="module")
def scripted():
    servicer, server = Scripted(), grpc.server(ThreadPoolExecutor(2))
    inference_pb2_grpc.add_InferenceServicer_to_server(servicer, server)
    servicer.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    port = server.add_secure_port("127.0.0.1:0", grpc.local_server_credentials())
    servicer.secure_address = f"127.0.0.1:{port}"
    server.start()
    yield servicer
    server.stop(None).wait()


def test_lost_output_never_passes_for_a_result(connect, scripted):
    client = connect(scripted.address)
    for prompt in "end early", "skip a token":
        with pytest.raises(RadixmeshError) as caught:
            client.generate(prompt)
        assert caught.value.code == "data_loss"
    with pytest.raises(RadixmeshError, match="ended before"):
        client.generate_batch(["end early"])


def test_what_a_newer_server_adds_is_passed_over(connect, scripted):
    result = connect(scripted.address).generate("be newer", timeout=float("inf"))
    assert (result.text, result.finish_reason) == ("a" + "b" * (5 << 20), "unknown")


def test_credentials_and_metadata_are_used_and_a_proxy_is_not(connect, scripted, down, monkeypatch):
    monkeypatch.setenv("grpc_proxy", f"http://{down}")
    monkeypatch.delenv("no_proxy", raising=False)
    credentials = grpc.local_channel_credentials()
    client = connect(scripted.secure_address, credentials=credentials, metadata={"X-Team": "blue"})
    assert client.generate("be newer").done
    assert scripted.metadata["x-team"] == "blue"


@pytest.mark.parametrize("addresses", [[], "", "http://127.0.0.1:30000"])
def test_an_address_that_cannot_be_right_is_refused_at_once(connect, addresses):
    with pytest.raises(ValueError, match="address"):
        connect(addresses)
