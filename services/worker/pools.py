"""How a model's kinds of cache divide the memory: states first, then the two pools of pages."""

from typing import NamedTuple

import torch

from radixmesh.errors import StartupError
from radixmesh.mesh.v1.common_pb2 import Capacity
from radixmesh.services.worker.caches import bytes_of
from radixmesh.services.worker.layers import Cache
from radixmesh.settings import Settings

_TREE_TOKENS = 1 << 22
"""Of the prefix cache, or else one context, if no layer keeps every token. They take no KV."""

_LEAST_SNAPSHOTS = 64
"""If they fit, however few the slots."""


class Budget(NamedTuple):
    """In bytes."""

    most: float
    usual: float
    """For the pools whose size is not given."""
    frugal: bool = False
    """Take no more pages than the slots can fill."""

    def less(self, taken: int) -> "Budget":
        # States of a given size may pass what is usual, and must not leave the KV nothing.
        usual = min(max(self.usual - taken, self.usual / 2), self.most - taken)
        return Budget(self.most - taken, usual, self.frugal)


def divide(
    capacity: Capacity,
    settings: Settings,
    caches: list[Cache],
    dtype: torch.dtype,
    context: int,
    budget: Budget,
) -> None:
    """Size the pools of `capacity`, and lower its slots to the states that fit."""
    states = [cache for cache in caches if cache.state]
    windows = [cache for cache in caches if cache.window]
    whole = [cache for cache in caches if not (cache.state or cache.window)]
    retyped = settings.mamba_ssm_dtype != "auto"
    if not states and (retyped or settings.max_mamba_cache_size):
        flag = "--mamba-ssm-dtype" if retyped else "--max-mamba-cache-size"
        raise StartupError(f"{flag}: this model has no recurrent states")
    if settings.max_total_tokens and not (whole or windows):
        raise StartupError("--max-total-tokens: this model has no KV")
    if settings.swa_full_tokens_ratio and not (windows and whole):
        raise StartupError(
            "--swa-full-tokens-ratio needs some layers with a window shorter than the context, "
            "and some without"
        )
    if states:
        for cache in states:
            if cache.dtype and retyped:
                cache.dtype = getattr(torch, settings.mamba_ssm_dtype)
        _size_states(capacity, settings, state_bytes := bytes_of(states, dtype), budget)
        budget = budget.less(capacity.num_states * state_bytes)
    capacity.window = max((cache.window for cache in windows), default=0)
    size = capacity.page_size
    costs = bytes_of(whole, dtype) * size, bytes_of(windows, dtype) * size
    if any(costs):
        _size_pages(capacity, settings, *costs, context, budget)
    # A window pool that is smaller than one window limits a sequence's length like any other.
    if not whole and capacity.num_window_pages >= (_window_pages(capacity) if windows else 0):
        kept = min(8 * capacity.num_window_pages * size or _TREE_TOKENS, _TREE_TOKENS)
        capacity.num_pages = max(-(-max(kept, context) // size), capacity.num_window_pages)


def summarize(capacity: Capacity, caches: list[Cache]) -> str:
    pools = []
    if any(not (cache.state or cache.window) for cache in caches):
        pools.append(f"KV for {capacity.num_pages * capacity.page_size} tokens")
    if capacity.window:
        tokens = capacity.num_window_pages * capacity.page_size
        pools.append(f"KV for {tokens} tokens in windows of {capacity.window}")
    if capacity.num_states:
        snapshots = capacity.num_states - capacity.num_slots - 1
        pools.append(f"states for {capacity.num_slots} sequences and {snapshots} snapshots")
    return ", ".join(pools)


def _size_states(capacity: Capacity, settings: Settings, state_bytes: int, budget: Budget) -> None:
    """By default they take up to half of the memory, and half of them or more are snapshots."""
    given, per_slot = settings.max_mamba_cache_size, 1 if settings.disable_radix_cache else 2
    states = given or int(budget.usual / 2 // state_bytes)
    slots = settings.max_running_requests or max(min(capacity.num_slots, states // per_slot), 1)
    if given and given < slots:
        raise StartupError(
            f"--max-mamba-cache-size {given} is less than --max-running-requests {slots}: "
            "each running request needs a state"
        )
    if settings.disable_radix_cache:
        states = given or slots
    elif not given:
        states = max(min(states, slots + max(3 * slots, _LEAST_SNAPSHOTS)), slots + slots // 4 + 1)
    if (states + 1) * state_bytes > budget.most:
        raise StartupError(
            f"there is memory for {max(int(budget.most // state_bytes) - 1, 0)} recurrent states, "
            f"not {states}: lower --max-mamba-cache-size or --max-running-requests, "
            "raise --mem-fraction-static or take a 16-bit --mamba-ssm-dtype"
        )
    capacity.num_slots, capacity.num_states = slots, states + 1


def _window_pages(capacity: Capacity) -> int:
    """The fewest with which a sequence of any length can run."""
    return -(-(capacity.window - 1) // capacity.page_size) + 1


def _size_pages(
    capacity: Capacity, settings: Settings, whole: int, window: int, context: int, budget: Budget
) -> None:
    """`whole` and `window` are the bytes of a page in each pool."""
    ratio, given = settings.swa_full_tokens_ratio, settings.max_total_tokens
    size = capacity.page_size
    if given and given < size:
        raise StartupError(f"--max-total-tokens {given} is less than one page of {size}")
    memory = max(budget.most if given else budget.usual, 0)
    least = _window_pages(capacity) if window else 0
    # What the slots and one step can hold, and as much again for the prefix cache.
    ample = 2 * (capacity.num_slots * (least + 1) + capacity.max_feed_tokens // size)
    if ratio or not (whole and window):
        room = int(memory // (whole + (ratio or 1) * window))
    else:
        # The windows take at most half, and no more tokens than the others.
        windows = min(ample, max(memory / 2 // window, least + 1), memory // (whole + window))
        room = int((memory - windows * window) // whole)
    if (given or size) // size > room:
        raise StartupError(
            f"there is memory for the KV of {room * size} tokens, not {given or size}: "
            "raise --mem-fraction-static, lower --max-total-tokens or take a smaller model"
        )
    pages = given // size if given else room
    if budget.frugal and not given:
        pages = min(pages, capacity.num_slots * (context + size) // size)
    capacity.num_pages = pages
    if not window:
        return
    if whole and not ratio:
        capacity.num_window_pages = min(ample, pages, int((memory - pages * whole) // window))
    else:
        capacity.num_window_pages = int(pages * (ratio or 1))
    if capacity.num_window_pages < min(least, pages):
        raise StartupError(
            f"--swa-full-tokens-ratio {ratio} leaves the layers with a window "
            f"{capacity.num_window_pages * size} tokens, and they need {min(least, pages) * size}"
            if ratio
            else "there is no memory for the layers with a window: lower --max-total-tokens"
        )
