"""SGLang's launch lines and --config files."""

import pytest

from radixmesh.cli.sglang import FOREIGN
from radixmesh.errors import CommandError
from radixmesh.settings import Settings
from tests.cli.test_flags import parse
from tests.support.mesh import ROOT

CONFIG = """# the chat server
model-path: org/model
served-model-name: 1.10
port: 8000
mem-fraction-static: 0.8
disable-radix-cache: true
disable-cuda-graph: false
tensor-parallel-size: 1
enable-metrics: false
context-length:
"""
SAVED = Settings(
    "org/model",
    served_model_name="1.10",
    port=8000,
    mem_fraction_static=0.8,
    disable_radix_cache=True,
)


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (path := tmp_path / "server.yaml").write_bytes(text.encode(encoding))
        return f"--config={path}"

    return write


def test_a_launch_line_carries_over(capsys):
    line = """--model-path m --tp 1 --dp 1 --trust-remote-code --dtype half --kv-cache-dtype auto
        --attention-backend torch_native --context-len 99
        --skip-tokenizer-init --enable-cache-report --cuda-graph-max-bs 8"""
    assert parse(*line.split()) == Settings(
        "m", dtype="float16", attention_backend="torch", context_length=99, cuda_graph_max_bs=8
    )
    assert "--trust-remote-code changes nothing" in capsys.readouterr().err


def test_each_refused_flag_is_named_with_advice_and_documented(capsys):
    manual = (ROOT / "docs" / "sglang.md").read_text()
    for foreign in FOREIGN:
        for flag in foreign.flags.split():
            assert f"`{flag}`" in manual
            if foreign.same != "":
                with pytest.raises(SystemExit, match="2"):
                    parse("m", flag, "2")
                (message,) = capsys.readouterr().err.splitlines()
                assert flag in message
                assert foreign.advice in message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace(": ", ":\xa0"),
        lambda text: text.replace("\n", " \r\n"),
        lambda text: text.replace("-", "_").replace(": ", ":\t"),
        lambda text: "---\n" + text.replace("true", "Yes").replace("port", "--PORT").rstrip(),
        lambda text: text.replace("8000", '"8000"  # HTTP').replace("model-path", "model"),
    ],
)
def test_a_config_is_read_as_people_save_it(config, encoding, edit):
    assert parse(config(edit(CONFIG), encoding)) == SAVED


def test_the_command_line_overrides_the_config_and_a_service_takes_its_part(config):
    settings = parse("other", "--port=9", config(CONFIG))
    assert (settings.model_path, settings.port, settings.mem_fraction_static) == ("other", 9, 0.8)
    shared = config(CONFIG + "worker-address: unix:/w")
    expected = Settings(disable_radix_cache=True, worker_address="unix:/w")
    assert parse(shared, service="scheduler") == expected
    assert parse("m", config("# nothing yet\n")) == Settings("m")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port: 1\nport: 2", "line 2: --port was given another value"),
        ("\nport: 0", "line 2: .*--port: must be a port"),
        ("port: [1]", "--port takes one value"),
        ("disable-radix-cache: maybe", "true or false"),
        ("pp-size: 2", "--pp-size can only be 1"),
        ("max-prefill-tokens: [1, 2]", "--max-prefill-tokens is not supported: use"),
        ("colour: false", "--colour is not supported"),
        ("config: other.yaml", "--config is not supported"),
        ("[a]: 1", "name of a flag"),
        ("port 8000", "lines such as"),
        ("port: [", "not valid YAML.*line 1"),
        ("- " * 1000, "not valid YAML"),
        ("host: é", "not UTF-8"),
    ],
)
def test_a_bad_config_is_named(config, text, cause):
    with pytest.raises(CommandError, match=rf"server\.yaml.*{cause}"):
        parse("m", config(text, "latin-1"))
