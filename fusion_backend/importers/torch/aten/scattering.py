"""Operators that write by index. Each becomes a `scatter`, or a `where`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from fusion_backend._util.decline import require
from fusion_backend.graph import Node, Shape, dtypes
from fusion_backend.graph.build import apply, cast, expand, permute, reshape
from fusion_backend.importers.torch.aten.masks import places_by_axis
from fusion_backend.importers.torch.aten.table import (
    Type,
    axis_of,
    combine,
    converts,
    count_to,
    operand,
    rounded,
    take,
)
from fusion_backend.ops.dims import product
from fusion_backend.ops.entry import broadcast, with_axis

_OLD_NAMES = {"add": "sum", "multiply": "prod"}


def _scatter(
    x: Node, axis: int, index: Node, source: Any, reduce: str | None = None, wrap: bool = False
) -> Node:
    """`source` is a number, or broadcasts to the shape of `index`."""
    source = rounded(source, x.dtype)
    if reduce and (wide := _widened(x)) is not x:
        return cast(_scatter(wide, axis, index, source, reduce, wrap), x.dtype)
    if source.is_constant and not source.shape and not source.name and source.dtype == "float32":
        source = apply("full", dtype=x.dtype, shape=index.shape, value=source.value.item())
    inputs = x, cast(index, "int64"), expand(source, index.shape)
    return apply("scatter", *inputs, axis=axis, reduce=reduce, wrap=wrap)


def _widened(x: Node) -> Node:
    """Integers are reduced in int64. Narrowing the result wraps around as their own sum would."""
    return x if x.dtype in dtypes.FLOATS else operand(x, "int64")


def _cropped(source: Any, shape: Shape) -> Any:
    """A scatter reads only as much of its source as it has indices for."""
    if isinstance(source, Node):
        require(len(source.shape) == len(shape), "its index has another rank")
        for axis, size in enumerate(shape):
            if source.shape[axis] != size:
                kept = with_axis(source.shape, axis, size)
                source = apply("slice", source, shape=kept, axis=axis, start=0, stop=size, step=1)
    return source


@converts("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def _scatter_elements(
    out: Type, x: Node, dim: int, index: Node, source: Any, reduce: str | None = None
) -> Node:
    require(len(index.shape) == len(x.shape), "its index has another rank")
    reduce = reduce and _OLD_NAMES.get(reduce, reduce)
    return _scatter(x, axis_of(x, dim), index, _cropped(source, index.shape), reduce)


converts("scatter_add")(functools.partial(_scatter_elements, reduce="sum"))


@converts("scatter_reduce.two")
def _scatter_reduce(
    out: Type, x: Node, dim: int, index: Node, source: Node, reduce: str, include_self: bool
) -> Node:
    def onto(x: Node, source: Any, reduce: str | None = None) -> Node:
        return _scatter_elements(out, x, dim, index, source, reduce)

    is_float = x.dtype in dtypes.FLOATS
    require(is_float or reduce != "mean", f"it takes a mean of {x.dtype}")
    x = _widened(x)
    if not include_self:
        lowest, highest = (-math.inf, math.inf) if is_float else (-(2**63), 2**63 - 1)
        x = onto(x, {"prod": 1, "amax": lowest, "amin": highest}.get(reduce, 0))
    if reduce != "mean":
        return cast(onto(x, source, reduce), out.dtype)
    counts = onto(out.emit("full", value=int(include_self)), 1, "sum")
    return apply("div", onto(x, source, "sum"), combine("maximum", counts, 1))


def _scatter_slices(x: Node, axis: int, ids: Node, slices: Any, **settings: Any) -> Node:
    """Write whole slices of `x`, one for each of `ids`."""
    count = product(ids.shape)
    column = reshape(cast(ids, "int64"), with_axis((1,) * len(x.shape), axis, count))
    return _scatter(x, axis, expand(column, with_axis(x.shape, axis, count)), slices, **settings)


@converts("index_add")
def _index_add(out: Type, x: Node, dim: int, ids: Node, source: Node, alpha: Any) -> Node:
    source = source if alpha == 1 else combine("mul", _widened(source), alpha)
    return _scatter_slices(x, axis_of(x, dim), ids, source, reduce="sum")


@converts("index_copy")
def _index_copy(out: Type, x: Node, dim: int, ids: Node, source: Node) -> Node:
    return _scatter_slices(x, axis_of(x, dim), ids, source)


@converts("index_fill.int_Scalar index_fill.int_Tensor")
def _index_fill(out: Type, x: Node, dim: int, ids: Node, value: Any) -> Node:
    return _scatter_slices(x, axis_of(x, dim), ids, value, wrap=True)


@converts("index_put")
def _index_put(out: Type, x: Node, indices: Sequence[Node | None], value: Node, adds: bool) -> Node:
    by_axis = {axis: index for axis, index in enumerate(indices) if index}
    axes, ids, value = list(by_axis), list(by_axis.values()), operand(value, out.dtype)
    if len(ids) == 1 and ids[0].dtype == "bool":
        return _put_by_mask(out, x, axes[0], ids[0], value, adds)
    require(all(i.dtype in ("int32", "int64") for i in ids), "it mixes a mask with other indices")
    settings = {"reduce": "sum" if adds else None, "wrap": True}
    places = broadcast(*(index.shape for index in ids))
    rest = [axis for axis in range(len(x.shape)) if axis not in axes]
    # The indexed axes become one. It stands where they stood, or first if they were apart.
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    before, after = ([x.shape[axis] for axis in part] for part in (rest[:first], rest[first:]))

    def values_in(*shape: Any) -> Node:
        if all(size == 1 for size in value.shape):
            return reshape(value, ())
        whole = (*before, *places, *after)
        trimmed = reshape(value, value.shape[max(len(value.shape) - len(whole), 0) :])
        return reshape(expand(trimmed, whole), (*before, *shape, *after))

    if axes == [0, 1] and _numbers_rows(ids[0], places):
        shape = places[0], product(places[1:])
        index = reshape(expand(cast(ids[1], "int64"), places), (*shape, *[1] * len(after)))
        return _scatter(x, 1, expand(index, (*shape, *after)), values_in(*shape), **settings)  # type: ignore[arg-type]

    order = [*rest[:first], *axes, *rest[first:]]
    sizes = [x.shape[axis] for axis in axes]
    merged = reshape(permute(x, order), (*before, product(sizes), *after))
    flat = ids[0] if len(ids) == 1 else _flat_ids(ids, sizes)
    written = _scatter_slices(merged, first, flat, values_in(product(places)), **settings)
    return permute(reshape(written, (*before, *sizes, *after)), [*map(order.index, sorted(order))])


def _numbers_rows(index: Node, places: Shape) -> bool:
    """Whether it is the arange(batch)[:, None] of x[arange(batch)[:, None], ids]."""
    if not places or index.shape != (places[0], *[1] * (len(places) - 1)):
        return False
    source = index.inputs[0] if index.op == "reshape" else index
    return source.op == "arange" and (source.attrs["start"], source.attrs["step"]) == (0, 1)


def _flat_ids(ids: Sequence[Node], sizes: Sequence[Any]) -> Node:
    """Each id is checked against its own axis, where it may count from the end."""
    checked = [take(count_to(n), 0, i, wrap=True) for i, n in zip(ids, sizes, strict=True)]
    flat = checked[0]
    for index, size in zip(checked[1:], sizes[1:], strict=True):
        flat = apply("add", combine("mul", flat, size), index)
    return flat


def _put_by_mask(out: Type, x: Node, axis: int, mask: Node, value: Node, adds: bool) -> Node:
    after = len(x.shape) - axis - len(mask.shape)
    shape = value.shape[max(len(value.shape) - after, 0) :]
    is_uniform = all(size == 1 for size in value.shape[: len(value.shape) - len(shape)])
    if not is_uniform:
        places = places_by_axis(mask, value.shape[-after - 1])
        require(mask.shape == x.shape[axis:][: len(places)], "its mask may have another shape")
        return _index_put(out, x, [*[None] * axis, *places], value, adds)
    value = reshape(value, shape)
    mask = reshape(mask, (*mask.shape, *[1] * after))
    return out.emit("where", mask, apply("add", x, value) if adds else value, x)
