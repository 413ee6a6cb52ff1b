"""Making nodes. The view helpers simplify as they go, and may return the node that they got."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusion_backend.graph.node import Array, Node, Recipe
from fusion_backend.ops import ALL_OPS, dtypes
from fusion_backend.ops.dims import Shape, Size
from fusion_backend.ops.entry import DTYPES


def placeholder(name: str, dtype: str, shape: Shape) -> Node:
    return Node("input", (), {}, dtype, shape, name)


def constant(value: Any, dtype: str | None = None, name: str = "") -> Node:
    """A constant that holds `value`, which nobody may change afterwards."""
    array = dtypes.encoded(value, dtype) if dtype else np.asarray(value, order="C")
    return Node("constant", (), {}, dtype or array.dtype.name, array.shape, name, _data=array)


def is_literal(node: Node) -> bool:
    """Whether it is a number that no weight is behind, so that no update can change it."""
    return node.is_constant and not (node.name or node._recipe) and node.shape == ()


def is_zero(node: Node) -> bool:
    """Whether it is the number 0, such as Python's `sum` starts from."""
    return is_literal(node) and bool(node.value == 0)


def derived(
    function: Callable[..., Array], *sources: Node, shape: Shape, dtype: str | None = None
) -> Node:
    """The constant `function(*values of sources)`, by default of the first one's dtype.

    It is computed when it is needed and then dropped, so a weight that is transformed only to be
    packed takes no memory in between. `function` should be one that pickle can name.
    """
    first, recipe = sources[0], Recipe(function, sources)
    return Node("constant", (), {}, dtype or first.dtype, shape, first.name, _recipe=recipe)


def apply(
    op: str,
    *inputs: Node | None,
    dtype: str | None = None,
    shape: Sequence[Size] | None = None,
    **attrs: Any,
) -> Node:
    """A node of an op of the table. Optional inputs at the end may be None.

    The dtype and the shape default to what the op gives. An op that makes its result in any shape,
    as `reshape` does, must be told which.
    """
    if op not in ALL_OPS:
        raise ValueError(f"the op table has no {op!r}")
    entry, present = ALL_OPS[op], tuple(node for node in inputs if node is not None)
    if set(attrs) != set(entry.attrs):
        raise ValueError(f"{op} takes the attributes {list(entry.attrs)}, not {list(attrs)}")
    if None in inputs[: len(present)] or not entry.takes(len(present)):
        raise ValueError(f"{op} takes the inputs {entry.input_names}, with no gap")
    if len(entry.results) > 1:
        return Node(op, present, attrs, dtypes.TUPLE, ())
    if shape is None:
        shape = entry.shape(present[0].shape, *(node.shape for node in present), **attrs)
    return Node(op, present, attrs, dtype or result_dtype(op, present), tuple(shape))


def result_dtype(op: str, inputs: Sequence[Node], index: int = 0) -> str:
    entry = ALL_OPS[op]
    if len(named := DTYPES.get(entry.results[index], ())) == 1:
        return next(iter(named))
    own = (node for position, node in enumerate(inputs) if not entry.input_at(position).dtype)
    return next(own, inputs[0]).dtype


def results_of(node: Node) -> list[Node]:
    """A `getitem` for each result of an op that has several."""
    shapes = ALL_OPS[node.op].shape((), *(source.shape for source in node.inputs), **node.attrs)
    return [
        apply("getitem", node, dtype=result_dtype(node.op, node.inputs, i), shape=shape, index=i)
        for i, shape in enumerate(shapes)
    ]


def cast(node: Node, dtype: str) -> Node:
    if node.dtype == dtype:
        return node
    if node.op == "expand":  # each element is then converted once
        return expand(cast(node.inputs[0], dtype), node.shape)
    return apply("cast", node, dtype=dtype)


def reshape(node: Node, shape: Sequence[Size]) -> Node:
    if node.shape == tuple(shape):
        return node
    if node.op == "reshape":
        return reshape(node.inputs[0], shape)
    return apply("reshape", node, shape=shape)


def expand(node: Node, shape: Sequence[Size]) -> Node:
    return node if node.shape == tuple(shape) else apply("expand", node, shape=shape)


def permute(node: Node, axes: Sequence[int]) -> Node:
    if list(axes) == sorted(axes):
        return node
    if node.op == "permute":
        return permute(node.inputs[0], [node.attrs["axes"][axis] for axis in axes])
    return apply("permute", node, axes=tuple(axes))


def transpose(node: Node, first: int = -2, second: int = -1) -> Node:
    axes = list(range(len(node.shape)))
    axes[first], axes[second] = axes[second], axes[first]
    return permute(node, axes)
