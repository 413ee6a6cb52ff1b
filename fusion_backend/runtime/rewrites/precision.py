"""Nodes in float16 and bfloat16, as float32 arithmetic with the roundings written out.

A low node computes in float32 and rounds its result once; inside a fused node, nothing is rounded
between a layer and its post-ops. Where the CPU has kernels for the type, a rounded value is stored
in it and layers read it so. Elsewhere it is emulated: the same value, stored in float32.
"""

from collections.abc import Collection

import numpy as np

from fusion_backend.graph import Graph, Node, dtypes
from fusion_backend.graph.build import apply
from fusion_backend.graph.node import Recipe
from fusion_backend.ops import MOVERS
from fusion_backend.runtime.groups import adopted
from fusion_backend.runtime.rewrites import matrix_units

_FULL = "float32"
_CASTS = ("cast", "amp_cast")
_ANY_DTYPE = "reshape expand permute slice select concat stack index gather".split()
_READ_LOW = ("linear", "conv", "conv_transpose")  # their first input


def write_out_roundings(graph: Graph, with_kernels: Collection[str]) -> Graph:
    """`with_kernels` has the low dtypes that this CPU computes in, and "amx" if it has that."""
    values = (x for node in graph.nodes for x in (node, *node.inputs))
    if not any(x.dtype in dtypes.LOW_FLOATS for x in values):
        return graph
    return _Widening(graph, with_kernels).run()


class _Widening:
    def __init__(self, graph: Graph, with_kernels: Collection[str]) -> None:
        self._graph, self._with_kernels = graph, with_kernels
        self._stored: dict[Node, Node] = {}  # each old node's value, rounded, in either type
        self._unrounded: dict[Node, Node] = {}
        self._converted: dict[tuple[Node, str, int | None], Node] = {}

    def run(self) -> Graph:
        for node in self._graph.nodes:
            self._stored[node] = self._compute(node)
        outputs = [self._as(x, x.dtype, x) for x in self._graph.outputs]
        return Graph(self._graph.inputs, outputs)

    def _compute(self, node: Node) -> Node:
        stored = [self._stored.get(x, x) for x in node.inputs]
        runs_as_it_is = "." in node.op or node.op == "getitem" or node.subgraph
        if runs_as_it_is or node.dtype == dtypes.TUPLE:
            return node.replace(inputs=tuple(self._as(x, x.dtype, node) for x in node.inputs))
        source = node.inputs[0] if node.op in ("reshape", "permute") else None
        if source and source in self._unrounded and source._group == node._group:
            # A layer that was rearranged for its shared values gives its result through a view.
            self._unrounded[node] = node.replace(inputs=(self._unrounded[source],), dtype=_FULL)
        if node.op in _ANY_DTYPE and all(
            x.dtype == y.dtype for x, y in zip(stored, node.inputs, strict=True)
        ):
            return node.replace(inputs=tuple(stored))

        if {"amx", "bfloat16"} <= {*self._with_kernels} and matrix_units.can_open(node):
            low = (self._as(x, x.dtype, node) for x in node.inputs)
            self._unrounded[node] = adopted(matrix_units.opened(node, *low), node)
            return self._rounded(self._unrounded[node], node)

        inputs = tuple(self._operand(node, index) for index in range(len(node.inputs)))
        is_low = node.dtype in dtypes.LOW_FLOATS
        if node.op in _CASTS:
            if is_low:
                return self._rounded(inputs[0], node)
            return _cast(inputs[0], node.dtype, node)
        new = node.replace(inputs=inputs, dtype=_FULL if is_low else node.dtype)
        if not is_low or node.op in MOVERS - {"pad"}:
            return new
        self._unrounded[node] = new
        return self._rounded(new, node)

    def _operand(self, reader: Node, index: int) -> Node:
        source = reader.inputs[index]
        if source.dtype not in dtypes.LOW_FLOATS:
            return self._stored.get(source, source)
        # A cast of the model's own sees the rounding, as it does in eager.
        is_post_op = reader.op == "amp_cast" or (
            reader.kind == "elementwise" and reader.op != "cast"
        )
        keeps_float = reader.dtype in dtypes.FLOATS
        if (
            source in self._unrounded
            and source._group == reader._group
            and is_post_op
            and keeps_float
        ):
            return self._unrounded[source]
        is_product = reader.op == "matmul" and matrix_units.is_large_product(*reader.inputs)
        has_kernel = is_product or (index == 0 and reader.op in _READ_LOW)
        reads_low = has_kernel and source.dtype in self._with_kernels
        return self._as(source, source.dtype if reads_low else _FULL, reader)

    def _rounded(self, value: Node, node: Node) -> Node:
        low = _cast(value, node.dtype, node)
        return low if node.dtype in self._with_kernels else _cast(low, _FULL, node)

    def _as(self, node: Node, dtype: str, reader: Node) -> Node:
        """The rounded value in `dtype`. A conversion is the reader's, and so may join its pass."""
        value = self._stored.get(node, node)
        if value.dtype == dtype:
            return value
        key = (value, dtype, None if value.is_constant else reader._group)
        if key not in self._converted:
            if value.is_constant:
                recipe = Recipe(np.asarray, (value,), value._recipe.note if value._recipe else "")
                self._converted[key] = value.replace(dtype=dtype, _data=None, _recipe=recipe)
            elif value.op == "cast" and value.inputs[0].dtype == dtype in dtypes.LOW_FLOATS:
                self._converted[key] = value.inputs[0]
            else:
                self._converted[key] = _cast(value, dtype, reader)
        return self._converted[key]


def _cast(value: Node, dtype: str, origin: Node) -> Node:
    if value.dtype == dtype:
        return value
    return adopted(apply("cast", value, dtype=dtype), origin)
