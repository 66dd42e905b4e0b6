"""Commands that the worker answers pass through the scheduler."""

from itertools import count

from radixmesh.links import Outbox
from radixmesh.mesh.v1 import scheduler_pb2 as pb
from radixmesh.mesh.v1.worker_pb2 import Plans

FOR_WORKER = (
    pb.COMMAND_KIND_START_PROFILE,
    pb.COMMAND_KIND_STOP_PROFILE,
    pb.COMMAND_KIND_CHECK_WEIGHTS,
    pb.COMMAND_KIND_HOLD,
)


class Errands:
    """Each client numbers its own commands, so they get other ids on the worker's link."""

    def __init__(self, plans: Outbox[Plans]) -> None:
        self._plans = plans
        self._numbers = count(1)
        self._open: dict[int, tuple[int, Outbox[pb.Updates]]] = {}

    def send(self, command: pb.Command, client: Outbox[pb.Updates]) -> None:
        self._open[number := next(self._numbers)] = command.id, client
        command.id = number
        self._plans.put(Plans(commands=[command]))

    def answer(self, reply: pb.Reply) -> None:
        reply.id, client = self._open.pop(reply.id)
        client.put(pb.Updates(replies=[reply]))
