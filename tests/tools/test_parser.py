"""Every format, through the detokenizer's filter."""

import json
import random

import pytest

from radixmesh.markup.formats import CALL_FORMATS
from radixmesh.markup.parser import Parser
from radixmesh.mesh.v1.common_pb2 import Markup
from tests.tools.answers import CALLS, TIDE, WRITTEN, Model, markers_of

every_format = pytest.mark.parametrize("form", CALL_FORMATS)
either_vocabulary = pytest.mark.parametrize("special", [True, False], ids=["tokens", "spelled"])
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def thinking_model(form, special, **options):
    """With an answer that reasons, talks and calls."""
    before = "<think>\nHm.\n</think>\n\nLet me see.\n"
    if form == "gpt-oss":
        before = f"{ANALYSIS}<|channel|>commentary<|message|>Let me see.<|end|><|start|>assistant"
    model = Model(form, special, reasoning_format="qwen3", **options)
    return model, [*model.encode(before + WRITTEN[form]), model.end_id]


@every_format
@either_vocabulary
def test_any_chunking_and_any_recovery_give_the_whole_result(form, special):
    model, ids = thinking_model(form, special)
    whole = model.answer(ids, [len(ids)])
    assert (whole.reasoning, whole.text, whole.finish) == ("Hm.", "Let me see.", "tool_calls")
    assert whole.parsed_calls == CALLS
    assert len(set(whole.ids)) == 2
    rng = random.Random(form)
    for sizes in [1], [2], [8], [1000], *([rng.randint(1, 12) for _ in range(9)] for _ in range(2)):
        assert model.answer(ids, sizes) == whole
    for at in range(1, len(ids), 3 if special else 11):
        assert model.answer(ids, [1000], break_at=at) == whole


@every_format
@either_vocabulary
def test_a_call_that_is_cut_off_reports_length(form, special):
    model = Model(form, special, call_required=True)
    ids = model.encode(WRITTEN[form])
    whole = model.says(WRITTEN[form])
    for count in range(1, len(ids) + 1, 1 if special else 3):
        cut = model.answer(ids[:count], [1000])
        assert count % 7 or cut == model.answer(ids[:count], [3])
        assert (cut.finish, cut.text) == ("length", "")
        assert cut.ids == whole.ids[: len(cut.ids)]
        for (name, part), (whole_name, arguments) in zip(cut.calls, whole.calls, strict=False):
            assert name == whole_name
            assert arguments.startswith(part.rstrip("�"))


@every_format
def test_arguments_stream_as_they_are_written(form):
    model = Model(form)
    chunks = model.chunks(model.encode(WRITTEN[form]))
    parts = [delta.tool_call.arguments for chunk in chunks for delta in chunk.deltas]
    assert max(map(len, parts)) <= len("</tool_call>")


@every_format
@either_vocabulary
def test_a_single_call_ends_the_sequence(form, special):
    model, ids = thinking_model(form, special, single_call=True)
    answers = [model.answer(ids, sizes) for sizes in ([1], [5], [1000])]
    assert answers[0] == answers[1] == answers[2]
    assert (answers[0].parsed_calls, answers[0].finish) == (CALLS[:1], "tool_calls")


