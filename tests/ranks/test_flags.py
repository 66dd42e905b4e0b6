"""Which flags fit, and which processes they give."""

import pytest

from radixmesh.cli import flags, layout, placement
from radixmesh.cli.main import build_parser
from radixmesh.errors import CommandError

NODES = "--tp 2 --nnodes 2 --dist-init-addr 127.0.0.1:5000"


def parse(line):
    return flags.read_settings(build_parser().parse_args(["serve", "m", *line.split()]), None)


def places(line, **environment):
    return list(layout.places(parse(line), "/s", environment))


def test_both_of_sglangs_spellings_give_replicas_within_one_worker():
    old = "--tensor-parallel-size 4 --dp 2 --enable-dp-attention --expert-parallel-size 4"
    assert parse(old) == parse("--tp 4 --attn-dp-size 2 --ep 4")
    [worker], schedulers = (
        [each.settings.worker_address for each in places(old) if each.service == service]
        for service in ("worker", "scheduler")
    )
    assert worker.split(",") == schedulers == ["unix:/s/worker0", "unix:/s/worker1"]
    with pytest.raises(CommandError, match="needs `radixmesh serve`"):
        placement.with_addresses("worker", parse(old))


def test_whole_replicas_each_take_their_ranks_gpus():
    found = places("--tp 2 --dp 2", CUDA_VISIBLE_DEVICES="7,5,3,1,0")
    workers = [each.environment for each in found if each.service == "worker"]
    assert [each["CUDA_VISIBLE_DEVICES"] for each in workers] == ["7,5", "3,1"]
    with pytest.raises(CommandError, match=r"needs 4 GPUs.*--enable-dp-attention"):
        places("--tp 2 --dp 2", CUDA_VISIBLE_DEVICES="0,1")


def test_another_node_runs_only_ranks():
    assert [each.service for each in places(f"{NODES} --node-rank 1")] == ["worker"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--tp 4 --ep 3", "--ep-size 3 must divide --tp-size 4"),
        ("--dp 2 --enable-dp-attention", "--attn-dp-size 2 must divide --tp-size 1"),
        ("--tp 2 --enable-dp-attention", "needs one of --dp-size and --attn-dp-size"),
        ("--tp 3 --nnodes 2", "--nnodes 2 must divide"),
        ("--tp 2 --nnodes 2", "needs --dist-init-addr"),
        ("--tp 2 --dist-init-addr 127.0.0.1:5000", "needs --nnodes"),
        ("--tp 2 --nnodes 2 --dist-init-addr 0.0.0.0:5000", "where the other nodes reach"),
        ("--node-rank 1", "--node-rank must be below --nnodes"),
        (f"{NODES} --dp 2", "--dp-size with --nnodes"),
        ("--tp 2 --nnodes 2 --dist-init-addr node.invalid:5000", "RADIXMESH_LINK_SECRET"),
        (f"{NODES} --attn-dp-size 2 --link-tls", "--link-tls cannot"),
        ("--tp 2 --attn-dp-size 2 --debug-tensor-dump-output-folder x", "does not work with"),
    ],
)
def test_flags_that_do_not_fit_are_named(line, cause):
    with pytest.raises(CommandError, match=cause):
        parse(line)
