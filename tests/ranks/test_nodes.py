"""Two nodes as two commands, with data-parallel attention: a replica on each."""

import json
import shutil
import urllib.request
from contextlib import ExitStack

import psutil
import pytest
import torch

from radixmesh.client import Client
from tests.families.latent import deepseek
from tests.ranks.streams import Streams, wait_for_end
from tests.support.mesh import Mesh, wait_until
from tests.support.pace import slow
from tests.support.ports import free_ports

SECRET = {"RADIXMESH_LINK_SECRET": "a-secret-of-these-tests"}


@pytest.fixture(scope="module")
def model(tinier, tmp_path_factory):
    shutil.copytree(tinier, folder := tmp_path_factory.mktemp("latent"), dirs_exist_ok=True)
    sizes = {"vocab_size": 4096, "num_hidden_layers": 2, "tie_word_embeddings": True}
    return folder, deepseek("deepseek_v3", **sizes)(folder)


@pytest.fixture(scope="module")
def nodes(model):
    """Node 0 starts after a node that it refuses, and before one that it takes."""
    flags = ["--device", "cpu", "--dtype", "float32", "--tp", 2, "--dp", 2, "--enable-dp-attention"]
    flags += "--ep", 2, "--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{free_ports(1)[0]}"

    def node(rank, *more):
        return Mesh(model[0], *flags, "--node-rank", rank, *more, env=SECRET, wait=False)

    with ExitStack() as stack:
        odd, first = stack.enter_context(node(1, "--page-size", 4)), stack.enter_context(node(0))
        assert odd.process.wait(120) == 1
        assert "the nodes differ in --page-size: unset on node 0, but 4" in odd.log()
        second = stack.enter_context(node(1))
        for each in first, second:
            each.wait_until_ready()
        yield first, second


@pytest.fixture(scope="module")
def streams(nodes):
    return Streams(nodes[0])


def test_each_replica_has_a_cache_of_its_own_and_the_models_logprobs(nodes, model):
    assert list(nodes[1].pids()) == ["worker"]
    members = nodes[0].status()["members"]
    assert [each["replica"] for each in members if each["service"] == "worker"] == ["0", "1"]
    prompts = [[seed + 9] * 40 + [5, 6] for seed in range(6)]
    with Client(nodes[0].grpc_address) as client:
        results = client.generate_batch(prompts, max_tokens=4, logprobs=True, ignore_eos=True)
        for prompt, result in zip(prompts, results, strict=True):
            tokens = torch.tensor(result.token_ids)
            logits = model[1](torch.tensor([prompt + result.token_ids])).logits[0, -5:-1]
            expected = logits.log_softmax(1).gather(1, tokens[:, None])[:, 0].tolist()
            assert [each.logprob for each in result.logprobs] == pytest.approx(expected, abs=1e-3)
    with urllib.request.urlopen(f"{nodes[0].url}/server_info") as response:
        states = json.load(response)["internal_states"]
    assert [each["evictable_pages"] > 0 for each in states] == [True, True]
    assert sum(each["evictable_pages"] for each in states) == 2 * len(prompts)


def test_one_replicas_scheduler_is_replaced_while_the_ranks_go_on(nodes, streams):
    workers = [each.pids()["worker"] for each in nodes]
    with streams.interrupted():
        psutil.Process(nodes[0].pids()["scheduler"]).kill()
        wait_until(lambda: nodes[0].log().count("ready with") == 3)
    assert workers == [each.pids()["worker"] for each in nodes]


@pytest.mark.parametrize("side", [slow(0), 1])
def test_a_kill_on_either_node(nodes, streams, side):
    before = [psutil.Process(each.pids()["worker"]) for each in nodes]
    with streams.interrupted():
        before[side].kill()
        wait_for_end(before)
    wait_until(lambda: f"restarting the worker in 0.0 s: rank {side}" in nodes[1 - side].log())
