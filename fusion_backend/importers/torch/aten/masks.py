"""Operators that keep the elements where a mask holds, so that data gives their result its size."""

from collections.abc import Sequence

from fusion_backend._util.decline import require
from fusion_backend.graph import Node, Size
from fusion_backend.graph.build import apply, cast, expand
from fusion_backend.importers.torch.aten.table import Type, converts
from fusion_backend.ops.dims import is_from_data
from fusion_backend.ops.entry import broadcast

COUNT_A_MASK = frozenset(
    f"aten.{name}"
    for name in (
        "nonzero.default argwhere.default nonzero_numpy.default where.default "
        "masked_select.default index.Tensor _unsafe_index.Tensor"
    ).split()
)


def _places(mask: Node, count: Size) -> Node:
    require(mask.shape, "its mask is a scalar")
    require(is_from_data(count), "the model ties the count of its mask to another size")
    return apply("nonzero", cast(mask, "bool"), shape=(count, len(mask.shape)))


def _columns(places: Node) -> list[Node]:
    rank = len(places.inputs[0].shape)
    return [apply("select", places, axis=1, index=index) for index in range(rank)]


def under_mask(out: Type, x: Node, axis: int, mask: Node) -> Node:
    """`x` with the elements that `mask` keeps in place of its axes from `axis` on."""
    axes = tuple(range(axis, axis + len(mask.shape)))
    require(mask.shape == x.shape[axis:][: len(axes)], "its mask may have another shape")
    return out.emit("index", x, *_columns(_places(mask, out.shape[axis])), axes=axes, wrap=False)


@converts("nonzero argwhere")
def _nonzero(out: Type, x: Node) -> Node:
    return _places(x, out.shape[0])


@converts("nonzero_numpy where")
def _nonzero_by_axis(outs: Sequence[Type], x: Node) -> list[Node]:
    return _columns(_places(x, outs[0].shape[0]))


@converts("masked_select")
def _masked_select(out: Type, x: Node, mask: Node) -> Node:
    shape = broadcast(x.shape, mask.shape)
    return under_mask(out, expand(x, shape), 0, expand(mask, shape))
