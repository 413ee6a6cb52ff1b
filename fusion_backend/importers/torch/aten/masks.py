"""Operators that keep elements by a mask, or repeat them: data gives the result its size."""

from collections.abc import Sequence
from typing import Any

from fusion_backend._util.decline import require
from fusion_backend.graph import Node, Size
from fusion_backend.graph.build import apply, cast, expand, reshape
from fusion_backend.importers.torch.aten.table import Type, axis_of, converts, take
from fusion_backend.ops.dims import is_from_data, product
from fusion_backend.ops.entry import broadcast

COUNT_A_MASK = frozenset(
    f"aten.{name}"
    for name in (
        "nonzero.default argwhere.default nonzero_numpy.default where.default "
        "masked_select.default index.Tensor _unsafe_index.Tensor _up_to_the_longest.default "
        "repeat_interleave.Tensor repeat_interleave.self_Tensor"
    ).split()
)


def _places(mask: Node, count: Size) -> Node:
    require(mask.shape, "its mask is a scalar")
    require(is_from_data(count), "the model ties the count of its mask to another size")
    return apply("nonzero", cast(mask, "bool"), shape=(count, len(mask.shape)))


def places_by_axis(mask: Node, count: Size) -> list[Node]:
    """For each axis of the mask, the indices of the `count` elements where it holds."""
    places = _places(mask, count)
    return [apply("select", places, axis=1, index=index) for index in range(len(mask.shape))]


def under_mask(out: Type, x: Node, axis: int, mask: Node) -> Node:
    """`x` with the elements that `mask` keeps in place of its axes from `axis` on."""
    axes = tuple(range(axis, axis + len(mask.shape)))
    require(mask.shape == x.shape[axis:][: len(axes)], "its mask may have another shape")
    return out.emit("index", x, *places_by_axis(mask, out.shape[axis]), axes=axes, wrap=False)


@converts("nonzero argwhere")
def _nonzero(out: Type, x: Node) -> Node:
    return _places(x, out.shape[0])


@converts("nonzero_numpy where")
def _nonzero_by_axis(outs: Sequence[Type], x: Node) -> list[Node]:
    return places_by_axis(x, outs[0].shape[0])


@converts("masked_select")
def _masked_select(out: Type, x: Node, mask: Node) -> Node:
    shape = broadcast(x.shape, mask.shape)
    return under_mask(out, expand(x, shape), 0, expand(mask, shape))


@converts("repeat_interleave.Tensor")
def _repeated_indices(out: Type, repeats: Node, **_: Any) -> Node:
    return cast(apply("repeat_indices", cast(repeats, "int64"), shape=out.shape), out.dtype)


@converts("repeat_interleave.self_Tensor")
def _repeat_each(out: Type, x: Node, repeats: Node, dim: int | None, **_: Any) -> Node:
    if dim is None:
        x, dim = reshape(x, [product(x.shape)]), 0
    axis = axis_of(x, dim)
    each = expand(repeats, [x.shape[axis]])
    return take(x, axis, _repeated_indices(Type("int64", (out.shape[axis],)), each))
