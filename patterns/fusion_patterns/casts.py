"""A layer in low precision whose one reader is a cast to float32 writes float32 itself."""

from fusion_backend.plugin import FusedOp, Graph, Node, SubgraphProperty, SubgraphSelector, require
from fusion_patterns.attention import Attention
from fusion_patterns.layers import Convolution, FullyConnected
from fusion_patterns.matching import why_needed

_LAYERS = (FullyConnected.op, Convolution.op, Attention.op)


class FoldedCast(SubgraphProperty):
    name = "folded_cast"

    def create_selector(self) -> SubgraphSelector:
        return _CastSelector()

    def create_node(self, subgraph: Graph) -> FusedOp:
        layer, cast = subgraph.nodes
        return FusedOp(layer.op, {**layer.attrs, "out_dtype": cast.dtype})


class _CastSelector(SubgraphSelector):
    def select(self, node: Node) -> bool:
        if node.op != "amp_cast" or node.dtype != "float32" or node.inputs[0].op not in _LAYERS:
            return False
        require(self.graph.is_private(node.inputs[0]), why_needed(self.graph, node.inputs[0]))
        return True

    def select_input(self, node: Node, producer: Node) -> bool:
        return node.op == "amp_cast"
