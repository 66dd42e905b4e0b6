"""The ranks that divide a layer among them."""

from dataclasses import dataclass

from torch import Tensor, distributed

from radixmesh.errors import StartupError


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    handle: "distributed.ProcessGroup | None" = None

    def share(self, count: int, what: str, unit: int = 1, copies: bool = False) -> slice:
        """This rank's part of `count` things, each `unit` wide.

        With `copies` there may be fewer things than ranks, and neighbours then hold the same one.
        """
        if count % self.size and (not copies or self.size % count):
            raise StartupError(f"{self.size} ranks cannot divide the model's {count} {what}")
        first = count * self.rank // self.size
        return slice(first * unit, (first + max(count // self.size, 1)) * unit)

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            distributed.all_reduce(x, group=self.handle)
        return x


ALONE = Group()
