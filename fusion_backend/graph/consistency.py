"""The graph verifier, which checks each node against its entry in the op table.

A graph from a file is checked when it is loaded, and a lowered one after each rewrite in the tests.
Sizes are arbitrary arithmetic, so shapes are checked again on numbers, whenever a plan is made.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from fusion_backend.graph.build import result_dtype
from fusion_backend.graph.graph import Graph, every_node, inner_graphs
from fusion_backend.graph.node import Node
from fusion_backend.ops import ALL_OPS, COUNTERS, OPS, Op, dims, dtypes
from fusion_backend.ops.entry import DTYPES, WHOLE, alike, check

_MAX_ELEMENTS = 1 << 48
_NO_TENSORS = (dtypes.TUPLE, dtypes.SCALAR)


class Inconsistent(Exception):
    """The message names the node and the cause."""


def check_structure(graph: Graph, free: Collection[str], ops: Mapping[str, Op] = OPS) -> None:
    """`free` names the inputs' free dimensions."""
    for node in graph.inputs:
        if node.dtype in _NO_TENSORS:
            raise Inconsistent(f"the input {node.name!r} is not a tensor")
    known = set(free)
    for node in every_node(graph):
        names = dims.names_in([node.shape, node.attrs])
        if node.op == "nonzero" and not any(map(dims.is_from_data, node.shape[:1])):
            raise Inconsistent(f"node {node.name!r} (nonzero): its count needs a name of its own")
        if "." in node.op or node.op in ("getitem", *COUNTERS) or node._fusion:
            known.update(name for name in names if dims.is_from_data(dims.Dim(name)))
        unknown = sorted(names - known)
        if why := f"nothing gives the size {unknown[0]}" if unknown else _fault(node, ops):
            raise Inconsistent(f"node {node.name!r} ({node.op}): {why}")


def _fault(node: Node, ops: Mapping[str, Op]) -> str | None:
    if node._fusion:
        return _fault_of_fused(node)
    if "." in node.op:
        return None  # torch checks its arguments, and the next segment its result
    if (entry := ops.get(node.op)) is None:
        return "this release has no such op"
    if set(node.attrs) != set(entry.attrs):
        return f"it takes the attributes {list(entry.attrs)}, not {list(node.attrs)}"
    if not entry.takes(len(node.inputs)):
        return f"it cannot take {len(node.inputs)} inputs"
    for name, value in node.attrs.items():
        if dims.names_in(value) and not entry.attrs[name].may_be_free:
            return f"its {name} cannot depend on a free size"
        if not entry.attrs[name].accepts(value):
            return f"its {name} cannot be {value!r}"
    if node.op == "getitem":
        return _fault_of_part(node)
    if not _dtypes_fit(node, entry):
        return f"it cannot make {node.dtype} of {', '.join(x.dtype for x in node.inputs)}"
    if "zero_point" in node.attrs:
        limits = np.iinfo((node if node.op == "quantize" else node.inputs[0]).dtype)
        if not limits.min <= node.attrs["zero_point"] <= limits.max:
            return f"its zero point does not fit {limits.dtype}: {node.attrs['zero_point']!r}"
    return None


def _fault_of_part(node: Node) -> str | None:
    whole, index = node.inputs[0], node.attrs["index"]
    if whole.dtype != dtypes.TUPLE or index < 0:
        return f"{whole.name} has no part {index!r}"
    if whole.subgraph:
        types = [x.dtype for x in whole.subgraph.outputs]
    elif whole.op in ALL_OPS:
        count = len(ALL_OPS[whole.op].results)
        types = [result_dtype(whole.op, whole.inputs, i) for i in range(count)]
    else:
        return None
    return None if types[index : index + 1] == [node.dtype] else "it is not that part's dtype"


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


