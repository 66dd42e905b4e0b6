"""Tensors that are read only where they are used, and `--load-format layered`, which has them."""

import math
import random
import threading
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from radixmesh.services.worker.tensors import tensors_of
from radixmesh.services.worker.weights.lazy import lazy, loaded, part
from tests.families.tiny import case, edit_config
from tests.support.gpu import ON_GPU
from tests.weights.helpers import assert_same, read


def _some_view(rng, shape):
    axis, other = (rng.randrange(len(shape)) for _ in "ab")
    first = rng.randrange(shape[axis])
    cut = (slice(None),) * axis + (slice(first, rng.randint(first + 1, 8), rng.randint(1, 3)),)
    return rng.choice(
        [
            lambda x: x[cut] if x[cut].numel() else x,
            lambda x: x.transpose(axis, other),
            lambda x: x.flatten(min(axis, other), max(axis, other)),
            lambda x: x.unbind(axis)[first] if x.ndim > 1 else x,
            lambda x: x.view(torch.uint8) if x.stride(-1) == 1 else x,
            lambda x: x[torch.tensor([len(x) - 1, len(x) // 2])],
        ]
    )


def test_any_chain_of_views_reads_all_that_it_needs():
    rng = random.Random(0)
    for _ in range(400):
        shape = [rng.randint(1, 6) for _ in range(rng.randint(1, 4))]
        real = source = torch.arange(1, math.prod(shape) + 1, dtype=torch.int32).view(shape)

        def fill(whole, box, source=source):
            part(whole.fill_(-1), box).copy_(part(source, box))

        ours = lazy(real.dtype, shape, fill)
        for _ in range(4):
            view = _some_view(rng, [min(size, 7) for size in real.shape])
            real, ours = view(real), view(ours)
        assert torch.equal(loaded(ours), real)


def test_it_reads_no_more_than_the_box():
    boxes = []
    stack = lazy(torch.float16, (8, 64, 32), lambda _, box: boxes.append(box))
    chosen = stack.mT[3][8:16].to("cpu")[:, 32:]
    assert not boxes
    chosen[torch.tensor([5, 2])]
    assert boxes == [(range(3, 4), range(32, 64), range(10, 14))]


def test_layered_gives_the_same_model(plain):
    flags = {"torchao_config": "int4wo-32"}
    assert_same(read(plain, load_format="layered", **flags), read(plain, **flags))


@pytest.mark.skipif(not psutil.LINUX or ON_GPU, reason="measures Linux's memory")
def test_layered_never_holds_the_unquantized_model(tmp_path):
    sizes = {"hidden_size": 240, "intermediate_size": 1024}
    case("llama", num_hidden_layers=1, **sizes)(tmp_path)
    one = load_file(path := tmp_path / "model.safetensors")
    many = {k.replace(".0.", f".{at}."): v.clone() for at in range(24) for k, v in one.items()}
    path.unlink()
    save_file(many, path)
    edit_config(tmp_path, num_hidden_layers=24)
    process, used, done = psutil.Process(), [], threading.Event()

    def watch():
        while not done.is_set():
            used.append(process.memory_info().rss)
            time.sleep(0.005)

    before = process.memory_info().rss
    (thread := threading.Thread(target=watch)).start()
    built = read(tmp_path, load_format="layered", torchao_config="int4wo-128")
    done.set()
    thread.join()
    held = sum(tensor.nbytes for tensor in tensors_of(built.model).values())
    assert held < path.stat().st_size / 5
    assert max(used) - before < path.stat().st_size / 2
