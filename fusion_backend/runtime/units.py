"""Units: the nodes that are lowered together. Each group is tiled into one or more of them."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from fusion_backend.graph import Graph, Node, dtypes
from fusion_backend.graph.table_rows import DENSE_LOOKUPS
from fusion_backend.ops import ATTENTIONS, LAYERS

TAKE_POST_OPS = LAYERS - ATTENTIONS
_AROUND_LOOKUPS = DENSE_LOOKUPS | {"cast", "add", "sum", "mean", "concat", "stack", "quantize"}
_MAX_ELEMENTWISE = 48  # each value of a pass takes a block of the first-level cache


@dataclass(frozen=True, eq=False)
class Unit:
    """One of these, or else a single node:

    - a layer, and then elementwise nodes of its shape;
    - elementwise nodes of one shape;
    - an `add`, and the layer norm or RMS norm of it;
    - an op that has several results, and the `getitem` of each;
    - lookups, with the views, casts, sums and concats around them, and a `quantize` after.

    Only the last two kinds have more than one output.
    """

    lead: Node  # the node whose op chooses the lowering
    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]  # what it reads from outside, constants too
    outputs: tuple[Node, ...]

    @property
    def result(self) -> Node:
        return self.nodes[-1]


def find_units(graph: Graph, alone: Collection[Node]) -> Iterator[Unit]:
    """The graph's units, in an order to run them in. The nodes in `alone` join no other."""
    nodes = [node for node in graph.nodes if node.op != "getitem" or node in alone]
    for _, run in itertools.groupby(nodes, lambda node: node if node in alone else node._group):
        nodes = list(run)
        front = list(itertools.takewhile(_belongs_with_lookups, nodes))
        if lookup := next((node for node in front if node.op in DENSE_LOOKUPS), None):
            yield _unit(graph, lookup, front)
            nodes = nodes[len(front) :]
        for unit in _tile(graph, nodes):
            has_parts = unit.lead.dtype == dtypes.TUPLE and unit.lead not in alone
            yield (
                _unit(graph, unit.lead, [unit.lead, *graph.readers(unit.lead)])
                if has_parts
                else unit
            )


def _belongs_with_lookups(node: Node) -> bool:
    return node.kind == "view" or node.op in _AROUND_LOOKUPS


def _tile(graph: Graph, nodes: Sequence[Node]) -> list[Unit]:
    """From the last node back, each that is still free takes in all the producers that it can."""
    free, units = dict.fromkeys(nodes), []
    position = {node: index for index, node in enumerate(nodes)}
    while free:
        root, _ = free.popitem()
        lead, members, pending = root, {root}, list(root.inputs)
        while pending:
            node = pending.pop()
            if node not in free or node.shape != root.shape or graph.is_output(node):
                continue
            if not members.issuperset(graph.readers(node)):
                continue
            if lead is not root and node in lead.inputs:  # the layer runs first
                continue
            if root.kind == "elementwise" and node.kind == "elementwise":
                if len(members) == _MAX_ELEMENTWISE:
                    continue
                pending += node.inputs
            elif root.kind == "elementwise" and node.op in TAKE_POST_OPS and lead is root:
                lead = node
            elif not _is_residual(node, root):
                continue
            members.add(node)
            del free[node]
        ordered = sorted(members, key=lambda n: (n is not lead or lead is root, position[n]))
        units.append(_unit(graph, lead, ordered))
    return units[::-1]


def _is_residual(node: Node, root: Node) -> bool:
    is_norm = root.op in ("layer_norm", "rms_norm")
    return is_norm and node.op == "add" and root.inputs.count(node) == 1 and node is root.inputs[0]


def _unit(graph: Graph, lead: Node, nodes: Sequence[Node]) -> Unit:
    inside = set(nodes)
    reads = dict.fromkeys(source for node in nodes for source in node.inputs)
    outputs = (n for n in nodes if not graph.stays_inside(n, inside))
    return Unit(lead, tuple(nodes), tuple(n for n in reads if n not in inside), tuple(outputs))
