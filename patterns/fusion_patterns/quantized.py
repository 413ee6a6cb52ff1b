"""Folding `quantize` and `dequantize` into their neighbours, so int8 goes from node to node."""

from fusion_backend.plugin import (
    FusedOp,
    Graph,
    Match,
    Node,
    Rooted,
    SubgraphProperty,
    SubgraphSelector,
    require_private,
)

_POOLS = ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")


class _ReadsBytes(Rooted):
    """dequantize -> a cheap op, as one node."""

    roots: tuple[str, ...]

    def match(self, root: Node, graph: Graph) -> Match | None:
        if root.op not in self.roots:
            return None
        steps = [x for x in root.inputs if x.op == "dequantize" and graph.is_private(x)]
        operands = [y for x in root.inputs for y in (x.inputs if x in steps else [x])]
        return Match(operands, root, {"op": root.op, "quantized": True}) if steps else None


class QuantizedPooling(_ReadsBytes):
    name = "quantized_pooling"
    roots = _POOLS


class QuantizedSum(_ReadsBytes):
    name = "quantized_sum"
    roots = ("add",)


class FoldedQuantize(SubgraphProperty):
    """A fused node whose result is only ever quantized writes the bytes itself."""

    name = "folded_quantize"

    def create_selector(self) -> SubgraphSelector:
        return _WriterSelector()

    def create_node(self, subgraph: Graph) -> FusedOp:
        writer = subgraph.nodes[0]
        dtype = next(node.dtype for node in subgraph.nodes if node.op == "quantize")
        return FusedOp(writer.op, {**writer.attrs, "out_dtype": dtype})


class _WriterSelector(SubgraphSelector):
    def select(self, node: Node) -> bool:
        if node.op != "quantize" or _writer(node.inputs[0]).subgraph is None:
            return False
        require_private(self.graph, node.inputs[0])
        return True

    def select_input(self, node: Node, producer: Node) -> bool:
        return node.subgraph is None

    def select_output(self, node: Node, consumer: Node) -> bool:
        """A node with several results brings them all."""
        is_step = consumer.op == "quantize" and self.graph.is_private(node)
        return is_step or consumer.op == "getitem"


def _writer(value: Node) -> Node:
    return value.inputs[0] if value.op == "getitem" else value
