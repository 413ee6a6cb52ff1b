"""Patterns that are an anchor, such as a layer, and the elementwise post-ops after it."""

from collections.abc import Collection, Sequence

from fusion_backend._util.decline import require
from fusion_backend.graph import Graph, Node
from fusion_backend.subgraph.api import FusedOp, SubgraphProperty, SubgraphSelector, op_of
from fusion_backend.subgraph.matching import FLOATS, require_dtype, why_needed

_MAX_LENGTH = 32


class PostOpChain(SubgraphProperty):
    """An anchor and the longest chain of post-ops that has a single result.

    A chain may fork and join again, as in y * sigmoid(y).
    """

    op: str  # of the fused node; by default `sg_` and the pattern's name
    anchors: Collection[str]  # the ops at which a chain starts
    dtypes: Collection[str] = FLOATS  # that an anchor may have

    def check(self, anchor: Node) -> None:
        """Decline an anchor that cannot fuse, through `require`."""

    def takes_producer(self, anchor: Node, producer: Node, graph: Graph) -> bool:
        """Whether `producer`, which the anchor reads, joins the match."""
        return False

    def takes_consumer(self, anchor: Node, consumer: Node, graph: Graph) -> bool:
        """Whether `consumer`, which reads the chain and is not elementwise, joins the match."""
        return False

    def rewrite(self, subgraph: Graph) -> Graph:
        """The fused node's body: the same computation as the match, in the ops to run."""
        return subgraph

    def create_selector(self) -> SubgraphSelector:
        return _ChainSelector(self)

    def create_node(self, subgraph: Graph) -> FusedOp:
        body = self.rewrite(subgraph)
        post_ops = tuple(node.op for node in body.nodes if node.kind == "elementwise")
        return FusedOp(op_of(self), {"post_ops": post_ops}, body=body)


class _ChainSelector(SubgraphSelector):
    def __init__(self, pattern: PostOpChain) -> None:
        self._pattern = pattern

    def select(self, node: Node) -> bool:
        if node.op not in self._pattern.anchors:
            return False
        require_dtype(node, self._pattern.dtypes)
        self._pattern.check(node)
        self._anchor, self._length = node, 0
        return True

    def select_input(self, node: Node, producer: Node) -> bool:
        return node is self._anchor and self._pattern.takes_producer(node, producer, self.graph)

    def select_output(self, node: Node, consumer: Node) -> bool:
        if consumer.kind != "elementwise":
            return self._pattern.takes_consumer(self._anchor, consumer, self.graph)
        require(consumer.shape == node.shape, f"its result is larger than that of {node.name}")
        require(consumer.dtype in (self._anchor.dtype, "bool"), f"it gives {consumer.dtype}")
        require(self._length < _MAX_LENGTH, f"the chain has {_MAX_LENGTH} post-ops already")
        self._length += 1
        return True

    def filter(self, nodes: Sequence[Node]) -> Sequence[Node]:
        """The chain ends at the last node through which every use of the anchor passes."""
        ends = (node for node in reversed(nodes) if node.dtype == self._anchor.dtype)
        chains = (self.graph.trim(nodes, {end}) for end in ends)
        chain = next(chain for chain in chains if self._anchor in chain)
        for reader in self.graph.readers(chain[-1]):
            if reader in nodes and reader.dtype == self._anchor.dtype:
                self.decline(reader, why_needed(self.graph, chain[-1]))
        return chain
