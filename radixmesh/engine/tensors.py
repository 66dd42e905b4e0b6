"""Tensors reach the workers as safetensors files, which a restarted worker reads again."""

import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import IO, Any

from radixmesh.client.errors import invalid
from radixmesh.engine.routes import Body

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]

_FILE_BYTES = 512 << 20
"""About so much is in memory at once."""


class TensorFiles:
    def __init__(self) -> None:
        self._files: dict[str, IO[bytes]] = {}
        self._turn = threading.Lock()

    def send(self, tensors: NamedTensors, update: Callable[[list[str]], Body]) -> Body:
        """`update` takes the new files' paths, and its answer has all that are still needed."""
        with self._turn:
            with ExitStack() as stack:
                new = dict(_write(batch, stack) for batch in _batches(tensors))
                stack.pop_all()
            # If the call is interrupted, the update goes on, and needs them.
            self._files |= new
            answer = update(list(new))
            for path in self._files.keys() - answer["tensor_paths"]:
                self._files.pop(path).close()
            return answer

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


def _batches(tensors: NamedTensors) -> Iterator[dict[str, Any]]:
    batch: dict[str, Any] = {}
    size = 0
    for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
        if not (isinstance(name, str) and hasattr(tensor, "detach")):
            raise invalid("named_tensors", "must be pairs of a name and a torch tensor")
        # A copy, since tied tensors share their memory, and a generator may reuse its own.
        batch[name] = tensor.detach().to("cpu", copy=True).contiguous()
        if (size := size + tensor.nbytes) >= _FILE_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def _write(batch: dict[str, Any], stack: ExitStack) -> tuple[str, IO[bytes]]:
    """On Linux the file has no name, so it goes with this process, however that dies."""
    from safetensors.torch import save

    nameless = sys.platform == "linux"
    file = stack.enter_context(
        (tempfile.TemporaryFile if nameless else tempfile.NamedTemporaryFile)()
    )
    file.write(save(batch))
    file.flush()
    return f"/proc/{os.getpid()}/fd/{file.fileno()}" if nameless else file.name, file
