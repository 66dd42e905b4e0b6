"""On a worker's PYTHONPATH, this makes a tiny model more like a real one.

Every draft pays, and no answer is whole before the next request has come or a kill has landed.
"""

import sys
import time

if "worker" in sys.orig_argv:
    import torch

    from radixmesh.arrays import unpack
    from radixmesh.services.worker.engine import Engine
    from radixmesh.services.worker.speculation.prices import Prices
    from tests.support.drafting import Free

    PAUSE = 0.025 if torch.cuda.device_count() else 0.003
    due = 0

    def slowly(engine, collect=Engine.collect):
        """Results come late, but the worker's loop goes on, as it does beside a slow device.

        The pause is for each token, since a model that repeats itself has all its drafts accepted.
        """
        global due
        if time.monotonic() < due:
            time.sleep(0.0002)
            return []
        results = collect(engine)
        tokens = sum(max(unpack(each.counts), default=1) for each in results)
        due = time.monotonic() + PAUSE * tokens
        return results

    Prices.choose, Engine.collect = Free.choose, slowly
