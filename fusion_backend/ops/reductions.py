"""Ops that work along axes: reductions, scans, sorting and norms."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fusion_backend.ops.dims import at_most, equal, less
from fusion_backend.ops.entry import (
    FLAG,
    REAL,
    WHOLE,
    AnyShape,
    Precision,
    alike,
    all_but,
    broadcast,
    check,
    check_axes,
    check_fit,
    define,
    free,
    from_the_right,
    one_of,
    wholes,
    with_axis,
)
from fusion_backend.ops.movement import other_axes

if TYPE_CHECKING:
    from fusion_backend.graph import Node

_summing = functools.partial(define, precision=Precision.FLOAT32, traits="accumulator")


def _reduce(
    claimed: AnyShape, x: AnyShape, axes: Sequence[int], keepdim: bool, order: int = 2
) -> AnyShape:
    check_axes(x, *axes)
    return tuple(1 if a in axes else n for a, n in enumerate(x) if keepdim or a not in axes)


def _kept_axis(node: "Node", position: int, axis: int) -> int | None:
    reduced = node.attrs["axes"]
    removed = 0 if node.attrs["keepdim"] else sum(other < axis for other in reduced)
    return None if axis in reduced else axis - removed


_REDUCTION: dict[str, Any] = {"kind": "reduction", "shape": _reduce, "axis": _kept_axis}
_OVER = {"axes": wholes(0), "keepdim": FLAG}
_summing("sum mean", attrs=_OVER, **_REDUCTION)
_summing("norm", attrs=_OVER | {"order": one_of(1, 2)}, **_REDUCTION)
define("prod", attrs=_OVER, precision=Precision.FLOAT32, since=2, **_REDUCTION)
define("amax amin", attrs=_OVER, traits="mover", **_REDUCTION)


def _along(claimed: AnyShape, x: AnyShape, axis: int, **attrs: Any) -> AnyShape:
    check_axes(x, axis)
    return x


_summing("softmax log_softmax", attrs={"axis": WHOLE}, shape=_along, axis=other_axes)
define("cumsum", attrs={"axis": WHOLE}, shape=_along, axis=other_axes, precision=Precision.FLOAT32)
define(
    "sort",
    attrs={"axis": WHOLE, "descending": FLAG},
    results=",int64",
    shape=lambda *shapes, **attrs: [_along(*shapes, **attrs)] * 2,
    axis=other_axes,
    precision=Precision.FLOAT32,
    meaning="The values and their indices. Equal values keep their order, and NaN is the largest.",
    since=2,
)


def _topk(claimed: AnyShape, x: AnyShape, axis: int, k: Any, **attrs: Any) -> list[AnyShape]:
    shape = with_axis(x, axis, k)
    check(at_most(k, x[axis]), "{} has no {} elements on axis {}", x, k, axis)
    return [shape, shape]


define(
    "topk",
    attrs={"axis": WHOLE, "k": free(WHOLE), "largest": FLAG, "sorted": FLAG},
    results=",int64",
    shape=_topk,
    axis=other_axes,
    precision=Precision.FLOAT32,
    meaning="The values and their indices. As in torch, equal values come in no promised order.",
    since=2,
)


def _searchsorted(claimed: AnyShape, x: AnyShape, lines: AnyShape, right: bool) -> AnyShape:
    check_fit(len(lines) == 1 or (lines and x and alike(x[:-1], lines[:-1])), x, lines)
    return x


define(
    "searchsorted",
    "input boundaries",
    {"right": FLAG},
    results="int64",
    shape=_searchsorted,
    axis=lambda node, position, axis: (
        None if position and axis == len(node.inputs[1].shape) - 1 else axis
    ),
    precision=Precision.FLOAT32,
    meaning="`boundaries` are one sorted line, or one for each line of `input`.",
    since=2,
)


def _cdist(claimed: AnyShape, x: AnyShape, y: AnyShape, order: int) -> AnyShape:
    check_fit(min(len(x), len(y)) >= 2 and equal(x[-1], y[-1]), x, y)
    return (*broadcast(x[:-2], y[:-2]), x[-2], y[-2])


def _cdist_axis(node: "Node", position: int, axis: int) -> int | None:
    from_end = len(node.inputs[position].shape) - axis
    if from_end == 1:
        return None
    return from_the_right(node, position, axis) + (position if from_end == 2 else 0)


define(
    "cdist",
    "input other",
    {"order": one_of(1, 2)},
    shape=_cdist,
    axis=_cdist_axis,
    precision=Precision.FLOAT32,
    meaning="The norm of each row of `input` less each row of `other`.",
    since=2,
)


def _channel_norm(
    claimed: AnyShape, x: AnyShape, *each: AnyShape, eps: float, groups: Any = 1
) -> AnyShape:
    check_fit(len(x) >= 2 and alike(x[1:2], *each), x, *each)
    divides = equal(x[1] % groups if less(0, groups) else x[1], 0)
    check(divides, "{} has no {} groups", x, groups)
    return x


define(
    "batch_norm",
    "input mean variance weight? bias?",
    {"eps": REAL},
    shape=_channel_norm,
    axis=all_but(lambda node: [1]),
)
_summing(
    "group_norm",
    "input weight? bias?",
    {"groups": free(WHOLE), "eps": REAL},
    shape=_channel_norm,
    axis=all_but(lambda node: range(1, len(node.shape))),
)


def _row_norm(claimed: AnyShape, x: AnyShape, *affine: AnyShape, rank: int, eps: float) -> AnyShape:
    check_fit(0 < rank <= len(x) and alike(x[-rank:], *affine), x, *affine)
    return x


_norm_of_rows = functools.partial(
    _summing,
    attrs={"rank": WHOLE, "eps": REAL},
    shape=_row_norm,
    axis=all_but(lambda node: range(len(node.shape))[-node.attrs["rank"] :]),
    meaning="Over the last `rank` axes.",
)
_norm_of_rows("layer_norm", "input weight? bias?")
_norm_of_rows("rms_norm", "input weight?")
