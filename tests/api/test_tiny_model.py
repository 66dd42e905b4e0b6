"""A tiny Llama with a SentencePiece-style tokenizer, started from files as Windows saves them."""

import json
import socket
from contextlib import ExitStack

import pytest

from tests.api.clients import PROTOCOLS, Refused, call, fetch, stats
from tests.detokenizer.test_text import LLAMA_2, sentencepiece
from tests.support.checkpoints import tiny_model
from tests.support.mesh import Mesh, wait_until

HELLO = 259
"""The token "▁hello"."""
CONTEXT = 16_384


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_model(vocab_size=261, max_position_embeddings=CONTEXT).save_pretrained(folder)
    files = {
        "config.json": (folder / "config.json").read_text(),
        "generation_config.json": '{"do_sample": true, "temperature": 0.7, "top_k": 1}',
        "tokenizer.json": sentencepiece(LLAMA_2).to_str(pretty=True),
        "tokenizer_config.json": '{"tokenizer_class": "PreTrainedTokenizerFast"}',
        "server.yaml": f"max_running_requests: 4\nmax_total_tokens: {4 * CONTEXT}\ndtype: float\n",
    }
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8-sig", newline="\r\n")
    with Mesh(folder, "--config", folder / "server.yaml") as mesh:
        yield mesh


def test_the_first_space_is_kept(mesh, protocol):
    assert call(mesh, protocol, "a", max_tokens=2, logit_bias={HELLO: 100}).text == " hello hello"


def test_the_models_own_defaults_hold_on_every_protocol(mesh):
    greedy = call(mesh, "grpc", "a", max_tokens=16, ignore_eos=True, temperature=0)
    assert all(
        call(mesh, each, "a", max_tokens=16, ignore_eos=True) == greedy for each in PROTOCOLS
    )
    assert call(mesh, "grpc", "a", max_tokens=16, ignore_eos=True, top_k=-1, seed=0) != greedy
    assert fetch(mesh, "/model_info")["preferred_sampling_params"]["temperature"] == 0.7


def test_a_chat_without_a_template_says_what_to_do(mesh):
    with pytest.raises(Refused, match="--chat-template"):
        call(mesh, "chat", [{"role": "user", "content": "a"}])


@pytest.mark.parametrize(("stream", "prompt"), [(True, 1), (False, 1), (True, 8000)])
def test_requests_stop_when_their_clients_go_whether_running_or_waiting(mesh, stream, prompt):
    before = stats(mesh)

    def load():
        now = stats(mesh)
        return now["running"], now["waiting"], now["cancellations"] - before["cancellations"]

    with ExitStack() as connections:
        for token in range(12):
            fields = {"prompt": [token] * prompt, "max_tokens": 8000, "ignore_eos": True}
            body = json.dumps(fields | {"stream": stream})
            head = (
                f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
            )
            connection = connections.enter_context(
                socket.create_connection(("127.0.0.1", mesh.port))
            )
            connection.sendall((head + body).encode())
        wait_until(lambda: sum(load()) == 12 and (prompt > 1 or load() == (4, 8, 0)))
    wait_until(lambda: load() == (0, 0, 12) and not stats(mesh)["held_pages"])
    assert stats(mesh)["generated_tokens"] - before["generated_tokens"] < 4 * 8000
