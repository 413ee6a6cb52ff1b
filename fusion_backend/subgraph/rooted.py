"""Patterns that are matched backwards from their last node, the root."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusion_backend._util.decline import Decline, require
from fusion_backend.errors import FusionError
from fusion_backend.graph import Graph, Node
from fusion_backend.subgraph.api import FusedOp, SubgraphProperty, SubgraphSelector, op_of
from fusion_backend.subgraph.matching import FLOATS, require_dtype, why_needed


@dataclass(frozen=True)
class Match:
    """The root equals `result`, an expression in `operands` and constants.

    The nodes between the operands and the root are fused, and the fused node has `attrs`.
    """

    operands: Sequence[Node]
    result: Node
    attrs: Mapping[str, Any] = field(default_factory=dict)


class Rooted(SubgraphProperty):
    """A pattern with one result, which one method both recognises and rewrites.

    A match is declined if something outside it needs a value between its operands and its root.
    """

    op: str  # of the fused node; by default `sg_` and the pattern's name
    dtypes: Collection[str] = FLOATS  # that the root may have

    @abstractmethod
    def match(self, root: Node, graph: Graph) -> Match | None:
        """The match that ends at `root`, or None. A near miss is declined through `require`.

        It is called again on the matched subgraph alone, where the operands are plain inputs.
        """

    def create_selector(self) -> SubgraphSelector:
        return _RootedSelector(self)

    def create_node(self, subgraph: Graph) -> FusedOp:
        *shared, root = subgraph.outputs
        if (found := self.match(root, subgraph)) is None:
            raise Decline("a part of it belongs to another match")
        body = None if found.result is root else Graph(subgraph.inputs, [*shared, found.result])
        return FusedOp(op_of(self), found.attrs, body=body)


class _RootedSelector(SubgraphSelector):
    def __init__(self, pattern: Rooted) -> None:
        self._pattern = pattern

    def select(self, node: Node) -> bool:
        if (found := self._pattern.match(node, self.graph)) is None:
            return False
        require_dtype(node, self._pattern.dtypes)
        require(found.result.shape == node.shape, "a part of it is broadcast to a larger shape")
        try:
            inner = Graph(found.operands, [node]).nodes
        except ValueError as error:
            raise FusionError(
                f"the match of {self._pattern.name!r} at {node.name} lacks an operand: {error}"
            ) from None
        self._members = set(inner)
        for member in inner[:-1]:
            # An expand costs nothing, so others may go on reading it as a second result.
            is_kept = member.op == "expand" or self.graph.stays_inside(member, self._members)
            require(is_kept, why_needed(self.graph, member))
        return True

    def select_input(self, node: Node, producer: Node) -> bool:
        return producer in self._members
