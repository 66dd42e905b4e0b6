"""On a worker's PYTHONPATH, this makes its steps fail as the files in $FAULTS_FOLDER say.

`memory` holds the most tokens that a step may have. `poison` names what happens each time that a
step has the token POISON: one word is used up each time, until only one is left. With
$FAULTS_RANK, only that rank of each node fails. With $FAULTS_DEVICE `cuda`, it is the GPU that
hangs or lacks memory.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

POISON = 31337


def inject(folder, device):
    import torch

    if device == "cuda":
        from radixmesh.services.worker.backends.fused import FusedBackend as Backend
    else:
        from radixmesh.services.worker.backends.plain import PlainBackend as Backend

    def exhaust():
        torch.empty(1 << 50, dtype=torch.uint8, device=device)

    def hang():
        if device == "cuda":
            torch.cuda._sleep(60_000_000_000)  # Cycles, for about half a minute.
        else:
            threading.Event().wait()

    def spin():
        while True:
            pass

    faults = {
        "raise": lambda: 1 / 0,
        "segfault": lambda: ctypes.string_at(0),
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "hang": hang,
        "spin": spin,
        "exhaust": exhaust,
    }
    real = Backend.forward

    def forward(backend, step, *rest):
        if device == "cuda":
            time.sleep(0.01)  # Else a tiny model's streams end before the fault.
        if POISON in step.tokens:
            first, *later = (folder / "poison").read_text().split()
            (folder / "poison").write_text(" ".join(later or [first]))
            faults[first]()
        # The file is empty for a moment while a test writes it.
        if (most := (folder / "memory").read_text()) and len(step.tokens) > int(most):
            exhaust()
        return real(backend, step, *rest)

    Backend.forward = forward


is_chosen = os.environ.get("FAULTS_RANK") == os.environ.get("RADIXMESH_LOCAL_RANK")
if "FAULTS_FOLDER" in os.environ and "worker" in sys.orig_argv and is_chosen:
    inject(Path(os.environ["FAULTS_FOLDER"]), os.environ.get("FAULTS_DEVICE", "cpu"))
