"""Making constants again from new values of named weights, in whole or for some rows."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from fusion_backend._util.decline import Decline, require
from fusion_backend.graph.graph import Graph
from fusion_backend.graph.node import Array, Formula, Node
from fusion_backend.graph.recipes import rowwise_sources
from fusion_backend.graph.weights import constants_of, origins, with_sources
from fusion_backend.ops import OPS, dtypes
from fusion_backend.ops.dims import Shape
from fusion_backend.ops.entry import with_axis

# The one output of a graph, for the values of its inputs.
Runner: TypeAlias = Callable[[Graph, Sequence[Array]], Array]


class Rows(NamedTuple):
    ids: Array  # each once
    values: Array


def _no_runner(graph: Graph, inputs: Sequence[Array]) -> Array:
    raise TypeError("a constant that was folded from nodes needs a runner")


def with_weights(graph: Graph, values: Mapping[str, Array], run: Runner = _no_runner) -> Graph:
    """`graph` with other values for some named weights, and all that came from them made again."""
    return Remaker(graph, values, {}, run, np.copy).graph()


class Remaker:
    """The constants of a graph under new `values` and new `rows`. No array is changed.

    A method declines, with a reason, what cannot be made from the weights that are at hand.
    """

    def __init__(
        self,
        graph: Graph,
        values: Mapping[str, Array],
        rows: Mapping[str, Rows],
        run: Runner,
        copy: Callable[[Array], Array],
    ) -> None:
        self._graph, self._values, self._rows = graph, values, rows
        self._run, self._copy = run, copy
        self._weights = origins(constants_of(graph))
        self._changes: dict[Node, frozenset[str]] = {}
        self._nodes: dict[Node, Node] = {}
        self._whole: dict[Hashable, Array] = {}
        self._partial: dict[Hashable, Array | None] = {}

    def graph(self) -> Graph:
        return self._remade(self._graph)

    def changes(self, node: Node) -> frozenset[str]:
        """The names of the updated weights behind a constant."""
        if node._recipe is None:
            is_updated = node.name in self._values or node.name in self._rows
            return frozenset([node.name] if is_updated else [])
        if node not in self._changes:
            self._changes[node] = frozenset().union(*map(self.changes, node._recipe.sources))
        return self._changes[node]

    def rows(self, node: Node) -> Rows | None:
        """The rows of a constant that change, if it follows one updated table row by row."""
        name, *others = self.changes(node)
        if others or name not in self._rows:
            return None
        if node._recipe is None:
            return self._rows[name]
        ids = self._rows[name].ids
        if (key := identity(node)) not in self._partial:
            self._partial[key] = self._compute_rows(node, ids)
        return None if (values := self._partial[key]) is None else Rows(ids, values)

    def _remade(self, graph: Graph) -> Graph:
        outputs = graph.replay(graph.inputs, self._node)
        return Graph(graph.inputs, map(self._operand, outputs))

    def _node(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        if fusion := node._fusion:
            subgraph = self._remade(fusion.subgraph)
            body = subgraph if fusion.body is fusion.subgraph else self._remade(fusion.body)
            fusion = dataclasses.replace(fusion, subgraph=subgraph, body=body)
        return node.replace(inputs=tuple(map(self._operand, inputs)), _fusion=fusion)

    def _operand(self, node: Node) -> Node:
        return self._constant(node, is_operand=True) if node.is_constant else node

    def _constant(self, node: Node, is_operand: bool = False) -> Node:
        """What was held is held again, and what was let go is let go."""
        if not self.changes(node):
            return node
        if node not in self._nodes:
            is_held = node._data is not None or (is_operand and node._recipe is None)
            data = self._value(node) if is_held else None
            self._nodes[node] = with_sources(node, self._constant).replace(_data=data)
        return self._nodes[node]

    def _value(self, node: Node) -> Array:
        if node._data is not None and not self.changes(node):
            return node.value
        if (key := identity(node)) not in self._whole:
            self._whole[key] = self._compute(node)
        return self._whole[key]

    def _compute(self, node: Node) -> Array:
        if node._recipe is None:
            if node.name in self._values:
                return dtypes.encoded(self._values[node.name], node.dtype)
            node = self._weights[node.name]
            require(
                node._data is not None,
                f"the model keeps only what it made of {node.name!r}, so give all of that too",
            )
            if node.name not in self._rows:
                return node.value
        if node._data is not None and (rows := self.rows(node)):
            patched = self._copy(node.value)
            patched[rows.ids] = rows.values
            return patched
        assert node._recipe is not None
        arrays = [self._value(x) for x in node._recipe.sources]
        return self._apply(node._recipe.function, arrays, node.dtype, node.shape)

    def _compute_rows(self, node: Node, ids: Array) -> Array | None:
        assert node._recipe is not None
        function, sources = node._recipe.function, node._recipe.sources
        is_cut = [bool(self.changes(x)) for x in sources]
        if isinstance(function, Formula):
            try:
                function = Formula(_for_rows(function.graph, is_cut, len(ids)))
            except Decline:
                return None
        elif any(is_cut[(count := rowwise_sources(function)) :]):
            return None
        else:
            is_cut = [place < count for place in range(len(sources))]

        arrays = []
        for source, cut in zip(sources, is_cut, strict=True):
            if not self.changes(source):
                arrays.append(self._value(source)[ids] if cut else self._value(source))
            elif rows := self.rows(source):
                arrays.append(rows.values)
            else:
                return None
        return self._apply(function, arrays, node.dtype, with_axis(node.shape, 0, len(ids)))

    def _apply(
        self,
        function: Callable[..., Array] | Formula,
        arrays: Sequence[Array],
        dtype: str,
        shape: Shape,
    ) -> Array:
        with np.errstate(all="ignore"):
            if isinstance(function, Formula):
                result = self._run(function.graph, arrays)
            else:
                result = function(*arrays)
        require(result.shape == shape, f"a recipe gives {list(result.shape)}, not {list(shape)}")
        return dtypes.encoded(result, dtype)


def identity(node: Node) -> Hashable:
    """What is equal for the copies of one constant that different recipes keep."""
    if node._recipe is None:
        return node.name or node
    return node._recipe.function, node.dtype, *map(identity, node._recipe.sources)


def _for_rows(graph: Graph, is_cut: Sequence[bool], count: int) -> Graph:
    """The graph for `count` rows of some inputs. Declines unless it gives those of its output."""
    axes = {x: 0 for x, cut in zip(graph.inputs, is_cut, strict=True) if cut}
    for node in graph.nodes:
        if any(x in axes for x in node.inputs):
            axes[node] = _row_axis(node, axes)
    require(axes.get(graph.outputs[0]) == 0, "its rows are on another axis")

    def resized(node: Node, inputs: tuple[Node, ...] = ()) -> Node:
        shape = with_axis(node.shape, axes[node], count) if node in axes else node.shape
        return node.replace(inputs=inputs, shape=shape)

    inputs = list(map(resized, graph.inputs))
    return Graph(inputs, graph.replay(inputs, resized))


def _row_axis(node: Node, axes: Mapping[Node, int]) -> int:
    require(node.op in OPS and node.shape, "nothing is known of its rows")
    rule, inputs = OPS[node.op].axis, list(enumerate(node.inputs))
    carried = {(rule(node, place, axes[x]), x.shape[axes[x]]) for place, x in inputs if x in axes}
    (axis, size), *others = carried
    if axis is None or others or node.shape[axis] != size:
        raise Decline("it works across the rows")
    for place, x in inputs:
        long_axes = (index for index, length in enumerate(x.shape) if length != 1)
        meets_rows = x not in axes and any(rule(node, place, a) == axis for a in long_axes)
        require(not meets_rows, "it has another value for each row")
    return axis
