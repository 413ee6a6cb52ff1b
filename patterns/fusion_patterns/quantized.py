"""Steps to and from int8, folded into the nodes beside them, so that bytes go from node to node."""

from collections.abc import Sequence

from fusion_backend.plugin import FusedOp, Graph, Node, SubgraphProperty, SubgraphSelector, require
from fusion_patterns.matching import why_needed

_POOLS = ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")


class _ReadsBytes(SubgraphProperty):
    """dequantize -> a cheap op, as one node."""

    op: str
    ops: tuple[str, ...]

    def create_selector(self) -> SubgraphSelector:
        return _ReaderSelector(self.ops)

    def create_node(self, subgraph: Graph) -> FusedOp:
        return FusedOp(self.op, {"op": subgraph.nodes[-1].op, "quantized": True})


class QuantizedPooling(_ReadsBytes):
    name = "quantized_pooling"
    op = "sg_quantized_pooling"
    ops = _POOLS


class QuantizedSum(_ReadsBytes):
    name = "quantized_sum"
    op = "sg_quantized_sum"
    ops = ("add",)


class _ReaderSelector(SubgraphSelector):
    def __init__(self, ops: Sequence[str]) -> None:
        self._ops = ops

    def select(self, node: Node) -> bool:
        return node.op in self._ops and any(map(self._joins, node.inputs))

    def select_input(self, node: Node, producer: Node) -> bool:
        return node.op in self._ops and self._joins(producer)

    def _joins(self, node: Node) -> bool:
        return node.op == "dequantize" and self.graph.is_private(node)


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
        require(self.graph.is_private(node.inputs[0]), why_needed(self.graph, node.inputs[0]))
        return True

    def select_input(self, node: Node, producer: Node) -> bool:
        return node.subgraph is None

    def select_output(self, node: Node, consumer: Node) -> bool:
        """A node with several results brings them all."""
        is_step = consumer.op == "quantize" and self.graph.is_private(node)
        return is_step or consumer.op == "getitem"


def _writer(value: Node) -> Node:
    return value.inputs[0] if value.op == "getitem" else value
