"""The spellings of --lora-paths."""

import pytest

from radixmesh import lora_paths
from radixmesh.cli.flags import write_settings
from radixmesh.errors import CommandError
from tests.cli.test_flags import parse

WANTED = [("a", "/x=y", False), ("org/b", "org/b", False), ("c", "ü", True)]
OBJECT = '{"lora_name": "c", "lora_path": "ü", "pinned": true}'


@pytest.mark.parametrize(
    "words",
    [
        ["a=/x=y", "org/b", OBJECT],
        ['{"a": "/x=y"}', "--lora-path", "org/b", OBJECT],
        [f'["a = /x=y", "org/b", {OBJECT}]'],
    ],
)
def test_each_spelling_reaches_the_gateway_and_enables_adapters(words):
    settings = parse("m", "--lora-paths", *words)
    assert settings.enable_lora
    (flag,) = write_settings(settings, "gateway")
    assert lora_paths.parse(parse("m", flag).lora_paths) == WANTED


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("\n  - a=/x=y\n  - org/b\n  - lora_name: c\n    lora_path: ü\n    pinned: Yes", WANTED),
        ("\n  a: /x=y\n  1.10: org/b", [WANTED[0], ("1.10", "org/b", False)]),
        (" a=/x=y", WANTED[:1]),
    ],
)
def test_a_config_file_has_a_list_a_mapping_or_one_value(tmp_path, text, wanted):
    (file := tmp_path / "server.yaml").write_bytes(f"\ufefflora-paths:{text}".encode())
    assert lora_paths.parse(parse("m", f"--config={file}").lora_paths) == wanted


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ('["a=x", "a=y"]', "two adapters are called 'a'"),
        ("=x", "name must be"),
        ("a,b=z", "no comma"),
        ("a=", "path must be"),
        ('{"a": 1}', "path must be"),
        ('{"lora_name": "a"}', "takes PATH, NAME=PATH"),
        ('{"lora_name": "a", "lora_path": "x", "pinned": "no"}', "true or false"),
        ("{a", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_value_is_named(capsys, value, cause):
    with pytest.raises(SystemExit):
        parse("m", "--lora-paths", value)
    assert cause in capsys.readouterr().err


def test_sizes_need_adapters():
    with pytest.raises(CommandError, match="--max-lora-rank needs --enable-lora"):
        parse("m", "--max-lora-rank=8")
