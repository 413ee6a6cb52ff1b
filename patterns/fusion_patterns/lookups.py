"""The input side of a recommender, as one pass over the rows.

    x -> slice, split, select -> cast -> [+ offsets] -> embedding -> reshape -+-> concat
      -> slice -> dense columns ----------------------------------------------+
                                                        embedding -> sum or add   (the wide side)

The match is whatever is connected in these ways, so there may be any number of inputs, tables and
concats, anywhere in the graph.
"""

import weakref
from collections.abc import Sequence

from fusion_backend.plugin import (
    FusedOp,
    Graph,
    Node,
    SubgraphProperty,
    SubgraphSelector,
    require,
    table_rows,
)
from fusion_patterns.algebra import FLOATS

LOOKUPS = ("embedding", "embedding_bag")
_JOINS = ("concat", "stack")


class SliceSplitEmbeddingConcat(SubgraphProperty):
    name = "slice_split_embedding_concat"

    def create_selector(self) -> SubgraphSelector:
        return _LookupSelector()

    def create_node(self, subgraph: Graph) -> FusedOp:
        lookups = sum(node.op in LOOKUPS for node in subgraph.nodes)
        return FusedOp("sg_slice_split_embedding_concat", {"lookups": lookups})


_row_values_of: weakref.WeakKeyDictionary[Graph, set[Node]] = weakref.WeakKeyDictionary()


def _find_row_values(graph: Graph) -> set[Node]:
    """Looked-up rows and sums of them, and the concats that they are in."""
    found = {node for node in table_rows(graph.nodes) if node.dtype in FLOATS}
    for node in graph.nodes:
        if node.op in (*_JOINS, "reshape") and not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def _is_feeder(node: Node) -> bool:
    """Whether the node only cuts, converts, offsets or joins columns."""
    is_offset = (
        node.op == "add" and node.dtype == "int64" and any(x.is_constant for x in node.inputs)
    )
    is_dense_join = node.op in _JOINS and node.dtype in FLOATS
    return node.kind == "view" or node.op == "cast" or is_offset or is_dense_join


class _LookupSelector(SubgraphSelector):
    def select(self, node: Node) -> bool:
        if node.op not in LOOKUPS:
            return False
        require(node.dtype in FLOATS, f"it computes in {node.dtype}, not {' or '.join(FLOATS)}")
        if self.graph not in _row_values_of:
            _row_values_of[self.graph] = _find_row_values(self.graph)
        self._row_values = _row_values_of[self.graph]
        return True

    def select_input(self, node: Node, producer: Node) -> bool:
        if node.op in LOOKUPS:
            return producer is node.input("indices") and self._feeds(producer)
        return self._feeds(producer) or (node in self._row_values and producer in self._row_values)

    def select_output(self, node: Node, consumer: Node) -> bool:
        if consumer.op in LOOKUPS:
            return consumer in self._row_values and node is consumer.input("indices")
        return consumer in self._row_values if node in self._row_values else self._feeds(consumer)

    def _feeds(self, node: Node) -> bool:
        return _is_feeder(node) and node not in self._row_values

    def filter(self, nodes: Sequence[Node]) -> Sequence[Node]:
        """A column that something else reads too is cut outside, where that costs nothing."""
        kept = self.graph.trim(nodes, self._row_values)
        require(len(kept) > 1, "no slice, cast, sum or concat is around the lookup")
        return kept
