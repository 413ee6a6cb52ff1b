"""Replacing nodes by the graphs that they stand for."""

from collections.abc import Callable
from functools import partial

from fusion_backend.graph.graph import Graph
from fusion_backend.graph.node import Node


def inline(graph: Graph, expansion: Callable[[Node], Graph | None], *, rename: bool) -> Graph:
    """Put `expansion(node)` in place of each node that has one, and of such nodes inside it.

    With `rename`, each new node takes the name, module path and group of the one that it replaces.
    """
    return graph.rewrite(_Inliner(expansion, rename).expand)


def unfused(graph: Graph) -> Graph:
    """The graph with each fused node replaced by the nodes that it was made from."""
    return inline(graph, lambda node: node.subgraph, rename=False)


def with_bodies(graph: Graph) -> Graph:
    """The graph with each fused node replaced by its body."""
    return inline(graph, lambda node: node._fusion.body if node._fusion else None, rename=False)


class _Inliner:
    """A class, as a recursive closure is a reference cycle that would keep the weights alive."""

    def __init__(self, expansion: Callable[[Node], Graph | None], rename: bool) -> None:
        self._expansion, self._rename = expansion, rename
        self._results: dict[Node, list[Node]] = {}

    def expand(self, node: Node, inputs: tuple[Node, ...], outer: Node | None = None) -> Node:
        if node.op == "getitem" and inputs[0] in self._results:
            return self._results[inputs[0]][int(node.attrs["index"])]
        origin = outer or node
        if (inner := self._expansion(node)) is None:
            name, path, group = origin.name, origin.module_path, origin._group
            return node.replace(inputs=inputs, name=name, module_path=path, _group=group)
        parts = inner.replay(inputs, partial(self.expand, outer=origin if self._rename else None))
        if len(parts) == 1:
            return parts[0]
        bundle = node.replace(inputs=inputs)  # only its getitems read it, and they vanish
        self._results[bundle] = parts
        return bundle