def _dtypes_fit(node: Node, entry: Op) -> bool:
    values = [(x.dtype, entry.input_at(position).dtype) for position, x in enumerate(node.inputs)]
    if len(entry.results) == 1:
        values.append((node.dtype, entry.results[0]))
    elif node.dtype != dtypes.TUPLE:
        return False
    if any(
        dtype in _NO_TENSORS or dtype not in DTYPES.get(kind, [dtype]) for dtype, kind in values
    ):
        return False
    own = {dtype for dtype, kind in values if not kind}
    if "bitwise" in entry.traits and own & dtypes.FLOATS:
        return False
    # In mixed precision a number or a mask keeps float32, and a layer may write it.
    return len(own) <= 1 or (own <= dtypes.FLOATS and node.kind != "view")


class ShapeCheck:
    """Checks shapes at the sizes of a call, and skips those that depend on other sizes.

    Given a Dim for each name, it finds what is wrong at every size.
    """

    def __init__(self, graph: Graph) -> None:
        # The layers of a deep model repeat, and one of a kind is enough.
        kinds: dict[str, Node] = {}
        self._equal: dict[tuple[dims.Shape, dims.Shape], Node] = {}
        for node in every_node(graph):
            if node._fusion or node.op == "getitem":
                pairs = ((a.shape, b.shape) for a, b in _same_values(node))
                self._equal |= {pair: node for pair in pairs if pair[0] != pair[1]}
            if (op := _producer(node)).op in ALL_OPS and node.dtype != dtypes.TUPLE:
                kinds[repr((op.op, node.attrs, _sizes_of(node)))] = node
        self._nodes = [(node, dims.names_in(_sizes_of(node))) for node in kinds.values()]

    def __call__(self, sizes: Mapping[str, Any]) -> None:
        try:
            for node, names in self._nodes:
                if names <= sizes.keys():
                    _check_shape(node, sizes)
            for pair, node in self._equal.items():  # noqa: B007 (the error names it)
                if dims.names_in(pair) <= sizes.keys():
                    outer, inner = dims.evaluate(pair, sizes)
                    check(alike(outer, inner), "{} outside it is {} inside", outer, inner)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise Inconsistent(f"node {node.name!r} ({node.op}): {error}") from None


def _producer(node: Node) -> Node:
    """The node whose op gives the value."""
    return node.inputs[0] if node.op == "getitem" else node


def _sizes_of(node: Node) -> list[Any]:
    return [node.shape, _producer(node).attrs, *(x.shape for x in _producer(node).inputs)]


def _same_values(node: Node) -> Iterator[tuple[Node, Node]]:
    """Pairs of nodes that are one value, on the two sides of a fused node's boundary."""
    if node.op == "getitem":
        yield from ((node, x.outputs[node.attrs["index"]]) for x in inner_graphs(node.inputs[0]))
    for inner in inner_graphs(node):
        yield from zip(node.inputs, inner.inputs, strict=True)
        if node.dtype != dtypes.TUPLE:
            yield node, inner.outputs[0]


def _check_shape(node: Node, sizes: Mapping[str, Any]) -> None:
    entry = ALL_OPS[_producer(node).op]
    shape, attrs, *inputs = dims.evaluate(_sizes_of(node), sizes)
    for each in (shape, *inputs):
        is_whole = all(WHOLE.accepts(size) and dims.at_most(0, size) for size in each)
        is_small = is_whole and dims.at_most(math.prod(x or 1 for x in each), _MAX_ELEMENTS)
        check(is_small, "no tensor has the shape {}", each)
    for name, value in attrs.items():
        check(entry.attrs[name].accepts(value), "its {} cannot be {!r}", name, value)
        if name in ("value", "min", "max") and not isinstance(value, dims.Dim | None):
            check(_holds(node, value), "its {} does not fit {}: {}", name, node.dtype, value)
    found = entry.shape(shape, *inputs, **attrs)
    found = found[node.attrs["index"]] if node.op == "getitem" else found
    check(alike(found, shape), "it gives the shape {}, not {}", found, shape)


def _holds(node: Node, number: Any) -> bool:
    """Whether the number can be converted to the node's dtype. A bound may lie beyond its range."""
    if node.dtype not in dtypes.INTEGERS:
        return isinstance(number, Real) or node.dtype.startswith("complex")
    limits = np.iinfo("int64" if node.op == "clamp" else node.dtype)
    return bool((limits.min or -limits.max) <= number <= limits.max)  # torch wraps a negative uint8
