"""Making nodes. The view helpers give the shortest spelling, which may be no new node at all."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusion_backend.graph import dtypes
from fusion_backend.graph.dims import Shape, Size, broadcast
from fusion_backend.graph.node import Array, Node
from fusion_backend.graph.ops import COMPARISONS, OPS


def placeholder(name: str, dtype: str, shape: Shape) -> Node:
    return Node("input", (), {}, dtype, shape, name)


def constant(value: Any, dtype: str | None = None, name: str = "") -> Node:
    """A constant that holds `value`, which nobody may change afterwards."""
    array = _encoded(value, dtype) if dtype else np.asarray(value, order="C")
    return Node("constant", (), {}, dtype or array.dtype.name, array.shape, name, _data=array)


def is_zero(node: Node) -> bool:
    """Whether it is the number 0, such as Python's `sum` starts from."""
    return node.is_constant and node.shape == () and bool(node.value == 0)


def _encoded(value: Any, dtype: str) -> Array:
    if dtype == "bfloat16" and getattr(value, "dtype", None) == dtypes.storage(dtype):
        value = value.view(dtypes.numbers(dtype))
    with np.errstate(over="ignore"):
        return np.asarray(value, dtypes.numbers(dtype), order="C")


def derived(
    function: Callable[..., Array], *sources: Node, shape: Shape, dtype: str | None = None
) -> Node:
    """The constant `function(*values of sources)`, by default of the first one's dtype.

    It is computed when it is needed and then dropped, so a weight that is transformed only to be
    packed takes no memory in between. `function` should be one that pickle can name.
    """
    dtype = dtype or sources[0].dtype
    compute = functools.partial(_derive, function, sources, shape, dtype)
    return Node("constant", (), {}, dtype, shape, sources[0].name, _data=compute)


def _derive(
    function: Callable[..., Array], sources: Sequence[Node], shape: Shape, dtype: str
) -> Array:
    with np.errstate(all="ignore"):
        result = function(*(source.value for source in sources))
    if result.shape != shape:
        raise ValueError(f"a constant derived from {sources[0].name} is not of shape {shape}")
    return _encoded(result, dtype)


def apply(
    op: str,
    *inputs: Node | None,
    dtype: str | None = None,
    shape: Sequence[Size] | None = None,
    **attrs: Any,
) -> Node:
    """A node of an op of the table. Optional inputs at the end may be None.

    The dtype defaults to the first operand's, and the shape to the first input's, or for an
    elementwise op to what the inputs broadcast to.
    """
    if op not in OPS:
        raise ValueError(f"the op table has no {op!r}")
    row, present = OPS[op], tuple(node for node in inputs if node is not None)
    if set(attrs) != set(row.attrs):
        raise ValueError(f"{op} takes the attributes {list(row.attrs)}, not {list(attrs)}")
    if None in inputs[: len(present)] or not row.takes(len(present)):
        raise ValueError(f"{op} takes the inputs {list(row.inputs)}, with no gap")
    if shape is None:
        shapes = [node.shape for node in present]
        shape = broadcast(*shapes) if row.kind == "elementwise" else shapes[0]
    if dtype is None:
        dtype = "bool" if op in COMPARISONS else present[1 if op == "where" else 0].dtype
    return Node(op, present, attrs, dtype, tuple(shape))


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
    return apply("permute", node, shape=[node.shape[axis] for axis in axes], axes=tuple(axes))


def transpose(node: Node, first: int = -2, second: int = -1) -> Node:
    axes = list(range(len(node.shape)))
    axes[first], axes[second] = axes[second], axes[first]
    return permute(node, axes)
