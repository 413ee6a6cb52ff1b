"""A layer in low precision whose one reader is a cast to float32 writes float32 itself."""

from fusion_backend.plugin import FusedOp, Graph, Match, Node, Rooted
from fusion_patterns.attention import Attention
from fusion_patterns.layers import Convolution, FullyConnected

_LAYERS = (FullyConnected.op, Convolution.op, Attention.op)


class FoldedCast(Rooted):
    name = "folded_cast"

    def match(self, root: Node, graph: Graph) -> Match | None:
        if root.op != "amp_cast" or root.dtype != "float32" or root.inputs[0].op not in _LAYERS:
            return None
        return Match(root.inputs[0].inputs, root)

    def create_node(self, subgraph: Graph) -> FusedOp:
        layer, cast = subgraph.nodes
        return FusedOp(layer.op, {**layer.attrs, "out_dtype": cast.dtype})
