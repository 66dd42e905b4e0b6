"""The feed-forward branches."""

from typing import NamedTuple

from torch import Tensor

from radixmesh.kernels.gates import Gate
from radixmesh.services.worker.layers import Norm, Ops, Residual
from radixmesh.services.worker.parts.decoder import Branch
from radixmesh.services.worker.parts.matrix import Matrix
from radixmesh.services.worker.parts.scope import Scope


class Feed(NamedTuple):
    """down(activation(gate(x)) * up(x))"""

    gate: Matrix
    up: Matrix
    down: Matrix

    @staticmethod
    def of(
        scope: Scope,
        width: int = 0,
        bias: bool = False,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> "Feed":
        hidden, width = scope.config.hidden_size, width or scope.config.mlp_size
        gate, up = (scope.matrix(name, width, hidden, bias) for name in names[:2])
        return Feed(gate, up, scope.matrix(names[2], hidden, width, bias))


class Mlp(Branch):
    def __init__(
        self, scope: Scope, norm: Norm, feed: Feed, gate: Gate, post_norm: Norm | None = None
    ) -> None:
        own = scope.group.share(len(feed.up), "MLP columns")
        self.norm, self.post_norm = norm, post_norm
        self.up = scope.linear(feed.gate[own], feed.up[own], gate=gate)
        self.output = scope.summed(feed.down, own)

    def begin(self, ops: Ops, stream: Residual) -> Tensor:
        return ops.project(stream, self.norm, self.up)


class SquaredMlp(Branch):
    """down(relu(up(x)) ** 2)"""

    def __init__(self, scope: Scope, norm: Norm, up: Matrix, down: Matrix) -> None:
        own = scope.group.share(len(up), "MLP columns")
        self.norm, self.up, self.output = norm, scope.linear(up[own]), scope.summed(down, own)

    def begin(self, ops: Ops, stream: Residual) -> Tensor:
        return ops.project(stream, self.norm, self.up).relu_().square_()
