"""Where constants come from.

A named weight is a constant with a name and no recipe. Every constant that is made from one, by
folding, merging, packing or quantizing, has a `Recipe`, so it can be made again from other values.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from fusion_backend.graph.graph import Graph
from fusion_backend.graph.node import Array, Node, Recipe
from fusion_backend.ops import dtypes


def computed(
    function: Callable[..., Array],
    *sources: Node,
    dtype: str | None = None,
    name: str | None = None,
    note: str = "",
    value: Array | None = None,
) -> Node:
    """Like `derived`, but computed now and held. `value` is the result, if that is at hand."""
    if value is None:
        with np.errstate(all="ignore"):
            value = function(*(source.value for source in sources))
    array = dtypes.encoded(value, dtype or value.dtype.name)
    name, recipe = sources[0].name if name is None else name, Recipe(function, sources, note)
    return Node(
        "constant", (), {}, array.dtype.name, array.shape, name, _data=array, _recipe=recipe
    )


def without_sources(node: Node) -> Node:
    """The same constant, whose recipe names the matrices that it came from, and holds only vectors.

    To make it again then takes new values for all of those.
    """

    def released(source: Node) -> Node:
        is_kept = sum(size != 1 for size in source.shape) <= 1
        return _with_sources(source if is_kept else source.replace(_data=None), released)

    return _with_sources(node, released)


def _with_sources(node: Node, change: Callable[[Node], Node]) -> Node:
    if (recipe := node._recipe) is None:
        return node
    sources = tuple(map(change, recipe.sources))
    return node.replace(_recipe=dataclasses.replace(recipe, sources=sources))


def origins(constants: Iterable[Node]) -> dict[str, Node]:
    """The named weights that these constants are, or were made from."""
    found, pending = {}, list(constants)
    while pending:
        node = pending.pop()
        if node._recipe:
            pending += node._recipe.sources
        elif node.name:
            found[node.name] = node
    return found


def constants_of(graph: Graph) -> list[Node]:
    """The graph's constants, including those in the subgraphs and bodies of its fused nodes."""
    found = [x for node in graph.nodes for x in node.inputs if x.is_constant]
    for fusion in (node._fusion for node in graph.nodes if node._fusion):
        found += [*constants_of(fusion.subgraph), *constants_of(fusion.body)]
    return list(dict.fromkeys([*found, *(x for x in graph.outputs if x.is_constant)]))


def with_weights(graph: Graph, values: Mapping[str, Array]) -> Graph:
    """`graph` with other values for some named weights, and all that came from them made again."""
    return _Replacement(values).graph(graph)


class _Replacement:
    def __init__(self, values: Mapping[str, Array]) -> None:
        self._values = values
        self._made: dict[Node, Node] = {}

    def graph(self, graph: Graph) -> Graph:
        outputs = graph.replay(graph.inputs, self._node)
        return Graph(graph.inputs, [self._constant(x) if x.is_constant else x for x in outputs])

    def _node(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        inputs = tuple(self._constant(x) if x.is_constant else x for x in inputs)
        if fusion := node._fusion:
            subgraph = self.graph(fusion.subgraph)
            body = subgraph if fusion.body is fusion.subgraph else self.graph(fusion.body)
            fusion = dataclasses.replace(fusion, subgraph=subgraph, body=body)
        return node.replace(inputs=inputs, _fusion=fusion)

    def _constant(self, node: Node) -> Node:
        if node not in self._made:
            self._made[node] = self._make(node) if origins([node]).keys() & self._values else node
        return self._made[node]

    def _make(self, node: Node) -> Node:
        if node._recipe is None:
            return node.replace(_data=dtypes.encoded(self._values[node.name], node.dtype))
        new = _with_sources(node.replace(_data=None), self._constant)
        if node._data is None:
            return new
        new = new.replace(_data=new.value)
        is_released = any(x._data is None for x in origins([node]).values())
        return without_sources(new) if is_released else new
