"""Nodes that read only some positions of a value: a first token, a slice, each text's last."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from fusion_backend.graph import Dim, Node, Shape, Size, dims
from fusion_backend.graph.build import apply, cast, constant, reshape
from fusion_backend.graph.token_axes import (
    TokenAxes,
    apart,
    gathered,
    resized,
    unexpanded,
    whole_axes,
)


@dataclass(frozen=True)
class Pick:
    """`count` positions: the same slice of every text, or those that `index` gives for each."""

    key: Hashable  # equal for picks of the same positions
    count: Size = field(compare=False)
    bounds: tuple[Size, Size | None, Size] | None = field(default=None, compare=False)
    index: Node | None = field(default=None, compare=False)  # [batch * count] elements
    wrap: bool = field(default=False, compare=False)

    def sizes(self, axes: TokenAxes) -> tuple[Size, ...]:
        return (*(factor.size for factor in axes[:-1]), self.count)

    def of(self, x: Node, axes: TokenAxes, index: Node | None) -> Node:
        """The picked part of `x`. `index` stands for our own, in the graph that `x` is in."""
        fine, places = apart(x, x.shape, axes, [factor.size for factor in axes])
        sizes = self.sizes(axes)
        if index is None:
            assert self.bounds is not None
            start, stop, step = self.bounds
            shape = [self.count if a == places[-1] else n for a, n in enumerate(fine.shape)]
            part = apply(
                "slice", fine, shape=shape, axis=places[-1], start=start, stop=stop, step=step
            )
        else:
            texts = [reshape(numbers(size), (size, 1)) for size in sizes[:-1]]
            part = gathered(fine, places, [*texts, reshape(index, sizes)], wrap=self.wrap)
        return reshape(part, resized(x.shape, axes, sizes))

    def marks(self, axes: TokenAxes) -> Node:
        """Which positions it reads, as [batch or 1, length]."""
        length = axes[-1].size
        positions = reshape(numbers(length), (1, 1, length))
        if self.index is None:
            read = self.of(numbers(length), whole_axes((length,), 0), None)
            read = reshape(read, (1, self.count, 1))
        else:
            read = reshape(cast(self.index, "int64"), (*(1, *self.sizes(axes))[-2:], 1))
            from_the_end = apply("add", read, apply("full", dtype="int64", shape=(), value=length))
            read = apply("where", apply("lt", read, constant(0, "int64")), from_the_end, read)
        return any_along(apply("eq", positions, read), 1)


def numbers(count: Size) -> Node:
    return apply("arange", dtype="int64", shape=(count,), start=0, step=1)


def any_along(x: Node, *axes: int) -> Node:
    """A maximum is faster than a sum, but fails where an empty axis leaves a result."""
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    if all(x.shape[axis] == 1 for axis in axes):
        return reshape(x, shape)
    free = {x.shape[a] for a in axes if not (isinstance(x.shape[a], int) and x.shape[a])}
    if free <= set(shape):
        return apply("amax", x, axes=axes, keepdim=False)
    total = apply("sum", cast(x, "int64"), axes=axes, keepdim=False)
    return cast(total, "bool")


def pick_of(node: Node) -> tuple[Pick, TokenAxes] | None:
    """What the node reads of its first input, if it reads whole positions and gives just those."""
    if node.op not in ("select", "slice", "index", "gather"):
        return None
    shape, attrs = node.inputs[0].shape, node.attrs
    if any(dims.is_from_data(Dim(name)) for name in dims.names_in(attrs)):
        return None  # that size may be found only after the layers have run
    if node.op == "select" and isinstance(at := attrs["index"], int):
        return _sliced(1, at, at + 1 or None, 1), whole_axes(shape, attrs["axis"])
    if node.op == "select":
        index = apply("full", dtype="int64", shape=(), value=at)
        return Pick(("at", at), 1, index=index, wrap=True), whole_axes(shape, attrs["axis"])
    if node.op == "slice":
        bounds = attrs["start"], attrs["stop"], attrs["step"]
        return _sliced(node.shape[attrs["axis"]], *bounds), whole_axes(shape, attrs["axis"])
    return _indexed(node, shape)


def _sliced(count: Size, start: Size, stop: Size | None, step: Size) -> Pick:
    return Pick((start, stop, step), count, bounds=(start, stop, step))


def _indexed(node: Node, shape: Shape) -> tuple[Pick, TokenAxes] | None:
    """x[:, index], x[arange(batch), index], or a gather of whole rows."""
    index, wrap = node.inputs[-1], node.attrs.get("wrap", False)
    if node.op == "gather":
        whole, index = index.shape, unexpanded(index)
        takes_rows = node.attrs["axis"] == 1 and whole == (shape[0], whole[1], *shape[2:])
        if not (takes_rows and index.shape == (*whole[:2], *[1] * len(whole[2:]))):
            return None
        return Pick((index, wrap), whole[1], index=index), whole_axes(shape, 0, 1)
    if len(axes := node.attrs["axes"]) == 1 and len(index.shape) == 1:
        pick = Pick((index, wrap, "shared"), index.shape[0], index=index, wrap=wrap)
        return pick, whole_axes(shape, *axes)
    if len(axes) != 2 or axes[0] or index.shape[:1] != shape[:1] or index.shape[2:]:
        return None
    texts, count = node.inputs[1], (*index.shape, 1)[1]
    if texts.shape != (shape[0], 1)[: len(index.shape)] or not _counts_up(texts):
        return None
    return Pick((index, wrap), count, index=index, wrap=wrap), whole_axes(shape, *axes)


def _counts_up(node: Node) -> bool:
    if node.is_constant:
        return [*node.value.flat] == [*range(node.value.size)]
    if node.op == "reshape":
        return _counts_up(node.inputs[0])
    return node.op == "arange" and (node.attrs["start"], node.attrs["step"]) == (0, 1)
