"""Views, and the ops that only move data or make it from nothing."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fusion_backend.ops.dims import at_most, choose, equal, less, maximum, minimum, product
from fusion_backend.ops.entry import (
    NUMBER,
    REAL,
    WHOLE,
    AnyShape,
    Precision,
    alike,
    broadcast,
    check,
    check_axes,
    check_fit,
    define,
    free,
    from_the_right,
    no_axis,
    optional,
    wholes,
    with_axis,
)

if TYPE_CHECKING:
    from fusion_backend.graph import Node

_view = functools.partial(define, kind="view", traits="mover")


def _reshape(claimed: AnyShape, x: AnyShape) -> AnyShape:
    check(equal(product(x), product(claimed)), "{} cannot be reshaped to {}", x, claimed)
    return claimed


def _reshaped_axis(node: "Node", position: int, axis: int) -> int | None:
    """An axis stays whole if it keeps its size, and as many elements lie outside it as before."""
    source = node.inputs[0].shape
    outside = product(source[:axis])
    fitting = (a for a, size in enumerate(node.shape) if size == source[axis])
    return next((a for a in fitting if product(node.shape[:a]) == outside), None)


_view("reshape", shape=_reshape, axis=_reshaped_axis, meaning="To the node's own shape.")
_view("expand", shape=broadcast, axis=from_the_right, meaning="To the node's own shape.")


def _permute(claimed: AnyShape, x: AnyShape, axes: Sequence[int]) -> AnyShape:
    check(sorted(axes) == list(range(len(x))), "{} is not a permutation of the axes of {}", axes, x)
    return tuple(x[axis] for axis in axes)


_view(
    "permute",
    attrs={"axes": wholes(0)},
    shape=_permute,
    axis=lambda node, position, axis: node.attrs["axes"].index(axis),
)


def slice_bounds(size: Any, start: Any, stop: Any, step: Any) -> tuple[Any, Any]:
    """The first index and the length of `range(size)[start:stop:step]`, for a positive step."""

    def clamped(index: Any) -> Any:
        return choose(less(index, 0), maximum(index + size, 0), minimum(index, size))

    first, end = 0 if start == 0 else clamped(start), size if stop is None else clamped(stop)
    span = end if start == 0 else maximum(end - first, 0)
    return first, (span + step - 1) // step


def _slice(claimed: AnyShape, x: AnyShape, axis: int, start: Any, stop: Any, step: Any) -> AnyShape:
    check_axes(x, axis)
    check(less(0, step), "its step cannot be {}", step)
    return with_axis(x, axis, slice_bounds(x[axis], start, stop, step)[1])


def other_axes(node: "Node", position: int, axis: int) -> int | None:
    """The axis rule of what works along its attribute `axis`."""
    return None if axis == node.attrs["axis"] else axis


_view(
    "slice",
    attrs={"axis": WHOLE, "start": free(WHOLE), "stop": optional(free(WHOLE)), "step": free(WHOLE)},
    shape=_slice,
    axis=other_axes,
    meaning="As Python's.",
)


def _select(claimed: AnyShape, x: AnyShape, axis: int, index: Any) -> AnyShape:
    rest = with_axis(x, axis)
    is_inside = at_most(-x[axis], index) and less(index, x[axis])
    check(is_inside or 0 in rest, "{} has no {} on axis {}", x, index, axis)
    return rest


def _selected_axis(node: "Node", position: int, axis: int) -> int | None:
    return None if axis == node.attrs["axis"] else axis - (axis > node.attrs["axis"])


_view("select", attrs={"axis": WHOLE, "index": free(WHOLE)}, shape=_select, axis=_selected_axis)


def _concat(claimed: AnyShape, *parts: AnyShape, axis: int) -> AnyShape:
    check_fit(alike(*(with_axis(x, axis) for x in parts)), *parts)
    return with_axis(parts[0], axis, sum(x[axis] for x in parts))


def _stack(claimed: AnyShape, *parts: AnyShape, axis: int) -> AnyShape:
    check_fit(alike(*parts) and 0 <= axis <= len(parts[0]), *parts)
    return (*parts[0][:axis], len(parts), *parts[0][axis:])


_join = functools.partial(
    define, inputs="parts+", attrs={"axis": WHOLE}, precision=Precision.WIDEST, traits="mover"
)
_join("concat", shape=_concat, axis=other_axes)
_join("stack", shape=_stack, axis=lambda node, position, axis: axis + (axis >= node.attrs["axis"]))


def _pad(claimed: AnyShape, x: AnyShape, before: Any, after: Any, value: Any) -> AnyShape:
    check(len(x) == len(before) == len(after), "it does not pad each axis of {}", x)
    return tuple(map(sum, zip(x, before, after, strict=True)))


def _unpadded_axis(node: "Node", position: int, axis: int) -> int | None:
    return axis if node.attrs["before"][axis] == node.attrs["after"][axis] == 0 else None


define(
    "pad",
    attrs={"before": free(wholes()), "after": free(wholes()), "value": free(NUMBER)},
    shape=_pad,
    axis=_unpadded_axis,
    traits="mover",
    meaning="There is an amount for every axis. A negative one crops.",
)

_source = functools.partial(define, inputs="", kind="source", axis=no_axis)
_source("full", attrs={"value": free(NUMBER)}, shape=lambda claimed, value: claimed)
_source(
    "arange",
    attrs={"start": free(REAL), "step": free(REAL)},
    shape=lambda claimed, start, step: (product(claimed),),
)

define(
    "getitem",
    "input:any",
    {"index": WHOLE},
    results="any",
    shape=lambda claimed, whole, index: claimed,
    axis=lambda node, position, axis: axis,
    meaning="One result of a node that has several.",
)
