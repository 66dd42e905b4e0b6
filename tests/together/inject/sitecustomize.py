"""On a worker's PYTHONPATH, this makes a tiny model more like a real one.

Every draft pays, and no answer is whole before the next request has come or a kill has landed.
"""

import sys
import time

if "worker" in sys.orig_argv:
    import torch

    from radixmesh.services.worker.slots import Slots
    from radixmesh.services.worker.speculation.prices import Prices
    from tests.support.drafting import Free

    PAUSE = 0.025 if torch.cuda.device_count() else 0.003

    def slowly(*arguments, apply=Slots.apply):
        time.sleep(PAUSE)
        return apply(*arguments)

    Prices.choose, Slots.apply = Free.choose, slowly
