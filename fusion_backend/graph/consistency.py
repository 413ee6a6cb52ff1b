"""Whether a graph means anything: for one that was read from a file, and not made by us.

Dtypes and the count of inputs are checked once. Sizes are arbitrary arithmetic, so shapes are
checked on numbers, for each set of sizes that a plan is made for.
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from fusion_backend.graph import dims, dtypes, int8
from fusion_backend.graph.graph import Graph, every_node, inner_graphs
from fusion_backend.graph.node import Node
from fusion_backend.graph.ops import COMPARISONS, INT8_OPS, OPS
from fusion_backend.graph.shape_rules import result_shape

_MAX_ELEMENTS = 1 << 48
# A scale and its inverse must both fit float32.
_LEAST_SCALE, _LARGEST_SCALE = 2.0**-126, float(np.finfo(np.float32).max)
_FROM_DATA = re.compile(r"u\d+")
_IDS = frozenset({"int32", "int64"})
_NO_TENSORS = (dtypes.TUPLE, dtypes.SCALAR)
# The inputs that hold no data of the op's own type, and what they may be.
_OTHER_INPUTS: dict[str, tuple[slice, Collection[str]]] = {
    "where": (slice(1), {"bool"}),
    "gather": (slice(1, 2), dtypes.INTEGERS),
    "index": (slice(1, None), _IDS),
    "embedding": (slice(1, 2), _IDS),
    "embedding_bag": (slice(1, 2), _IDS),
    "ragged_embedding_bag": (slice(1, 3), _IDS),
    "attention": (slice(3, None), dtypes.FLOATS | {"bool"}),
    "dequantize": (slice(1), int8.BYTES),
    "dequantize_rows": (slice(1), {"int8"}),
}
_FREE_ATTRS = {
    "slice": ("start", "stop", "step"),
    "select": ("index",),
    "full": ("value",),
    "arange": ("start", "step"),
    "pad": ("before", "after", "value"),
    "group_norm": ("groups",),
    "attention": ("scale",),
}


class Inconsistent(Exception):
    """The message names the node and the cause."""


def check_structure(graph: Graph, free: Collection[str]) -> None:
    """`free` names the inputs' free dimensions."""
    for node in graph.inputs:
        if node.dtype in _NO_TENSORS:
            raise Inconsistent(f"the input {node.name!r} is no tensor")
    known = set(free)
    for node in every_node(graph):
        sizes = list(dims.dims_in([node.shape, dict(node.attrs)]))
        if "." in node.op or node.op == "getitem" or node._fusion:
            known.update(size.text for size in sizes if _FROM_DATA.fullmatch(size.text))
        unknown = [name for size in sizes for name in size.names if name not in known]
        if why := f"nothing gives the size {unknown[0]}" if unknown else _fault(node):
            raise Inconsistent(f"node {node.name!r} ({node.op}): {why}")


def _fault(node: Node) -> str | None:
    if node._fusion:
        return _fault_of_fused(node)
    if "." in node.op:
        return None  # torch checks its arguments, and the next segment its result
    if (row := OPS.get(node.op)) is None:
        return "this release has no such op"
    if set(node.attrs) != set(row.attrs):
        return f"it takes the attributes {list(row.attrs)}, not {list(node.attrs)}"
    if not row.takes(len(node.inputs)) or (row.kind == "source") == bool(node.inputs):
        return f"it cannot take {len(node.inputs)} inputs"
    for name, value in node.attrs.items():
        may_vary = row.kind == "elementwise" or name in _FREE_ATTRS.get(node.op, ())
        if not may_vary and any(dims.dims_in(value)):
            return f"its {name} cannot depend on a free size"
    if node.op == "getitem":
        whole, index = node.inputs[0], node.attrs["index"]
        if whole.dtype != dtypes.TUPLE or type(index) is not int or index < 0:
            return f"{whole.name} has no part {index!r}"
        parts = whole.subgraph.outputs[index : index + 1] if whole.subgraph else [node]
        return None if [x.dtype for x in parts] == [node.dtype] else "it is not that part's dtype"
    if not _dtypes_fit(node):
        return f"it cannot make {node.dtype} of {', '.join(x.dtype for x in node.inputs)}"
    return _fault_of_code(node) if node.op in ("quantize", "dequantize") else None


def _fault_of_code(node: Node) -> str | None:
    dtype = (node if node.op == "quantize" else node.inputs[0]).dtype
    scale, zero_point, limits = node.attrs["scale"], node.attrs["zero_point"], np.iinfo(dtype)
    if type(zero_point) is not int or not limits.min <= zero_point <= limits.max:
        return f"its zero point is no {dtype}: {zero_point!r}"
    is_scale = isinstance(scale, Real) and _LEAST_SCALE <= float(scale) <= _LARGEST_SCALE
    return None if is_scale else f"its scale cannot be {scale!r}"


