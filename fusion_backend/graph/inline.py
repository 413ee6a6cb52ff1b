"""Replacing nodes by the graphs that they stand for."""

from collections.abc import Callable

from fusion_backend.graph.graph import Graph
from fusion_backend.graph.node import Node


def inline(graph: Graph, expansion: Callable[[Node], Graph | None], *, rename: bool) -> Graph:
    """Put `expansion(node)` in place of each node that has one, and of such nodes inside it.

    With `rename`, the new nodes all take the name and module path of the one that they replace.
    """
    results: dict[Node, list[Node]] = {}

    def expand(node: Node, inputs: tuple[Node, ...], outer: Node | None = None) -> Node:
        if node.op == "getitem" and inputs[0] in results:
            return results[inputs[0]][int(node.attrs["index"])]
        origin = outer or node
        if (inner := expansion(node)) is None:
            return node.replace(inputs=inputs, name=origin.name, module_path=origin.module_path)
        parts = inner.replay(inputs, lambda n, i: expand(n, i, origin if rename else None))
        if len(parts) == 1:
            return parts[0]
        bundle = node.replace(inputs=inputs)  # only its getitems read it, and they vanish
        results[bundle] = parts
        return bundle

    return graph.rewrite(expand)
