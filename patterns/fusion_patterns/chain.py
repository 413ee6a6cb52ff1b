"""An anchor, and the chain of elementwise post-ops that grows from it.

A chain may fork and join again, as in y * sigmoid(y). It ends at the last node past which no
earlier value of it is read.
"""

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
from fusion_patterns.matching import require_float, why_needed

_MAX_LENGTH = 32


class PostOpChain(SubgraphProperty):
    op: str
    anchors: tuple[str, ...]

    def check(self, anchor: Node) -> None:
        """Decline an anchor that cannot fuse."""

    def takes_before(self, anchor: Node, producer: Node, graph: Graph) -> bool:
        """Whether `fold` can merge `producer` into the anchor."""
        return False

    def takes_after(self, anchor: Node, consumer: Node, graph: Graph) -> bool:
        """Whether `fold` can merge `consumer`, which is not elementwise, into the anchor."""
        return False

    def fold(self, subgraph: Graph) -> Graph:
        return subgraph

    def create_selector(self) -> SubgraphSelector:
        return _ChainSelector(self)

    def create_node(self, subgraph: Graph) -> FusedOp:
        body = name_activations(self.fold(subgraph))
        post_ops = tuple(node.op for node in body.nodes if node.kind == "elementwise")
        return FusedOp(self.op, {"post_ops": post_ops}, body=body)


class _ChainSelector(SubgraphSelector):
    def __init__(self, pattern: PostOpChain) -> None:
        self._pattern = pattern

    def select(self, node: Node) -> bool:
        if node.op not in self._pattern.anchors:
            return False
        require_float(node)
        self._pattern.check(node)
        self._anchor, self._length = node, 0
        return True

    def select_input(self, node: Node, producer: Node) -> bool:
        return node is self._anchor and self._pattern.takes_before(node, producer, self.graph)

    def select_output(self, node: Node, consumer: Node) -> bool:
        if consumer.kind != "elementwise":
            return self._pattern.takes_after(self._anchor, consumer, self.graph)
        require(consumer.shape == node.shape, f"its result is larger than that of {node.name}")
        require(consumer.dtype in (self._anchor.dtype, "bool"), f"it gives {consumer.dtype}")
        require(self._length < _MAX_LENGTH, f"the chain has {_MAX_LENGTH} post-ops already")
        self._length += 1
        return True

    def filter(self, nodes: Sequence[Node]) -> Sequence[Node]:
        start = nodes.index(self._anchor)
        for end in range(len(nodes) - 1, start, -1):
            kept = set(nodes[: end + 1])
            is_closed = all(self.graph.stays_inside(node, kept) for node in nodes[start:end])
            if is_closed and nodes[end].dtype == self._anchor.dtype:
                break
        else:
            end = start
        for reader in self.graph.readers(nodes[end]):
            if reader in nodes and reader.dtype == self._anchor.dtype:
                self.decline(reader, why_needed(self.graph, nodes[end]))
        return nodes[: end + 1]
