"""Ops that read or write by index: in any tensor, or rows of a table."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fusion_backend.ops.dims import at_most
from fusion_backend.ops.entry import (
    FLAG,
    WHOLE,
    AnyShape,
    Attribute,
    Precision,
    alike,
    broadcast,
    check,
    check_axes,
    check_fit,
    define,
    from_the_right,
    no_axis,
    one_of,
    optional,
    wholes,
    with_axis,
)

if TYPE_CHECKING:
    from fusion_backend.graph import Node


def _gather(claimed: AnyShape, x: AnyShape, index: AnyShape, axis: int) -> AnyShape:
    check_fit(len(x) == len(index), x, index)
    is_within = all(map(at_most, with_axis(index, axis), with_axis(x, axis)))
    check_fit(is_within or 0 in index, x, index)
    return index


define(
    "gather",
    "input index:integers",
    {"axis": WHOLE},
    shape=_gather,
    axis=lambda node, position, axis: axis if position or axis != node.attrs["axis"] else None,
    traits="mover",
)


def _scatter(
    claimed: AnyShape, x: AnyShape, index: AnyShape, source: AnyShape, axis: int, **attrs: Any
) -> AnyShape:
    check_fit(alike(_gather(claimed, x, index, axis), source), x, index, source)
    return x


def _scattered_axis(node: "Node", position: int, axis: int) -> int | None:
    """An index that is shorter than the input writes to its first slices alone."""
    size = node.inputs[1].shape[axis]
    is_shorter = isinstance(size, int) and size != node.shape[axis]
    return None if is_shorter or axis == node.attrs["axis"] else axis


define(
    "scatter",
    "input index:int64 source",
    {"axis": WHOLE, "reduce": one_of(None, "sum", "prod", "amax", "amin"), "wrap": FLAG},
    shape=_scatter,
    axis=_scattered_axis,
    precision=Precision.FLOAT32,
    meaning="`input`, with `source` written where `gather` would read, or combined by `reduce` "
    "with what is there. Of equal indices the last wins. With `wrap`, one may be negative.",
    since=2,
)


def _grid_sample(claimed: AnyShape, x: AnyShape, grid: AnyShape, **attrs: Any) -> AnyShape:
    check_fit(len(x) == len(grid) == 4 and alike((x[0], 2), grid[::3]), x, grid)
    return (*x[:2], *grid[1:3])


define(
    "grid_sample",
    "input grid",
    {
        "mode": one_of("bilinear", "nearest"),
        "padding_mode": one_of("zeros", "border", "reflection"),
        "align_corners": FLAG,
    },
    shape=_grid_sample,
    axis=lambda node, position, axis: ((0, 1, None, None), (0, 2, 3, None))[position][axis],
    precision=Precision.FLOAT32,
    since=2,
)


def first_index_axis(axes: Sequence[int]) -> int:
    """The indices' own axes stand where the indexed ones stood, or first if those were apart."""
    return axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0


def _index(claimed: AnyShape, x: AnyShape, *indices: AnyShape, axes: Any, wrap: bool) -> AnyShape:
    check_axes(x, *axes)
    check(len(axes) == len(indices) > 0, "it lacks an index for each of its axes")
    rest, first = [size for axis, size in enumerate(x) if axis not in axes], first_index_axis(axes)
    return (*rest[:first], *broadcast(*indices), *rest[first:])


def _indexed_axis(node: "Node", position: int, axis: int) -> int | None:
    axes, first = node.attrs["axes"], first_index_axis(node.attrs["axes"])
    rank = max(len(index.shape) for index in node.inputs[1:])
    if position:
        return first + rank - len(node.inputs[position].shape) + axis
    if axis in axes:
        return None
    axis -= sum(indexed < axis for indexed in axes)
    return axis if axis < first else axis + rank


define(
    "index",
    "input indices:ids+",
    {"axes": wholes(0), "wrap": FLAG},
    shape=_index,
    axis=_indexed_axis,
    traits="mover",
    meaning="As NumPy indexes, with an index for each of `axes`. With `wrap`, one may be negative.",
)


def _nonzero(claimed: AnyShape, mask: AnyShape) -> AnyShape:
    check_fit(mask and len(claimed) == 2, mask)
    return claimed[0], len(mask)


define(
    "nonzero",
    "input:bool",
    shape=_nonzero,
    axis=no_axis,
    results="int64",
    traits="counter",
    meaning="A row of indices for each element that is true. Their count is a size of its own.",
    since=2,
)


def _repeat_indices(claimed: AnyShape, repeats: AnyShape) -> AnyShape:
    check_fit(len(repeats) == len(claimed) == 1, repeats)
    return claimed


define(
    "repeat_indices",
    "input:int64",
    shape=_repeat_indices,
    axis=no_axis,
    results="int64",
    traits="counter",
    meaning="Each index i, input[i] times. Their count is a size of its own, unless it is given.",
    since=2,
)


def _embedding(claimed: AnyShape, table: AnyShape, ids: AnyShape) -> AnyShape:
    check_fit(len(table) == 2, table, ids)
    return (*ids, table[1])


define(
    "embedding",
    "weight indices:ids",
    shape=_embedding,
    axis=lambda node, position, axis: axis if position else None,
    traits="mover lookup",
)


def _bag(
    claimed: AnyShape, table: AnyShape, ids: AnyShape, *scales: AnyShape, **_: Any
) -> AnyShape:
    check_fit(len(table) == 2 and ids and alike(ids, broadcast(ids, *scales)), table, ids, *scales)
    return (*ids[:-1], table[1])


def _bag_axis(node: "Node", position: int, axis: int) -> int | None:
    is_apart = position and axis < len(node.inputs[position].shape) - 1
    return from_the_right(node, position, axis) if is_apart else None


_ID = Attribute(lambda x: WHOLE.accepts(x) and x >= 0)
_BAGS = {"mode": one_of("sum", "mean", "max"), "skip": optional(_ID)}
define(
    "embedding_bag",
    "weight indices:ids scales?",
    _BAGS,
    shape=_bag,
    axis=_bag_axis,
    precision=Precision.FLOAT32_SUMS,
    traits="lookup accumulator",
    meaning="Bags lie along the last axis of `indices`. `skip` is an id to leave out, or None.",
)


def _ragged_bag(claimed: AnyShape, *inputs: AnyShape, closed: bool, **_: Any) -> AnyShape:
    table, ids, starts, *scales = inputs
    check_fit((len(table), len(ids), len(starts)) == (2, 1, 1) and alike(ids, *scales), *inputs)
    return starts[0] - int(closed), table[1]


define(
    "ragged_embedding_bag",
    "weight indices:ids offsets:ids scales?",
    _BAGS | {"closed": FLAG},
    shape=_ragged_bag,
    axis=no_axis,
    precision=Precision.FLOAT32_SUMS,
    traits="lookup accumulator",
    meaning="Bags start at `offsets`. With `closed`, the last offset is the end of the last bag.",
)
define(
    "sliced_ragged_embedding_bag",
    "weight indices:ids offsets:ids scales?",
    _BAGS,
    shape=functools.partial(_ragged_bag, closed=True),
    axis=no_axis,
    precision=Precision.FLOAT32_SUMS,
    traits="lookup accumulator",
    meaning="Bags lie between `offsets`. Ids before the first and after the last are not read.",
    since=2,
)
