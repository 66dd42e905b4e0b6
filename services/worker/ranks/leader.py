"""The link of a rank that leads others."""

import asyncio

from radixmesh.links import LinkError, Outbox
from radixmesh.mesh.v1.worker_pb2 import Fault, Results
from radixmesh.ranks import RankLostError
from radixmesh.services.worker.faults import FaultError
from radixmesh.services.worker.link import PlanQueue, Worker

LOSS_SECONDS = 0.3
"""After an exchange has failed, word of the cause gets so long to arrive."""


class Leader(Worker):
    async def _drive(self, plans: PlanQueue, outbox: Outbox[Results]) -> None:
        """The others may have begun a step that we refuse, and would pair it with our next."""
        try:
            await super()._drive(plans, outbox)
        except LinkError as error:
            self._fail(error)
            raise
        except asyncio.CancelledError:
            if self._step:  # It goes on in its thread, and may yet fail halfway.
                self._step.add_done_callback(self._note_end)
            raise

    def _note_end(self, step: asyncio.Future[None]) -> None:
        if isinstance(error := step.exception(), Exception):
            self._fail(error)

    def _lack_memory(self, fault: Fault, outbox: Outbox[Results]) -> None:
        """The others wait in the middle of the step, so all must start again."""
        self._fail(FaultError(fault))

    def _fail(self, error: Exception) -> None:
        if isinstance(error, RankLostError):
            asyncio.get_running_loop().call_later(LOSS_SECONDS, super()._fail, error)
        else:
            super()._fail(error)