@every_format
@either_vocabulary
def test_noise_is_read_alike_in_any_chunking(form, special):
    rng, model = random.Random(form), Model(form, special, reasoning_format="qwen3")
    words = [*markers_of(form), *"{}[]()\"'\\:,;=\n é", '"name"', '"arguments"', '"tide"', "moon"]
    for _ in range(15):
        text = WRITTEN[form]
        for _ in range(rng.randint(1, 6)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(words) + text[at + rng.choice([0, 1, 9]) :]
        ids = [*model.encode(text), model.end_id]
        assert model.answer(ids, [3, 11], rng.randrange(len(ids))) == model.answer(ids, [1000])


@every_format
@pytest.mark.parametrize(
    "text", ["It is <b>high</b> tide.\n", ' {"name": "Ann", "age": 3}', "[1] tide(x)", "\n\n", "<"]
)
def test_text_stays_as_it_is(form, text):
    assert Model(form).says(text) == (text, "", [], [], "stop", 0)


@pytest.mark.parametrize("form", [form for form in CALL_FORMATS if form != "gpt-oss"])
def test_a_call_to_an_undeclared_tool_stays_text(form):
    answer = Model(form, tool_names=["sun"]).says(WRITTEN[form])
    assert (answer.text, answer.calls, answer.finish) == (WRITTEN[form], [], "stop")


@pytest.mark.parametrize(
    ("form", "text", "arguments"),
    [
        ("qwen25", '<tool_call>{"arguments":{"a":1},"name":"tide"}</tool_call>', {"a": 1}),
        ("qwen25", '<tool_call>{"name":"tide","parameters":{"a":1}}', {"a": 1}),
        ("qwen25", '<tool_call>{"name":"tide","arguments":{"a":1}\n</tool_call>', {"a": 1}),
        ("qwen25", r'<tool_call>{"name":"tide","arguments":"{\"a\":1}"}</tool_call>', {"a": 1}),
        ("qwen25", '<tool_call>{"name":"tide","arguments":null}</tool_call>', {}),
        ("qwen25", '<tool_call>{"name":"tide"}</tool_call>\n', {}),
        ("qwen25", '<tool_call>\n{{"name":"tide","arguments":{"a":1}}}\n</tool_call>', {"a": 1}),
        ("llama3", '{"name":"tide","parameters":{"a":1}}}', {"a": 1}),
        ("llama3", '\n{"type":"function","name":"tide","parameters":{"a":1}}', {"a": 1}),
        ("mistral", '[TOOL_CALLS][{"name":"tide","arguments":{"a":1},"id":"abcdefghi"}]', {"a": 1}),
        ("mistral", '[TOOL_CALLS]tide[CALL_ID]abcdefghi[ARGS]{"a":1}', {"a": 1}),
        ("mistral", '[TOOL_CALLS]tide{"a":1}', {"a": 1}),
        ("gpt-oss", ' to=functions.tide<|channel|>commentary json<|message|>{"a":1}', {"a": 1}),
        ("pythonic", "[ tide( a = (1, 2,), b={1: 'x',} , ) ]", {"a": [1, 2], "b": {"1": "x"}}),
        (
            "pythonic",
            "[tide(a=1_000, b=.5, c=0x10, d=true)]",
            {"a": 1000, "b": 0.5, "c": 16, "d": True},
        ),
        ("pythonic", "[tide(a='''x\n'y' ''', b='', c=low)]", {"a": "x\n'y' ", "b": "", "c": "low"}),
        ("pythonic", r"[tide(a='\x41\u00e9\U0001F30A\ud83c\udf0a\d\'')]", {"a": "Aé🌊🌊\\d'"}),
    ],
)
def test_what_else_models_write(form, text, arguments):
    answer = Model(form).says(text)
    assert answer.parsed_calls == [("tide", arguments)]
    assert (answer.text, answer.finish) == ("", "tool_calls")


def test_python_literals_become_their_json():
    rng = random.Random(0)

    def value(depth):
        text = "".join(rng.choices("a'\"\\\n\t,)]é🌊\0 ", k=rng.randrange(6)))
        plain = [
            text,
            rng.randint(-99, 99),
            rng.random() * 10.0 ** rng.randint(-30, 30),
            None,
            True,
        ]
        if depth and rng.random() < 0.6:
            items = [value(depth - 1) for _ in range(rng.randrange(3))]
            return rng.choice([items, {f"{text}{at}": each for at, each in enumerate(items)}])
        return rng.choice(plain)

    model = Model("pythonic")
    for _ in range(80):
        a, b = value(3), value(0)
        assert model.says(f"[tide(a={a!r}, b={b!r})]").parsed_calls == [("tide", {"a": a, "b": b})]


def test_broken_arguments_are_no_finished_call():
    answer = Model("qwen25").says('<tool_call>{"name": "tide", "arguments": {"a": [1</tool_call>')
    assert (answer.calls, answer.text, answer.finish) == ([("tide", '{"a": [1')], "", "stop")


def test_a_stop_string_cuts_a_call_like_any_text():
    answer = Model("qwen25", stops=['"days"']).says(WRITTEN["qwen25"])
    place = json.dumps(TIDE["place"], ensure_ascii=False)
    assert (answer.calls, answer.finish) == ([("tide", f'{{"place": {place}, ')], "stop")


def test_a_stop_string_after_whole_calls_ends_a_turn_that_called():
    answer = Model("qwen25", stops=["\nUser:"]).says(WRITTEN["qwen25"] + "\nUser: Hi")
    assert (answer.parsed_calls, answer.text, answer.finish) == (CALLS, "", "tool_calls")


@pytest.mark.parametrize("closing", ["", "</think>"])
def test_only_kimi_calls_from_within_its_reasoning(closing):
    def said(form):
        return Model(form, reasoning_format="qwen3").says(f"<think>Hm. {WRITTEN[form]}{closing}")

    kimi, qwen = said("kimi_k2"), said("qwen25")
    assert (kimi.reasoning, kimi.text, kimi.parsed_calls) == ("Hm.", "", CALLS)
    assert (qwen.reasoning, qwen.calls) == (f"Hm. {WRITTEN['qwen25']}", [])


def test_a_marker_that_has_a_token_is_text_when_spelled():
    model = Model("qwen25", reasoning_format="qwen3", reasoning_open=True)
    spelled = model.encode("a </thi") + model.encode("nk> b</think><tool_") + model.encode("call>")
    call = '{"name": "moon", "arguments": {}}'
    answer = model.answer([*spelled, *model.encode(call), model.end_id])
    assert answer[:3] == (f"<tool_call>{call}", "a </think> b", [])


@pytest.mark.parametrize(
    ("options", "text", "reasoning", "content"),
    [
        ({}, "<think>\nHm.\n\nSo.\n</think>\n\n Red\n", "Hm.\n\nSo.", " Red\n"),
        ({}, "\n<think>Hm. ", "Hm. ", ""),
        ({}, " Red <think>x</think>", "", " Red <think>x</think>"),
        ({}, "<think>\n\n</think>\n\nRed", "", "Red"),
        ({"reasoning_open": True}, " Red\n", " Red\n", ""),
        ({"reasoning_open": True}, "Hm.</think>Red</think>", "Hm.", "Red</think>"),
        ({"reasoning_open": True}, "<think>\nHm.</think>Red", "Hm.", "Red"),
        ({"reasoning_inline": True}, "<think>\nHm.\n</think>\n\nRed", "", None),
    ],
)
@either_vocabulary
def test_think_tags(options, text, reasoning, content, special):
    answer = Model("", special, reasoning_format="deepseek-r1", **options).says(text)
    assert (answer.reasoning, answer.text) == (reasoning, text if content is None else content)


def test_reasoning_tokens_run_to_the_end_of_the_block():
    for model, thought, rest in [
        (Model("", reasoning_format="qwen3"), "<think>\nHm.\n</think>", "\n\nRed"),
        (Model("", reasoning_format="qwen3", reasoning_open=True), "Hm.", ""),
        (Model("gpt-oss"), ANALYSIS.partition("<|start|>")[0], "<|channel|>final<|message|>Red"),
    ]:
        answer = model.says(thought + rest)
        assert answer.reasoning_tokens == len(model.encode(thought))
        assert (answer.reasoning, answer.text) == ("Hm.", "Red" if rest else "")


@pytest.mark.parametrize(
    ("form", "before", "repeated"),
    [
        ("qwen25", '<tool_call>{"name": "tide", "arguments": {"a": "', "word "),
        ("qwen25", '<tool_call>{"arguments": {"a": [', "[1, "),
        ("qwen25", "", "<tool_call>"),
        ("qwen25", "<think>", " \n"),
        ("pythonic", "[tide(a=", "['x', "),
        ("gpt-oss", "", "<|channel|>x"),
    ],
)
def test_the_parser_never_goes_back_far(form, before, repeated):
    """Each token's work is bounded by what is unread, so the time is linear."""
    reasoning = "gpt-oss" if form == "gpt-oss" else "qwen3"
    parser = Parser(Markup(call_format=form, tool_names=["tide"], reasoning_format=reasoning))
    parser.feed(before)
    for _ in range(2000):
        parser.feed(repeated)
        assert len(parser.reader._text) < 400
