"""One log format for all the processes that share a terminal."""

import logging


def configure(process: str, level: str) -> None:
    """Log our own messages from `level` up, and libraries' only from warnings up."""
    ours = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(
        level=max(ours, logging.WARNING),
        format=f"%(asctime)s.%(msecs)03d %(levelname)-7s {process:<11} %(message)s",
        datefmt="%H:%M:%S",
    )
    logging.getLogger("radixmesh").setLevel(ours)
