"""The ops that build an attention mask, as one node that builds no more than it must.

Models spell a padding mask out for every query. Here it keeps the size of the padding itself, and
attention reads it by strides: elementwise ops go before an `expand`, not after it, and a term that
is always true, such as arange(n) >= 0, is dropped.
"""

from collections.abc import Sequence

from fusion_backend.plugin import (
    FusedOp,
    Graph,
    Node,
    SubgraphProperty,
    SubgraphSelector,
    apply,
    either_order,
    scalar,
)
from fusion_patterns.algebra import without_expand
from fusion_patterns.attention import Attention


class AttentionMask(SubgraphProperty):
    name = "attention_mask"

    def create_selector(self) -> SubgraphSelector:
        return _MaskSelector()

    def create_node(self, subgraph: Graph) -> FusedOp:
        return FusedOp("sg_attention_mask", body=subgraph.rewrite(_narrowed))


def _builds_masks(node: Node) -> bool:
    return node.kind in ("elementwise", "view", "source") or node.op == "index"


class _MaskSelector(SubgraphSelector):
    def select(self, node: Node) -> bool:
        readers = (x for x in self.graph.readers(node) if x.op == Attention.op)
        masks = (reader.inputs[index] for reader in readers for index in reader.attrs["masks"])
        if not _builds_masks(node) or node not in masks:
            return False
        self._mask = node
        return any(_builds_masks(x) and self.graph.stays_inside(x, {node}) for x in node.inputs)

    def select_input(self, node: Node, producer: Node) -> bool:
        return _builds_masks(producer)

    def filter(self, nodes: Sequence[Node]) -> Sequence[Node]:
        return self.graph.trim(nodes, {self._mask})


def _narrowed(node: Node, inputs: tuple[Node, ...]) -> Node | None:
    if node.op == "expand":
        return node.replace(inputs=(without_expand(inputs[0]),))
    if node.kind != "elementwise":
        return None
    narrow = apply(node.op, *map(without_expand, inputs), dtype=node.dtype, **node.attrs)
    for term, other in either_order(narrow, "and"):
        if node.dtype == "bool" and _is_always_true(term):
            narrow = other
    return narrow if narrow.shape == node.shape else apply("expand", narrow, shape=node.shape)


def _is_always_true(node: Node) -> bool:
    if node.op != "ge" or scalar(node.input("other")) != 0:
        return node.is_constant and bool(node.value.all())
    counter = node.input("input")
    while counter.op == "reshape":
        counter = counter.input("input")
    return counter.op == "arange" and (counter.attrs["start"], counter.attrs["step"]) == (0, 1)
