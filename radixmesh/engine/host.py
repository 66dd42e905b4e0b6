"""`python host.py OWNER_PID ARGUMENTS`: a `radixmesh` command that stops with its owner."""

import os
import signal
import sys
import threading
import time

from radixmesh.cli.main import main


def _stop_with(owner: int) -> None:
    """A pipe's end would outlive the owner in its forks, and PR_SET_PDEATHSIG follows a thread."""
    while os.getppid() == owner:
        time.sleep(0.2)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with, args=[int(sys.argv.pop(1))], daemon=True).start()
    main()
