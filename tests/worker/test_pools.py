"""How memory is divided between the kinds of cache, and how states are laid out."""

import random

import pytest
import torch

from radixmesh.errors import StartupError
from radixmesh.mesh.v1.common_pb2 import Capacity
from radixmesh.services.worker.caches import allocate
from radixmesh.services.worker.layers import Cache, Sight
from radixmesh.services.worker.pools import Budget, divide
from radixmesh.settings import Settings

GIB = 1 << 30


def model(whole=0, windows=0, window=1024, states=0):
    """In bfloat16, a layer takes 4 KiB for a token, or a little over 2 MiB for a state."""
    sights = [Sight(8, 8, 128)] * whole + [Sight(8, 8, 128, window)] * windows
    caches = [Cache((2, 8, 128), sight) for sight in sights]
    for _ in range(states):
        caches.append(Cache((32, 128, 128), state=True, dtype=torch.float32))
        caches.append(Cache((3, 8192), state=True))
    return caches


def divided(caches, memory=40 * GIB, context=32768, **flags):
    settings = Settings(**flags)
    slots = settings.max_running_requests or 512
    capacity = Capacity(page_size=64, num_slots=slots, max_feed_tokens=8192)
    divide(capacity, settings, caches, torch.bfloat16, context, Budget(memory, memory))
    return capacity


def taken(caches, capacity):
    allocate(caches, capacity, torch.device("meta"), torch.bfloat16, False)
    return sum(cache.tensor.nbytes for cache in caches)


def test_small_windows_leave_most_memory_to_the_other_layers():
    capacity = divided(model(12, 12, window=128))
    assert capacity.num_window_pages * 64 >= 512 * (128 + 2 * 64) + 8192
    assert capacity.num_pages > 2 * capacity.num_window_pages


def test_large_windows_take_half_of_the_memory_or_as_many_tokens_as_the_others():
    capacity = divided(model(10, 50))
    assert capacity.num_pages == pytest.approx(5 * capacity.num_window_pages, rel=0.01)
    capacity = divided(model(30, 10, window=4096))
    assert capacity.num_pages == capacity.num_window_pages


def test_the_flags_mean_what_they_do_in_sglang():
    capacity = divided(model(4, 20), swa_full_tokens_ratio=0.25, max_total_tokens=64_000)
    assert (capacity.num_pages, capacity.num_window_pages) == (1000, 250)
    capacity = divided(model(4, states=20), max_mamba_cache_size=40)
    assert (capacity.num_slots, capacity.num_states) == (20, 41)


def test_with_only_windows_a_pool_of_one_window_serves_the_whole_context():
    capacity = divided(model(windows=32), max_total_tokens=1024 + 64)
    assert (capacity.num_pages * 64, capacity.num_window_pages) == (32768, 17)
    assert divided(model(windows=32), max_total_tokens=1024).num_pages == 16


def test_slots_are_as_many_as_the_states_allow():
    slots = divided(model(12, states=36)).num_slots
    assert slots == 20 * GIB // (36 * (2**21 + 3 * 8192 * 2)) // 2
    assert divided(model(12, states=36), mamba_ssm_dtype="bfloat16").num_slots > 1.9 * slots
    capacity = divided(model(12, states=36), disable_radix_cache=True)
    assert capacity.num_states - 1 == capacity.num_slots >= 2 * slots


@pytest.mark.parametrize(
    ("layers", "flags", "message"),
    [
        ({}, {"mamba_ssm_dtype": "float16"}, "--mamba-ssm-dtype: this model has no"),
        ({}, {"max_mamba_cache_size": 8}, "--max-mamba-cache-size: this model has no"),
        ({}, {"swa_full_tokens_ratio": 0.5}, "--swa-full-tokens-ratio needs some layers"),
        ({"windows": 4}, {"swa_full_tokens_ratio": 0.0001}, "they need 1088"),
        ({"states": 4}, {"max_mamba_cache_size": 7, "max_running_requests": 8}, "7 is less than"),
        ({"states": 64}, {"max_running_requests": 512}, "memory for 311 recurrent states"),
    ],
)
def test_what_cannot_be_had_is_refused_by_name(layers, flags, message):
    with pytest.raises(StartupError, match=message):
        divided(model(4, **layers), **flags)


def test_any_division_fits_and_lets_every_accepted_request_run():
    rng, fitted = random.Random(0), 0
    for _ in range(300):
        whole, windows, states = (rng.choice([0, 1, 7]) for _ in range(3))
        caches = model(whole, windows, rng.choice([1, 100, 4096]), states) or model(1)
        memory = rng.choice([1, 8, 64, 512, 4096]) << 20
        options = {
            "max_total_tokens": [64, 1000, 20_000],
            "max_running_requests": [1, 9],
            "swa_full_tokens_ratio": [0.1, 1],
            "max_mamba_cache_size": [1, 30],
            "disable_radix_cache": [True],
        }
        flags = {name: rng.choice(values) for name, values in options.items() if rng.random() < 0.2}
        try:
            capacity = divided(caches, memory, **flags)
        except StartupError:
            continue
        fitted += 1
        assert taken(caches, capacity) <= memory
        assert capacity.num_pages
        if states:
            assert capacity.num_states > capacity.num_slots > 0
        if windows:
            least = -(-(capacity.window - 1) // 64) + 1
            assert capacity.num_window_pages >= min(least, capacity.num_pages)
    assert fitted > 100


def test_copies_reach_every_layer_in_order():
    caches = [Cache(shape, state=True) for shape in [(2, 3), (5,), (2, 3)]]
    capacity = Capacity(num_slots=2, num_states=5)
    states = allocate(caches, capacity, torch.device("cpu"), torch.float32, False)
    before = [cache.tensor.normal_().clone() for cache in caches]
    states.copy([(0, 3), (3, 1), (4, 0)])
    for cache, rows in zip(caches, before, strict=True):
        assert cache.tensor.is_contiguous()
        assert torch.equal(cache.tensor, rows[[4, 0, 2, 0, 4]])
