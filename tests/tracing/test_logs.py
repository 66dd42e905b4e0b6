import json
import logging
import random
import re
import sys

import pytest

from radixmesh import tracing
from radixmesh.cli.logs import Json, Text

FORGED = '12:00:00.000 INFO    gateway     request ended outcome=ok"}'
AWKWARD = [*'\n\r\x0b\x0c\x1c\x85\u2028\u2029\x1b\0\u202e\ud800"\\= é', FORGED, "%s"]


def record(text):
    try:
        raise ValueError(text)
    except ValueError:
        made = logging.LogRecord("radixmesh", logging.INFO, "", 0, "%s", (text,), sys.exc_info())
    made.fields = {"request_id": text, "seconds": 0.5}
    return made


def test_no_text_forges_a_line_or_a_field():
    draw = random.Random(0)
    for _ in range(300):
        text = "".join(draw.choices(AWKWARD, k=draw.randint(1, 6)))
        _, *rest = lines = Text("gateway").format(record(text)).splitlines()
        assert all(line.isprintable() for line in lines)
        assert all(line.startswith("  | ") for line in rest)
        [value] = re.findall(r" request_id=(.*) seconds=0.5$", "\n".join(lines), re.MULTILINE)
        assert json.loads(value) == text

        [line] = Json("gateway").format(record(text)).splitlines()
        parsed = json.loads(line)
        assert (parsed["message"], parsed["request_id"], parsed["seconds"]) == (text, text, 0.5)
        assert parsed["exception"].startswith("Traceback")


TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.mark.parametrize(
    ("header", "sampled"),
    [
        (f"00-{TRACE}-{PARENT}-01", True),
        (f" 00-{TRACE}-{PARENT}-02\t", False),
        (f"07-{TRACE}-{PARENT}-03-later", True),
    ],
)
def test_a_traceparent_is_read(header, sampled):
    assert tracing.parse(header) == (bytes.fromhex(TRACE + PARENT), sampled)


@pytest.mark.parametrize(
    "header",
    [
        "",
        f"ff-{TRACE}-{PARENT}-01",
        f"00-{TRACE}-{PARENT}-01-more",
        f"00-{TRACE.upper()}-{PARENT}-01",
        f"00-{'0' * 32}-{PARENT}-01",
        f"00-{TRACE}-{'0' * 16}-01",
        "00-" + "\u0664" * 32 + f"-{PARENT}-01",
    ],
)
def test_a_broken_traceparent_starts_a_new_trace(header):
    span = tracing.begin("call", header, "vendor=1")
    assert (len(span.parent), span.state) == (16, "")
    assert span.trace_id != TRACE
