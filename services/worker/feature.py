"""How a feature joins the worker's steps. The engine knows none of them by name."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from radixmesh.mesh.v1.worker_pb2 import Plan, Preparation, Prepared
from radixmesh.services.worker.slots import Jumps, Step
from radixmesh.services.worker.transfers import Delivery

if TYPE_CHECKING:
    from radixmesh.services.worker.guides.turn import Turn


class Feature:
    """It overrides the hooks that it needs. Those of a step are in the order of their calls."""

    __slots__ = ()

    def reset(self) -> None:
        """An epoch starts."""

    def needs_results(self, plan: Plan) -> bool:
        """Whether the steps in flight must be collected before this plan is launched."""
        return False

    def start_copies(self, copies: Plan) -> None:
        """A plan's copies of KV, which run beside the steps."""

    def revise(self, plan: Plan, jumps: Jumps) -> Jumps:
        """It may change the plan in place, before the slots and other ranks get it.

        Only one kind of feature may make jumps.
        """
        return jumps

    def load(self, plan: Plan, step: Step) -> Delivery | None:
        """Put on the device what the step's trunk will read."""
        return None

    def turn(self, step: Step, jumps: Jumps) -> "Turn | None":
        """With a turn, the step's head waits for the results of all earlier steps.

        Only one kind of feature may give turns.
        """
        return None

    def follow(self, step: Step) -> Delivery | None:
        """After the launch. Its delivery comes after those of the step and of earlier features."""
        return None


class Preparer(Feature, ABC):
    """Makes things ready beside the steps, and keeps them for an epoch at most."""

    __slots__ = ()

    reads: str
    """Its field of `Preparation`."""

    @abstractmethod
    def prepare(self, preparation: Preparation) -> Prepared | Future[Prepared]: ...

    @abstractmethod
    def forget(self, ids: Iterable[int]) -> None:
        """Other preparers' may be among them."""
