"""Where a value has its batch and its positions, and the ops that treat each position alone.

Such an op computes the same on any choice of positions. So a chain of them can run on some of the
rows, or on the real tokens of a padded batch laid end to end, with only its shapes changed.
"""

import functools
from collections.abc import Sequence, Set
from typing import NamedTuple, TypeAlias

from fusion_backend.graph.build import apply, expand, permute, reshape
from fusion_backend.graph.graph import Graph
from fusion_backend.graph.node import Node
from fusion_backend.ops import ALL_OPS, LAYERS
from fusion_backend.ops.dims import Shape, Size, names_in, product, quotient
from fusion_backend.ops.indexing import first_index_axis

# Beside elementwise ops, views and reductions. Lookups are left out, so that every id is checked.
_POSITIONWISE = frozenset(
    "linear int8_linear matmul layer_norm rms_norm batch_norm softmax log_softmax cumsum "
    "concat stack amp_cast round_rows".split()
)


class Factor(NamedTuple):
    """A part of an axis, which is [outer, size, any inner size] flattened."""

    axis: int
    size: Size
    outer: Size = 1


# The batch, unless it is 1 or does not matter, and then the positions.
TokenAxes: TypeAlias = tuple[Factor, ...]


def whole_axes(shape: Shape, *axes: int) -> TokenAxes:
    *batch, length = (Factor(axis, shape[axis]) for axis in axes)
    return (*(factor for factor in batch if factor.size != 1), length)


def behind_layers(graph: Graph) -> set[Node]:
    """The layers that work on a call's data, and all that follows from them."""
    given, found = set(graph.inputs), set[Node]()
    for node in graph.nodes:
        if not given.isdisjoint(node.inputs):
            given.add(node)
            if node.op in LAYERS or not found.isdisjoint(node.inputs):
                found.add(node)
    return found


def found_late(graph: Graph, late: Set[Node]) -> set[Node]:
    """The `late` nodes, and all that needs a size which data decides after the first of those."""
    known, found = names_in([x.shape for x in graph.inputs]), set[Node]()
    for node in graph.nodes:
        names = names_in((node.shape, node.attrs))
        if not found and node not in late:
            known |= names
        elif node in late or not (names <= known and found.isdisjoint(node.inputs)):
            found.add(node)
    return found


def is_positionwise(node: Node) -> bool:
    is_plain = node.kind in ("elementwise", "view", "reduction") or node.op in _POSITIONWISE
    return is_plain and node._fusion is None


def axes_of_inputs(node: Node, axes: TokenAxes) -> list[TokenAxes] | None:
    """For each input, the factors that it has. None unless the node treats each position alone.

    Only an elementwise op may have an input with some of them, which it broadcasts along the rest.
    """
    if not is_positionwise(node):
        return None
    if node.op == "reshape":
        moved = _reshaped(axes, node.shape, node.inputs[0].shape)
        return [moved] if moved else None
    rule = functools.partial(ALL_OPS[node.op].axis, node)
    found = [
        tuple(
            factor._replace(axis=axis)
            for factor in axes
            for axis, size in enumerate(x.shape)
            if size == node.shape[factor.axis] and rule(position, axis) == factor.axis
        )
        for position, x in enumerate(node.inputs)
    ]
    # An input whose size is equal, but spelt differently, would pass for one that broadcasts.
    places = {factor.axis for factor in axes}
    for position, (x, own) in enumerate(zip(node.inputs, found, strict=True)):
        if not own and any(n != 1 and rule(position, a) in places for a, n in enumerate(x.shape)):
            return None
    counts = {len(each) for each in found}
    if node.kind == "elementwise":
        return found if any(counts) else None
    return found if counts - {0} == {len(axes)} else None


