"""A tensor that behaves as one in a mapped file does, for sources that cannot be mapped."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Box = tuple[range, ...]
"""A part of a tensor: a range on each axis."""

Fill = Callable[[Tensor, Box], None]
"""Reads at least that box into an empty tensor of the whole shape."""


class Lazy(Tensor):
    """Views of it read nothing. Any other operation reads the box around what it is given."""

    _shadow: Tensor
    """The same view, of `_whole`."""
    _whole: Tensor
    """On the meta device."""
    _fill: Fill

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, shadow: Tensor, whole: Tensor, fill: Fill) -> "Lazy":
        with torch.inference_mode():
            layout = shadow.shape, shadow.stride(), shadow.storage_offset()
            lazy: Lazy = Tensor._make_wrapper_subclass(cls, *layout, dtype=shadow.dtype)
        lazy._shadow, lazy._whole, lazy._fill = shadow, whole, fill
        return lazy

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        # Only once it is taken apart does one such as `to` or `reshape` tell whether it copies.
        key = torch._C.DispatchKey.CompositeImplicitAutograd
        if torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), key):
            return operation._op_dk(key, *arguments, **options)
        first, *others = arguments
        if operation.is_view:
            views = operation(first._shadow, *others, **options)
            return tree_map_only(Tensor, lambda one: Lazy(one, first._whole, first._fill), views)
        if operation is torch.ops.aten.index.Tensor and len(others[0]) == 1:
            (rows,) = others[0]
            if rows.dtype == torch.int64 and rows.numel() and (least := int(rows.min())) >= 0:
                return loaded(first[least : int(rows.max()) + 1])[rows - least]
        arguments, options = tree_map_only(Lazy, loaded, (arguments, options))
        return operation(*arguments, **options)


def lazy(dtype: torch.dtype, shape: Sequence[int], fill: Fill) -> Tensor:
    whole = torch.empty(shape, dtype=dtype, device="meta")
    return Lazy(whole, whole, fill)


def loaded(tensor: Tensor) -> Tensor:
    """An ordinary tensor. The memory outside its box is never touched, and so costs nothing."""
    if not isinstance(tensor, Lazy):
        return tensor
    view, whole = tensor._shadow, torch.empty(tensor._whole.shape, dtype=tensor._whole.dtype)
    if view.numel():
        tensor._fill(whole, _box(view, whole))
    layout = view.storage_offset(), view.shape, view.stride()
    return torch.empty(0, dtype=view.dtype).set_(whole.untyped_storage(), *layout)


def part(tensor: Tensor, box: Box) -> Tensor:
    return tensor[tuple(slice(one.start, one.stop) for one in box)]


def _box(view: Tensor, whole: Tensor) -> Box:
    """It counts in bytes, as one more axis, since a view may have another type."""
    sizes, width = [*whole.shape, whole.itemsize], view.itemsize
    steps = [step * whole.itemsize for step in whole.stride()] + [1]

    def digits(offset: int) -> list[int]:
        return [offset // step % size for step, size in zip(steps, sizes, strict=True)]

    first = last = int(view.storage_offset()) * width
    low = high = digits(first)
    strides = [stride * width for stride in view.stride()]
    for count, stride in zip([*view.shape, width], [*strides, 1], strict=True):
        last += (count - 1) * stride
        high = [end + (count - 1) * more for end, more in zip(high, digits(stride), strict=True)]
    box = [range(start, end + 1) for start, end in zip(low, high, strict=True)]
    # Where the view wraps around an axis, only its two ends tell anything about the outer ones.
    wrapped = max((axis for axis, size in enumerate(sizes) if high[axis] >= size), default=-1)
    high = digits(last)
    for axis in range(wrapped + 1):
        apart = low[:axis] != high[:axis]
        box[axis] = range(sizes[axis]) if apart else range(low[axis], high[axis] + 1)
    return tuple(box[:-1])
