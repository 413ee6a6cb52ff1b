"""What the author of a pattern implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from fusion_backend.graph import Graph, Node


class SubgraphSelector(ABC):
    """Grows one match from one seed.

    A method returns False for a node that is unrelated, and calls `require` for a near miss, whose
    reason goes to the report. Inputs and constants of the graph are never offered. A node that was
    refused is offered again along each other edge that joins it to the match.
    """

    graph: Graph  # set before `select`; it knows who reads each node

    _reasons: dict[Node, str]

    @abstractmethod
    def select(self, node: Node) -> bool:
        """Whether a match starts at `node`."""

    def select_input(self, node: Node, producer: Node) -> bool:
        """Whether `producer`, which the matched `node` reads, joins the match."""
        return False

    def select_output(self, node: Node, consumer: Node) -> bool:
        """Whether `consumer`, which reads the matched `node`, joins the match."""
        return False

    def filter(self, nodes: Sequence[Node]) -> Sequence[Node]:
        """Which of the grown match's nodes, given in graph order, to keep."""
        return nodes

    def decline(self, node: Node, reason: str) -> None:
        """Say why `node` is left out, without ending the method as `require` does. For `filter`."""
        self._reasons[node] = reason

    def reset(self) -> None:  # noqa: B027
        """Forget the match. It would have made a cycle, and is grown again from `select`."""


@dataclass(frozen=True)
class FusedOp:
    """The node that replaces a match. With neither `body` nor `kernel` it runs its subgraph.

    `body` computes the subgraph's outputs from the subgraph's inputs in ops of the table. It is
    lowered as a whole: a layer and the elementwise ops after it become one oneDNN primitive,
    elementwise ops one pass, and lookups with their concats one pass.

    `kernel` is called with the node's inputs as read-only NumPy arrays, and returns an array for
    each of the subgraph's outputs: in a tuple, if there are several.
    """

    op: str
    attrs: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    body: Graph | None = None
    kernel: Callable[..., Any] | None = None


class SubgraphProperty(ABC):
    """A pattern: how to find it, and what to put in its place."""

    name: str

    @abstractmethod
    def create_selector(self) -> SubgraphSelector:
        """A new selector. One is made for each seed."""

    def create_node(self, subgraph: Graph) -> FusedOp:
        """Describe the node that replaces `subgraph`, or decline through `require`."""
        return FusedOp(f"sg_{self.name}")


def op_of(pattern: SubgraphProperty) -> str:
    """The op of the nodes that a pattern makes, if it keeps to the convention."""
    return getattr(pattern, "op", f"sg_{pattern.name}")
