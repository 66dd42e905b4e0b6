"""A step's operations with its adapters in them. Steps that have none never come here."""

from typing import Any, Protocol

from torch import Tensor

from radixmesh.kernels.mixtures import Routes
from radixmesh.services.worker.layers import Embedding, Linear, Norm, Ops, Residual
from radixmesh.services.worker.parts.experts import Experts, Router
from radixmesh.services.worker.parts.origins import Origin


class Products(Protocol):
    """A backend's, for rows of which it knows the adapters."""

    def knows(self, origin: Origin | None) -> bool: ...

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        """The layer and the adapters, gated if it has a gate, but not summed over ranks."""

    def accumulate(self, ops: Ops, stream: Residual, x: Tensor, linear: Linear) -> None:
        """`ops` adds the layer's own product, which is not summed over ranks."""

    def embed(self, y: Tensor, tokens: Tensor, origin: Origin | None) -> None:
        """y += B A x, where each row of x has a single 1."""

    def route(self, x: Tensor, router: Router) -> Routes: ...

    def mix(self, onto: Tensor | None, routes: Routes, experts: Experts) -> Tensor: ...


class AdaptedOps:
    def __init__(self, ops: Ops, rows: Products, last_rows: Products) -> None:
        self._ops, self._products, self._last = ops, rows, last_rows

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, embedding: Embedding) -> Residual:
        stream = self._ops.embed(embedding)
        self._products.embed(stream.value, self._ops.token_ids(), embedding.origin)
        return stream

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        if not self._products.knows(linear.origin):
            return self._ops.linear(x, linear)
        y = self._products.linear(x, linear)
        return linear.summed.sum(y) if linear.summed else y

    def project(self, stream: Residual, norm: Norm, linear: Linear) -> Tensor:
        return self.linear(self._ops.norm(stream, norm), linear)

    def accumulate(self, stream: Residual, x: Tensor, linear: Linear) -> None:
        if linear.summed:
            self._ops.add(stream, self.linear(x, linear))
        else:
            self._products.accumulate(self._ops, stream, x, linear)

    def route(self, stream: Residual, norm: Norm, router: Router) -> Routes:
        if not self._products.knows(router.linear.origin):
            return self._ops.route(stream, norm, router)
        return self._products.route(self._ops.norm(stream, norm), router)

    def mix(self, onto: Tensor | None, routes: Routes, experts: Experts) -> Tensor:
        known = self._products.knows(experts.origins[experts.first][0])
        return (self._products if known else self._ops).mix(onto, routes, experts)

    def last_rows(self, x: Tensor) -> Tensor:
        """Every product after this has only those."""
        self._products = self._last
        return self._ops.last_rows(x)
