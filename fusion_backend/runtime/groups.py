"""Groups: which nodes of a lowered graph may share a kernel.

The nodes that one fused node opens into form a group, and any other node is a group of its own. So
what is fused is the patterns' decision. A node that a rewrite makes joins the group of the node
that it stands for, and takes that node's name and module path for the report.
"""

import itertools
from collections.abc import Callable

from fusion_backend.graph import Graph, Node
from fusion_backend.graph.inline import inline

_numbers = itertools.count()


def new_group(node: Node) -> Node:
    return node.replace(_group=next(_numbers))


def opened(graph: Graph, body: Callable[[Node], Graph | None]) -> Graph:
    """`graph` with `body(node)` in place of each node that has one, and each node in a group."""

    def numbered(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        return new_group(node.replace(inputs=inputs)) if node._group is None else None

    inputs = list(map(new_group, graph.inputs))  # which may be any nodes of a larger graph
    return inline(Graph(inputs, graph.replay(inputs, numbered)), body, rename=True)


def adopted(result: Node, origin: Node) -> Node:
    """`result`, with it and the new nodes that lead to it in the group of `origin`."""
    known, pending, seen = [], [result], set[Node]()
    while pending:
        if (node := pending.pop()) not in seen and not node.is_constant:
            seen.add(node)
            is_new = node._group is None
            known += [] if is_new else [node]
            pending += node.inputs if is_new else ()

    def adopt(node: Node, inputs: tuple[Node, ...]) -> Node:
        name, path, group = origin.name, origin.module_path, origin._group
        return node.replace(inputs=inputs, name=name, module_path=path, _group=group)

    return Graph(known, [result]).replay(known, adopt)[0]


def rewrite(graph: Graph, rule: Callable[[Node, tuple[Node, ...]], Node | None]) -> Graph:
    """`Graph.rewrite`, with what the rule makes in the group of the node that it replaces."""
    return graph.rewrite(lambda node, inputs: (new := rule(node, inputs)) and adopted(new, node))
