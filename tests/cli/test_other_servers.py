"""The load generator against a server that is not ours, and misbehaves."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from random import Random

import pytest

from radixmesh.bench import load, suite
from radixmesh.errors import CommandError
from radixmesh.http_client import Completion


def events(*values):
    lines = (f"data: {json.dumps(value, ensure_ascii=False)}\r\n\r\n" for value in values)
    return "".join(lines).encode()


def text(piece, finish=None):
    return {"choices": [{"text": piece, "finish_reason": finish}]}


WHOLE = events(text("a"), text("b"), text("c", "length")) + b"data: [DONE]\n\n"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200 if self.path == "/v1/models" else 404, b'{"data": [{"id": "other"}]}')

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.seen.append((self.headers["Authorization"], body))
            server.running += 1
            server.peak = max(server.peak, server.running)
            answer = server.answers.pop(0) if server.answers else (200, WHOLE)
        time.sleep(0.1)
        with server.lock:
            server.running -= 1
        self.reply(*answer)

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def other():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.lock = f"http://127.0.0.1:{server.server_port}", threading.Lock()
        server.answers, server.seen, server.running, server.peak = [], [], 0, 0
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def test_concurrency_key_and_a_server_with_no_usage(other):
    plan = load.Load(concurrency=3, num_prompts=9, input_len=5, disable_ignore_eos=True)
    summary = load.run(other.url, plan, "key").summary()
    assert other.peak == 3
    assert (summary["prompt_tokens"], summary["output_tokens"]) == (45, 27)
    assert len({body["prompt"] for _, body in other.seen}) == 10
    sent = {(key, body["model"], "ignore_eos" in body) for key, body in other.seen}
    assert sent == {("Bearer key", "other", False)}


def test_failures_are_counted_and_give_no_tokens(other):
    other.answers = [
        (200, WHOLE),
        (200, events(text("cut off"))),
        (200, events(text("a"), {"error": {"message": "out of memory"}})),
        (200, b"data: <html>\n\n"),
        (429, b"slow down"),
    ]
    summary = load.run(other.url, load.Load(concurrency=1, num_prompts=5)).summary()
    assert (summary["completed"], summary["failed"], summary["output_tokens"]) == (1, 4, 3)
    causes = ["ended before", "out of memory", "<html>", "429: slow down"]
    for cause, error in zip(causes, summary["errors"], strict=True):
        assert cause in error


def test_the_standard_workloads_point_to_the_load_flags(other):
    with pytest.raises(CommandError, match="--concurrency"):
        suite.run(other.url)


def test_gaps_are_per_token_when_events_hold_several():
    sample = load.Sample([1.0, 1.4, 2.2], seconds=2.2, prompt_tokens=1, output_tokens=9)
    assert sample.token_gaps() == pytest.approx([0.1, 0.2])


@pytest.mark.parametrize("seed", range(20))
def test_events_may_be_cut_anywhere(seed):
    pieces = ["世界", "\u2028data: x\n", " é"]
    usage = {"choices": [], "usage": {"completion_tokens": 3}}
    data = b": ping\n\n" + events(*map(text, pieces), text("", "stop"), usage) + b"data:[DONE]\n\n"
    cuts = [0, *sorted(Random(seed).sample(range(len(data)), 40)), len(data)]
    completion = Completion()
    assert [piece for a, b in pairwise(cuts) for piece in completion.feed(data[a:b])] == pieces
    assert (completion.finish_reason, completion.usage) == ("stop", usage["usage"])
