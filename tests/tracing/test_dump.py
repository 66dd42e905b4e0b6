import subprocess
from functools import partial

import numpy as np
import pytest
import torch

from radixmesh.cli import flags
from radixmesh.cli.main import build_parser
from radixmesh.errors import CommandError, StartupError
from radixmesh.services.worker.dump import feed_file
from radixmesh.services.worker.loading import load_engine
from radixmesh.settings import Settings
from tests.support.checkpoints import tiny_model
from tests.support.driving import logprob_error, run_jobs, shared_prefix_jobs
from tests.support.mesh import RADIXMESH, ROOT

INFO = "model.forward_batch_info."
SIZES = {"max_total_tokens": 256, "page_size": 16, "max_running_requests": 4}


@pytest.fixture
def model(tmp_path):
    model = tiny_model(vocab_size=304)
    model.save_pretrained(tmp_path)
    return model


def start(folder, **more):
    dump = {"debug_tensor_dump_output_folder": str(folder / "dump")}
    return load_engine(Settings(str(folder), dtype="float32", **SIZES, **dump, **more))


def passes(folder):
    return [torch.load(path) for path in sorted(folder.glob("dump/TP0_PP0_Rank0_pid*/Pass*.pt"))]


def expected(model, ids):
    """What transformers' modules give, under the dump's names. A name in a tuple is the input."""
    seen = {}

    def keep(name, _, inputs, output):
        seen[name], seen[name,] = output[0], inputs[0][0]

    leaves = [(name, each) for name, each in model.named_modules() if not [*each.children()]]
    hooks = [each.register_forward_hook(partial(keep, name)) for name, each in leaves]
    model(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    for layer in "model.layers.0", "model.layers.1":
        parts = [seen[f"{layer}.self_attn.{each}_proj"] for each in "qkv"]
        seen[f"{layer}.self_attn.qkv_proj"] = torch.cat(parts, 1)
        seen[f"{layer}.self_attn.attn"] = seen[f"{layer}.self_attn.o_proj",]
        seen[f"{layer}.mlp.act_fn"] = seen[f"{layer}.mlp.down_proj",]
    return seen


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_every_value_of_mixed_steps_equals_that_of_transformers(tmp_path, model, backend):
    engine = start(tmp_path, attention_backend=backend, chunked_prefill_size=16)
    jobs = run_jobs(engine, shared_prefix_jobs(304, [(0, 3), (0, 21)], steps=2))
    assert logprob_error(model, jobs) < 1e-3
    ids = [job.prompt + job.tokens for job in jobs]
    references = [expected(model, each) for each in ids]
    dumps = passes(tmp_path)
    assert [dump[f"{INFO}extend_seq_lens"].tolist() for dump in dumps] == [[3, 13], [1, 8], [1]]
    for dump, owners in zip(dumps, ([0, 1], [0, 1], [1]), strict=True):
        counts, positions = dump[f"{INFO}extend_seq_lens"], dump[f"{INFO}positions"].tolist()
        rows = list(zip(np.repeat(owners, counts), positions, strict=True))
        assert dump[f"{INFO}input_ids"].tolist() == [ids[job][at] for job, at in rows]
        last_rows = [rows[end - 1] for end in counts.cumsum(0)]
        names = [name for name in dump if not name.startswith(INFO)]
        assert len(names) == 3 + 2 * 7
        for name in names:
            wanted = last_rows if name == "lm_head" else rows
            reference = torch.stack([references[job][name][at] for job, at in wanted])
            torch.testing.assert_close(dump[name].cpu(), reference, atol=1e-3, rtol=1e-3)


def test_an_input_file_is_dumped_and_the_server_exits(tmp_path, model):
    np.save(tmp_path / "ids.npy", ids := np.arange(40, dtype=np.uint16).reshape(2, 20))
    command = [*RADIXMESH, "serve", tmp_path, "--device", "cpu", "--dtype", "float32"]
    command += ["--chunked-prefill-size", "16", "--debug-tensor-dump-layers", "1"]
    command += ["--debug-tensor-dump-input-file", tmp_path / "ids.npy"]
    command += ["--debug-tensor-dump-output-folder", tmp_path / "dump"]
    subprocess.run(command, cwd=ROOT, check=True)
    dumps = passes(tmp_path)
    assert [len(dump["model.norm"]) for dump in dumps] == [16, 4, 16, 4]
    assert {name.split(".")[2] for name in dumps[0] if ".layers." in name} == {"1"}
    logits = expected(model, ids[1].tolist())["lm_head"][-1:]
    torch.testing.assert_close(dumps[-1]["lm_head"], logits, atol=1e-3, rtol=1e-3)


def test_what_cannot_be_dumped_is_refused_by_name(tmp_path, model):
    engine, path = start(tmp_path), tmp_path / "ids.npy"
    for ids in [1.0], [], [304], [-1], [0] * 257, [[[1]]], np.array([{}]):
        np.save(path, ids)
        with pytest.raises(StartupError, match=r"ids\.npy"):
            feed_file(engine, str(path))
    with pytest.raises(StartupError, match="dump-layers: the model's go up to 1"):
        start(tmp_path, debug_tensor_dump_layers="0,2")


def test_layers_are_listed_in_any_usual_way(tmp_path):
    def layers(*given):
        arguments = build_parser().parse_args(["serve", "m", *map(str, given)])
        return flags.read_settings(arguments, None).debug_tensor_dump_layers

    folder, file = ("--debug-tensor-dump-output-folder", "d"), tmp_path / "flags.yaml"
    file.write_text("debug_tensor_dump_layers: [0, 5]\n")
    for given in ("--debug-tensor-dump-layers", 0, 5), ("--config", file):
        assert layers(*given, *folder) == "0,5"
        with pytest.raises(CommandError, match="needs --debug-tensor-dump-output-folder"):
            layers(*given)
