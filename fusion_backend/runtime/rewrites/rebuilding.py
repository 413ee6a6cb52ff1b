"""Rebuilding a lowered graph with new nodes between the old ones, and its groups kept whole."""

import itertools
from collections.abc import Container, Iterable
from operator import attrgetter

from fusion_backend.graph import Graph, Node
from fusion_backend.runtime.groups import new_group


class Rebuilder:
    """A subclass says what each node reads and becomes. It may make nodes in any order.

    What it adds between the groups goes by `name` in the report.
    """

    def __init__(self, graph: Graph, name: str) -> None:
        self._graph, self._name = graph, name
        self._new = {node: node for node in graph.inputs}

    def value(self, node: Node) -> Node:
        """What stands for `node` in its own shape."""
        return self.new(node)

    def inputs_of(self, node: Node) -> list[Node]:
        return [self.value(x) for x in node.inputs]

    def rebuilt(self, node: Node, inputs: list[Node]) -> Node:
        return node.replace(inputs=tuple(inputs))

    def new(self, node: Node) -> Node:
        """What became of a node of the graph, or of one that was made on top of those."""
        for each in _missing([node], self._new):
            if each not in self._new:
                self._new[each] = self.rebuilt(each, self.inputs_of(each))
        return self._new.get(node, node)

    def run(self) -> Graph:
        graph = self._graph
        runs = [list(run) for _, run in itertools.groupby(graph.nodes, attrgetter("_group"))]
        steps = [(run[0], [self.new(node) for node in run]) for run in runs]
        outputs = [self.value(node) for node in graph.outputs]
        done = {node: node for node in graph.inputs}
        for origin, members in (*steps, (graph.nodes[-1], outputs)):
            # What was added for a group goes ahead of it, unless it reads one of its members.
            nodes, inside = _missing(members, done), set(members)
            for node in nodes:
                inside.update([node] if not inside.isdisjoint(node.inputs) else ())
            ahead = new_group(origin.replace(name=self._name))
            for node in sorted(nodes, key=inside.__contains__):
                stamp = node if node._group is not None else origin if node in inside else ahead
                done[node] = node.replace(
                    inputs=tuple(done.get(x, x) for x in node.inputs),
                    name=stamp.name,
                    module_path=stamp.module_path,
                    _group=stamp._group,
                )
        return Graph(graph.inputs, [done.get(node, node) for node in outputs])


def _missing(nodes: Iterable[Node], known: Container[Node]) -> list[Node]:
    """The nodes and what they read, as far as it is not known, in an order to compute in."""
    found, pending = set[Node](), list(nodes)
    while pending:
        if not ((node := pending.pop()) in found or node in known or node.is_constant):
            found.add(node)
            pending += node.inputs
    return sorted(found, key=attrgetter("_serial"))
