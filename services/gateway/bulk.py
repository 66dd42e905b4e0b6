"""Writing answers with very many numbers, without holding up other streams.

They are written in a thread. Python lets the loop run between that thread's statements, but not
within a call to C, so whatever runs there encodes a little at a time.
"""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from radixmesh.services.gateway.generation import Generation
from radixmesh.services.gateway.output import Output

Written = TypeVar("Written")

INLINE_NUMBERS = 2048
"""Up to this many take the loop a few milliseconds."""

_thread = ThreadPoolExecutor(1)


def numbers_in(choices: Iterable[tuple[Generation, Output]]) -> int:
    """Logprobs and hidden states. Eight floats of the latter cost about as much as a logprob."""
    total = 0
    for generation, output in choices:
        positions, states = len(output.logprobs), len(output.hidden_states)
        if not output.offset:
            positions += len(generation.prompt_logprobs)
            states += len(generation.prompt_states)
        total += positions * generation.request.token_logprobs + states // 32
    return total


async def write(numbers: int, writer: Callable[[], Written]) -> Written:
    if numbers <= INLINE_NUMBERS:
        return writer()
    return await asyncio.get_running_loop().run_in_executor(_thread, writer)