def _fault_of_fused(node: Node) -> str | None:
    if node.op in OPS:
        return "a fused node has the name of a plain op"
    assert node.subgraph is not None
    results = [x.dtype for x in node.subgraph.outputs]
    if not results or node.dtype != (dtypes.TUPLE if results[1:] else results[0]):
        return f"it is {node.dtype}, and its subgraph gives {results}"
    for inner in inner_graphs(node):
        if [x.dtype for x in inner.inputs] != [x.dtype for x in node.inputs]:
            return "its inputs are not those of the graph in it"
        if [x.dtype for x in inner.outputs] != results:
            return "its body and its subgraph give different results"
    return None


def _dtypes_fit(node: Node) -> bool:
    types = [x.dtype for x in node.inputs]
    if any(dtype in _NO_TENSORS for dtype in (node.dtype, *types)):
        return False
    places, allowed = _OTHER_INPUTS.get(node.op, (slice(0), ()))
    if not all(dtype in allowed for dtype in types[places]):
        return False
    del types[places]
    if node.op in ("cast", "amp_cast"):
        return True
    if node.op in INT8_OPS:
        results = int8.BYTES if node.op == "quantize" else {"float32"}
        return node.dtype in results and set(types) <= {"float32"}
    if node.op in COMPARISONS and node.dtype != "bool":
        return False
    if node.op in ("and", "or", "xor", "not") and node.dtype in dtypes.FLOATS:
        return False
    found = {*types} if node.op in COMPARISONS else {*types, node.dtype}
    # In mixed precision a number or a mask keeps float32, and a layer may write it.
    return len(found) == 1 or (found <= dtypes.FLOATS and node.kind != "view")


class ShapeCheck:
    """Called with the sizes of a call. What depends on any other size is left out."""

    def __init__(self, graph: Graph) -> None:
        # The layers of a deep model repeat, and one of a kind is enough.
        kinds: dict[str, Node] = {}
        self._equal: dict[tuple[dims.Shape, dims.Shape], Node] = {}
        for node in every_node(graph):
            if node._fusion or node.op == "getitem":
                pairs = ((a.shape, b.shape) for a, b in _same_values(node))
                self._equal |= {pair: node for pair in pairs if pair[0] != pair[1]}
            elif node.op in OPS:
                kinds[repr((node.op, node.attrs, node.shape, [x.shape for x in node.inputs]))] = (
                    node
                )
        self._nodes = [(node, _names(node)) for node in kinds.values()]

    def __call__(self, sizes: Mapping[str, int]) -> None:
        try:
            for node, names in self._nodes:
                if names <= sizes.keys():
                    _check_shape(node, sizes)
            for pair, node in self._equal.items():  # noqa: B007 (the error names it)
                if all(name in sizes for size in dims.dims_in(pair) for name in size.names):
                    outer, inner = dims.evaluate(pair, sizes)
                    if outer != inner:
                        raise ValueError(f"{list(outer)} outside it is {list(inner)} inside")
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise Inconsistent(f"node {node.name!r} ({node.op}): {error}") from None


def _same_values(node: Node) -> Iterator[tuple[Node, Node]]:
    """Pairs of nodes that are one value, on the two sides of a fused node's boundary."""
    if node.op == "getitem":
        yield from ((node, x.outputs[node.attrs["index"]]) for x in inner_graphs(node.inputs[0]))
    for inner in inner_graphs(node):
        yield from zip(node.inputs, inner.inputs, strict=True)
        if node.dtype != dtypes.TUPLE:
            yield node, inner.outputs[0]


def _names(node: Node) -> set[str]:
    used = dims.dims_in([node.shape, dict(node.attrs), *(x.shape for x in node.inputs)])
    return {name for size in used for name in size.names}


def _check_shape(node: Node, sizes: Mapping[str, int]) -> None:
    shape, *inputs = (dims.evaluate(x.shape, sizes) for x in (node, *node.inputs))
    for each in (shape, *inputs):
        is_whole = all(type(size) is int and size >= 0 for size in each)
        if not is_whole or math.prod(size or 1 for size in each) > _MAX_ELEMENTS:
            raise ValueError(f"no tensor has the shape {list(each)}")
    attrs = dims.evaluate(node.attrs, sizes)
    found = result_shape(node.op, shape, inputs, attrs)
    for name in attrs.keys() & {"value", "min", "max"}:
        if attrs[name] is not None and not _holds(node, attrs[name]):
            raise ValueError(f"its {name} is no {node.dtype}: {attrs[name]}")
    if found != shape:
        raise ValueError(f"it gives the shape {list(found)}, not {list(shape)}")


def _holds(node: Node, number: Any) -> bool:
    """Whether the number can be converted to the node's dtype. A bound may lie beyond its range."""
    if node.dtype not in dtypes.INTEGERS:
        return isinstance(number, Real) or node.dtype.startswith("complex")
    limits = np.iinfo("int64" if node.op == "clamp" else node.dtype)
    return bool((limits.min or -limits.max) <= number <= limits.max)  # torch wraps a negative uint8
