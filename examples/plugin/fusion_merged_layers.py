"""Two linear layers with nothing between them, as one.

    (x @ A.T + a) @ B.T + b = x @ (B @ A).T + (a @ B.T + b)

It rounds in another order than the model does, so it has a backend of its own, to be asked for.
"""

from collections.abc import Sequence

import numpy as np

from fusion_backend.plugin import (
    FusedOp,
    Graph,
    Node,
    SubgraphProperty,
    SubgraphSelector,
    apply,
    constant,
    register_backend,
    require,
)


def register() -> None:
    """The entry point. It is called once, when a backend is first looked up."""
    register_backend("MERGE_LAYERS", [MergedLayers()])


class MergedLayers(SubgraphProperty):
    name = "merged_layers"

    def create_selector(self) -> SubgraphSelector:
        return _Pair()

    def create_node(self, subgraph: Graph) -> FusedOp:
        first, second = subgraph.nodes
        outer = second.input("weight").value.astype(np.float64)
        weight = constant(outer @ first.input("weight").value, second.dtype)
        bias = constant(outer @ _bias(first) + _bias(second), second.dtype)
        merged = apply("linear", first.input("input"), weight, bias, shape=second.shape)
        return FusedOp("sg_merged_layers", body=Graph(subgraph.inputs, [merged]))


class _Pair(SubgraphSelector):
    """The seed is the second layer, and it takes in the first."""

    def select(self, node: Node) -> bool:
        if node.op != "linear" or (first := node.input("input")).op != "linear":
            return False
        weights = (*first.inputs[1:], *node.inputs[1:])
        require(all(x.is_constant for x in weights), "a weight is computed at run time")
        require(self.graph.is_private(first), f"the result of {first.name} is needed elsewhere")
        inner, outer = first.input("weight").value, node.input("weight").value
        merged_size = outer.shape[0] * inner.shape[1]
        require(merged_size < inner.size + outer.size, "one layer would be more work than the two")
        self._seed = node
        return True

    def select_input(self, node: Node, producer: Node) -> bool:
        return node is self._seed

    def filter(self, nodes: Sequence[Node]) -> Sequence[Node]:
        require(len(nodes) == 2, "the layer before it is merged already")
        return nodes


def _bias(layer: Node) -> np.ndarray:
    bias = layer.optional_input("bias")
    return bias.value if bias else np.zeros(len(layer.input("weight").value))
