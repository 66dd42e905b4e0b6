"""What each kind of constraint accepts, once it is translated."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from radixmesh.matchers import compile_grammar, load_vocabulary
from radixmesh.services.tokenizer.templates import GrammarError
from radixmesh.settings import Settings
from tests.guides.conftest import CALL, END

NUMBER = {"type": "integer"}
TAGS = {
    "structures": [
        {"begin": "<f=a>", "schema": NUMBER, "end": "</f>"},
        {"begin": "<f=b>", "schema": {"type": "null"}, "end": "</f>"},
        {"begin": "<call>c", "schema": NUMBER, "end": ";"},
    ],
    "triggers": ["<f=", "<ca"],
}
TAG = {"type": "tag", "begin": "[", "content": {"type": "regex", "pattern": "x+"}, "end": "]"}
ANY = TAG | {"content": {"type": "any_text"}}


def tag(kind, **fields):
    return {"structural_tag": json.dumps({"format": {"type": kind, **fields}})}


def schema(**fields):
    return {"json_schema": json.dumps(fields)}


@pytest.fixture(scope="module")
def accepts(folder, grammar):
    vocabulary = load_vocabulary(Settings(str(folder)), 304, [END])

    def accepts(kind, text):
        """A $ stands for the marker <call>."""
        matcher = compile_grammar(vocabulary, grammar(**kind))
        assert not matcher.get_error()
        tokens = [CALL if byte == ord("$") else byte for byte in text.encode()]
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    return accepts


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ({"regex": r"^\d{2}/\w+?$"}, ["12/a_"], ["1/a", "١٢/a", "12/"]),
        ({"regex": "a\n(?P<x>b|é)<call>"}, ["a\né<call>"], ["ab<call>", "a\nb$"]),
        ({"regex": "(?i)yes|"}, ["YeS", ""], ["y"]),
        ({"choices": '["a", "ab", "😀\\"\\n", ""]'}, ["a", "ab", '😀"\n', ""], ["b", "aab"]),
        ({"gbnf": 'root ::= word "s"\nword ::= [a-z]+'}, ["ss", "cats"], ["s", "cat"]),
        (
            {"gbnf": '\ufeff#\r\nroot ::= N_1\r\n | "(" root "+" root ")"\nN_1::= [0-9]{1, 2}'},
            ["7", "(1+(22+3))"],
            ["123", "(1+2"],
        ),
        (
            {"gbnf": r'root ::= [^\]"/\x41-\u005A-] ("#\t\"" | ) . | [😀-😎]'},
            ['a#\t"\n', "[é", "😂"],
            ["Ba", "]a", "-a", "/a", "a"],
        ),
        ({"gbnf": 'root ::= ws "a" root | ws\nws ::= | " "'}, ["", " a aa "], ["  a"]),
        ({"lark": 'start: "<call>" <call> /<call>/ // <call>'}, ["<call>$<call>"], ["$$$"]),
        (
            {"structural_tag": json.dumps(TAGS)},
            ["", "hi <f", "é<f=a>1</f> and <f=b>null</f>$c2;."],
            ["<f=a>null</f>", "<f=c>", "<f=a>1", "a$d"],
        ),
        (
            tag("triggered_tags", triggers=["["], tags=[TAG], at_least_one=True),
            ["[x] a [xx]"],
            ["a[x]", "[x][y]"],
        ),
        (tag("tags_with_separator", tags=[TAG], separator=","), ["", "[x],[x]"], ["[x][x]"]),
        (
            tag("sequence", elements=[ANY, {"type": "grammar", "grammar": 'root ::= "a"+'}]),
            ["[[\n]aa"],
            ["[]]a"],
        ),
        (
            schema(type="object", properties={"a": NUMBER, "b": {"type": "array"}}),
            ['{"a": 1, "b": [1, {"c": 2}]}', "{}"],
            ['{"a":  1}', '{"a": 1}\n', '{"c": 1}'],
        ),
        (
            schema(type="array", **{"x-guidance": {"whitespace_flexible": True}}),
            ["[\n" + " " * 31 + "1]"],
            ["[\n" + " " * 32 + "1]"],
        ),
        (
            schema(allOf=[{"properties": {key: NUMBER}, "required": [key]} for key in "ab"]),
            ['{"a": 1, "b": 2}'],
            ['{"a": 1}'],
        ),
    ],
)
def test_a_constraint_means_what_it_says(accepts, kind, good, bad):
    assert [text for text in good + bad if accepts(kind, text)] == good


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ({"gbnf": 'a ::= "a"'}, "no rule 'root'"),
        ({"gbnf": "root ::= b"}, "no rule 'b'"),
        ({"gbnf": 'root ::= "a"\nb = "b'}, "line 2 .* not GBNF"),
        ({"gbnf": 'root ::= "a"\nroot ::= "b"'}, "line 2 .* again"),
        ({"gbnf": r'root ::= "\UFFFFFFFF"'}, "no character"),
        ({"json_schema": "[]"}, "must be an object"),
        ({"json_schema": '{"const": NaN}'}, "not JSON"),
        ({"json_schema": '{"items":' * 101 + "{}" + "}" * 101}, "100 levels"),
        (schema(items={"type": "string"}, uniqueItems=True), "in place of a set"),
        ({"structural_tag": "{}"}, "structures and triggers"),
        ({"structural_tag": json.dumps(TAGS | {"triggers": ["<f="]})}, "no trigger"),
        (tag("qwen_xml_parameter"), "qwen_xml_parameter"),
    ],
)
def test_a_malformed_constraint_is_refused_with_its_cause(grammar, kind, cause):
    with pytest.raises(GrammarError, match=cause):
        grammar(**kind)


def test_forced_text_is_spelled_exactly_by_a_sentencepiece_vocabulary(tmp_path, grammar):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    ids = {piece: token_id for token_id, piece in enumerate(pieces)}
    made = Tokenizer(models.BPE(ids, [("▁", "a")], unk_token="<unk>", byte_fallback=True))
    made.add_special_tokens(pieces[:3])
    spaces = normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")
    made.normalizer = normalizers.Sequence([normalizers.NFKC(), *spaces])
    made.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    made.save(str(tmp_path / "tokenizer.json"))
    vocabulary = load_vocabulary(Settings(str(tmp_path)), 300, [2])
    text = "a a<s>²e\u0301"
    tokens = compile_grammar(vocabulary, grammar(regex=text)).compute_ff_tokens()
    assert (tokens[:2], made.decode(tokens)) == ([ids["a"], ids["▁a"]], text)