def axes_of_result(node: Node, position: int, axes: TokenAxes) -> TokenAxes | None:
    """Where the factors of one input go, if the node treats each position alone."""
    if not is_positionwise(node):
        return None
    if node.op == "reshape":
        return _reshaped(axes, node.inputs[0].shape, node.shape)
    places = [ALL_OPS[node.op].axis(node, position, factor.axis) for factor in axes]
    moved = tuple(x._replace(axis=a) for x, a in zip(axes, places, strict=True) if a is not None)
    back = axes_of_inputs(node, moved) if len(moved) == len(axes) else None
    return moved if back and back[position] == axes else None


def _reshaped(axes: TokenAxes, old: Shape, new: Shape) -> TokenAxes | None:
    """A factor stays whole where as many elements as before lie outside it."""
    moved = []
    for factor in axes:
        outside = product(old[: factor.axis]) * factor.outer
        for axis, size in enumerate(new):
            outer = quotient(outside, product(new[:axis]))
            if outer is not None and quotient(size, outer * factor.size) is not None:
                moved.append(Factor(axis, factor.size, outer))
                break
    return tuple(moved) if len(moved) == len(axes) else None


def _split(shape: Shape, axes: TokenAxes) -> list[tuple[Size, int, int | None]]:
    """The parts of a shape: each one's size, its axis, and which factor it is, if any."""
    parts: list[tuple[Size, int, int | None]] = []
    for axis, whole in enumerate(shape):
        own = [index for index, factor in enumerate(axes) if factor.axis == axis]
        if own[1:] and quotient(axes[1].outer, axes[0].outer * axes[0].size) is None:
            own.reverse()
        done: Size = 1
        for index in own:
            factor = axes[index]
            parts += [(_divided(factor.outer, done), axis, None), (factor.size, axis, index)]
            done = factor.outer * factor.size
        parts.append((_divided(whole, done), axis, None))
    return [part for part in parts if part[0] != 1 or part[2] is not None]


def _divided(size: Size, divisor: Size) -> Size:
    found = quotient(size, divisor) if size != 0 else 0
    assert found is not None, "the factors were found by division"
    return found


def resized(shape: Shape, axes: TokenAxes, sizes: Sequence[Size]) -> Shape:
    """The shape, with one of `sizes` in place of each factor."""
    result: list[Size] = [1] * len(shape)
    for size, axis, index in _split(shape, axes):
        result[axis] *= size if index is None else sizes[index]
    return tuple(result)


def apart(x: Node, shape: Shape, axes: TokenAxes, sizes: Sequence[Size]) -> tuple[Node, list[int]]:
    """`x`, which is `shape` resized to `sizes`, with an axis for each factor, and those axes."""
    parts = _split(shape, axes)
    indices = [index for _, _, index in parts]
    fine = reshape(x, [size if index is None else sizes[index] for size, _, index in parts])
    return fine, [indices.index(index) for index in range(len(axes))]


def gathered(fine: Node, axes: Sequence[int], indices: Sequence[Node], *, wrap: bool) -> Node:
    """Index each of `axes`. The indices have an axis for each, which takes its place."""
    ordered = sorted(axes)
    by_axis = dict(zip(axes, indices, strict=True))
    found = apply("index", fine, *map(by_axis.get, ordered), axes=tuple(ordered), wrap=wrap)
    first, rest = first_index_axis(ordered), [a for a in range(len(fine.shape)) if a not in axes]
    now = [*rest[:first], *axes, *rest[first:]]
    return permute(found, [now.index(axis) for axis in range(len(now))])


def broadcast_along(x: Node, shape: Shape, axes: TokenAxes) -> Node:
    """`x`, which broadcasts to `shape`, at that rank and with those axes at their full size."""
    own = [*[1] * (len(shape) - len(x.shape)), *x.shape]
    x = reshape(x, own)
    for factor in axes:
        own[factor.axis] = shape[factor.axis]
    return expand(x, own)


def unexpanded(x: Node) -> Node:
    """What `x` is a broadcast of."""
    return unexpanded(x.inputs[0]) if x.op == "expand" else x
