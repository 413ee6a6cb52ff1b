"""A run of elementwise ops of one shape, as one pass over memory."""

from collections.abc import Sequence

from fusion_backend.plugin import (
    FusedOp,
    Graph,
    Node,
    SubgraphProperty,
    SubgraphSelector,
    require,
)
from fusion_patterns.activations import name_activations


class Elementwise(SubgraphProperty):
    name = "elementwise"

    def create_selector(self) -> SubgraphSelector:
        return _RunSelector()

    def create_node(self, subgraph: Graph) -> FusedOp:
        body = name_activations(subgraph)
        return FusedOp("sg_elementwise", {"ops": tuple(node.op for node in body.nodes)}, body=body)


class _RunSelector(SubgraphSelector):
    def select(self, node: Node) -> bool:
        return self._is_inner(node)

    def select_input(self, node: Node, producer: Node) -> bool:
        return self._is_inner(producer)

    def select_output(self, node: Node, consumer: Node) -> bool:
        return self._is_inner(node)

    def filter(self, nodes: Sequence[Node]) -> Sequence[Node]:
        require(len(nodes) > 1, "its readers are fused already")
        return nodes

    def _is_inner(self, node: Node) -> bool:
        """Whether the value need never be stored: all who read it can do so as it is made."""
        if not _is_pointwise(node) or self.graph.is_output(node):
            return False
        return all(_is_pointwise(x) and x.shape == node.shape for x in self.graph.readers(node))


def _is_pointwise(node: Node) -> bool:
    return node.kind == "elementwise" and (node.op == "cast" or node.inputs[-1].dtype != "float64")
