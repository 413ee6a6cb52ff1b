"""Operators that read by index."""

from collections.abc import Sequence
from typing import Any

from fusion_backend.decline import require
from fusion_backend.frontend.aten.table import Type, axis_of, converts
from fusion_backend.graph import Node
from fusion_backend.graph.build import apply, cast, constant, reshape


@converts("embedding")
def _embedding(out: Type, weight: Node, ids: Node, *_: Any) -> Node:
    return out.emit("embedding", weight, ids)  # the other arguments concern gradients alone


@converts("embedding_bag embedding_bag.padding_idx _embedding_bag _embedding_bag_forward_only")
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
        "skip": None if skip is None or skip < 0 else skip,
    }
    # Torch passes rows of equal length as flat ids and evenly spaced offsets.
    starts = offsets.inputs[0] if offsets.op == "cast" else offsets
    if starts.op == "arange" and ids.op == "reshape" and not include_last_offset:
        shape = (starts.shape[0], starts.attrs["step"])
        if starts.attrs["start"] == 0 and ids.inputs[0].shape == shape:
            scales = scales and reshape(scales, shape)
            return [out.emit("embedding_bag", weight, ids.inputs[0], scales, **attrs), *rest]

    attrs["closed"] = include_last_offset
    return [out.emit("ragged_embedding_bag", weight, ids, offsets, scales, **attrs), *rest]


@converts("index.Tensor _unsafe_index.Tensor")
def _index(out: Type, x: Node, indices: Sequence[Node | None]) -> Node:
    by_axis = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(all(i.dtype in ("int32", "int64") for i in by_axis.values()), "it indexes by a mask")
    return out.emit("index", x, *by_axis.values(), axes=tuple(by_axis), wrap=True)


@converts("index_select")
def _index_select(out: Type, x: Node, dim: int, index: Node) -> Node:
    index = reshape(index, index.shape or (1,))
    return out.emit("index", x, index, axes=(axis_of(x, dim),), wrap=False)


@converts("gather")
def _gather(out: Type, x: Node, dim: int, index: Node, **_: Any) -> Node:
    require(len(index.shape) == len(x.shape), "its index has another rank")
    return out.emit("gather", x, index, axis=axis_of(x, dim))


@converts("flip")
def _flip(out: Type, x: Node, dims: Sequence[int]) -> Node:
    for axis in (axis_of(x, dim) for dim in dims):
        backwards = apply("arange", dtype="int64", shape=[x.shape[axis]], start=-1, step=-1)
        x = out.emit("index", x, backwards, axes=(axis,), wrap=True)
    return x


@converts("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")
def _upsample_nearest(out: Type, x: Node, size: Any, factors: Sequence[float] | None) -> Node:
    require(factors and all(float(f).is_integer() for f in factors), "its factor is not whole")
    for axis, factor in enumerate(factors or (), 2):
        steps = apply("arange", dtype="int64", shape=[out.shape[axis]], start=0, step=1)
        sources = apply("floor_divide", steps, cast(constant(int(factor)), "int64"))
        shape = out.shape[: axis + 1] + x.shape[axis + 1 :]
        x = apply("index", x, sources, shape=shape, axes=(axis,), wrap=False)
    return x
