"""Operators that read by index."""

from collections.abc import Sequence
from typing import Any

from fusion_backend._util.decline import require
from fusion_backend.graph import Node, Size
from fusion_backend.graph.build import apply, cast, expand, permute, reshape
from fusion_backend.importers.torch.aten.masks import under_mask
from fusion_backend.importers.torch.aten.table import (
    Type,
    axis_of,
    combine,
    converts,
    count_to,
    take,
)


@converts("embedding")
def _embedding(out: Type, weight: Node, ids: Node, *_: Any) -> Node:
    return out.emit("embedding", weight, ids)  # the other arguments concern gradients alone


@converts("embedding_bag embedding_bag.padding_idx")
def _embedding_bag(
    outs: Sequence[Type],
    weight: Node,
    ids: Node,
    offsets: Node,
    scale_gradient: bool,
    mode: int,
    sparse: bool,
    scales: Node | None,
    include_last_offset: bool,
    skip: int | None = None,
) -> list[Node | None]:
    out, rest = outs[0], [None] * (len(outs) - 1)
    require(len(ids.shape) == 1, "its ids are not flat")
    attrs = {
        "mode": ("sum", "mean", "max")[mode],
        "skip": skip % weight.shape[0] if skip else skip,
    }
    # Torch passes rows of equal length as flat ids and evenly spaced offsets.
    starts = offsets.inputs[0] if offsets.op == "cast" else offsets
    if starts.op == "arange" and ids.op == "reshape" and not include_last_offset:
        shape = (starts.shape[0], starts.attrs["step"])
        if starts.attrs["start"] == 0 and ids.inputs[0].shape == shape:
            scales = scales and reshape(scales, shape)
            return [out.emit("embedding_bag", weight, ids.inputs[0], scales, **attrs), *rest]

    if include_last_offset and (whole := _before_slicing(ids, offsets, scales)):
        return [out.emit("sliced_ragged_embedding_bag", weight, *whole, **attrs), *rest]

    attrs["closed"] = include_last_offset
    return [out.emit("ragged_embedding_bag", weight, ids, offsets, scales, **attrs), *rest]


def _before_slicing(ids: Node, offsets: Node, scales: Node | None) -> list[Node] | None:
    """From ids[start:stop] and bounds - start, as a jagged tensor splits: the ids and the bounds.

    Such a slice is an `index` by the places of start <= arange < stop, since data gives its size.
    """
    parts = [ids, scales] if scales else [ids]
    shift = offsets.inputs[0] if offsets.op == "cast" else offsets
    if shift.op != "sub" or any(x.op != "index" or x.inputs[1:] != ids.inputs[1:] for x in parts):
        return None
    mask, (bounds, start) = ids.inputs[1], shift.inputs
    for op in ("select", "nonzero"):
        mask = mask.inputs[0] if mask.op == op else ids
    if mask.op != "and" or [x.op for x in mask.inputs] != ["ge", "lt"]:
        return None
    (positions, first), (same, stop) = (x.inputs for x in mask.inputs)
    counts = positions.op == "arange" and positions.attrs == {"start": 0, "step": 1}
    ends = [(x.op, x.inputs, x.attrs.get("index")) for x in (start, stop)]
    if not (counts and same is positions and first is start):
        return None
    if ends != [("select", (bounds,), 0), ("select", (bounds,), -1)]:
        return None
    whole, *weights = (x.inputs[0] for x in parts)
    return [whole, bounds, *weights] if whole.shape == positions.shape else None


@converts("_embedding_bag _embedding_bag_forward_only")
def _decomposed_bag(outs: Sequence[Type], *args: Any) -> list[Node | None]:
    """Here a padding id of -1 is not the last row, but none."""
    return _embedding_bag(outs, *(args[:-1] if args[-1] == -1 else args))


@converts("index.Tensor _unsafe_index.Tensor")
def _index(out: Type, x: Node, indices: Sequence[Node | None]) -> Node:
    by_axis = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not all(index.dtype in ("int32", "int64") for index in by_axis.values()):
        require(len(by_axis) == 1, "it indexes by a mask and by more")
        return under_mask(out, x, *by_axis.popitem())
    return out.emit("index", x, *by_axis.values(), axes=tuple(by_axis), wrap=True)


@converts("index_select")
def _index_select(out: Type, x: Node, dim: int, index: Node) -> Node:
    index = reshape(index, index.shape or (1,))
    return out.emit("index", x, index, axes=(axis_of(x, dim),), wrap=False)


@converts("gather")
def _gather(out: Type, x: Node, dim: int, index: Node, **_: Any) -> Node:
    require(len(index.shape) == len(x.shape), "its index has another rank")
    return out.emit("gather", x, index, axis=axis_of(x, dim))


@converts("take_along_dim")
def _take_along(out: Type, x: Node, index: Node, dim: int | None) -> Node:
    require(dim is not None, "it indexes the flattened tensor")
    axis = axis_of(x, dim or 0)
    x = expand(x, (*out.shape[:axis], x.shape[axis], *out.shape[axis + 1 :]))
    from_end = combine("add", index, x.shape[axis])
    index = apply("where", combine("lt", index, 0), from_end, index)
    return out.emit("gather", x, expand(index, out.shape), axis=axis)


@converts("flip")
def _flip(out: Type, x: Node, dims: Sequence[int]) -> Node:
    for axis in (axis_of(x, dim) for dim in dims):
        x = take(x, axis, count_to(x.shape[axis], start=-1, step=-1), wrap=True)
    return x


@converts("diagonal")
def _diagonal(out: Type, x: Node, offset: int, first: int, second: int) -> Node:
    axes = [axis_of(x, first), axis_of(x, second)]
    x = permute(x, [*(axis for axis in range(len(x.shape)) if axis not in axes), *axes])
    rows, columns = (count_to(out.shape[-1], start=max(n, 0)) for n in (-offset, offset))
    return out.emit(
        "index", x, rows, columns, axes=(len(x.shape) - 2, len(x.shape) - 1), wrap=False
    )


@converts("one_hot")
def _one_hot(out: Type, ids: Node, _: Size) -> Node:
    classes = count_to(out.shape[-1])
    checked = take(classes, 0, ids)  # torch raises for an id that is no class
    return cast(apply("eq", reshape(checked, (*ids.shape, 1)), classes), out.dtype)
