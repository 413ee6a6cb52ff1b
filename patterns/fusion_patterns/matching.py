"""Patterns that are read upwards from their last node, and the algebra that they share."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fusion_backend.plugin import (
    FusedOp,
    Graph,
    Node,
    SubgraphProperty,
    SubgraphSelector,
    require,
)


def scalar(node: Node) -> float | None:
    """The number that `node` is, if it is a constant that broadcasts to any shape."""
    return float(node.value) if node.is_constant and node.shape == () else None


def is_near(value: float | None, wanted: float) -> bool:
    """Models spell constants such as 1/sqrt(2) to varying lengths."""
    return value is not None and math.isclose(value, wanted, rel_tol=1e-6)


def either_order(node: Node, op: str) -> Iterator[tuple[Node, Node]]:
    """The operands of a commutative `op`, both ways round. Nothing if `node` is another op."""
    if node.op == op:
        first, second = node.inputs
        yield from ((first, second), (second, first))


def with_scalar(node: Node, op: str) -> tuple[Node, float] | None:
    """(x, c) if `node` is x `op` c for a number c. A product may also be spelt as a quotient."""
    is_quotient = (op, node.op) == ("mul", "div")
    for x, c in [(node.inputs[0], node.inputs[1])] if is_quotient else either_order(node, op):
        if c.is_constant and all(size == 1 for size in c.shape) and x.shape == node.shape:
            number = float(c.value.item())
            if math.isfinite(number) and (number or not is_quotient):
                return x, 1 / number if is_quotient else number
    return None


def squared(node: Node) -> Node | None:
    """x, if `node` is x**2."""
    return node.inputs[0] if node.op in ("square", "mul") and len(set(node.inputs)) == 1 else None


def without_expand(node: Node) -> Node:
    return node.input("input") if node.op == "expand" else node


FLOATS = ("float32", "bfloat16", "float16")


def require_float(node: Node) -> None:
    require(node.dtype in FLOATS, f"it computes in {node.dtype}, not float32 or a 16-bit float")


def why_needed(graph: Graph, node: Node) -> str:
    """Why a value cannot vanish inside a fused node."""
    if graph.is_output(node):
        return f"{node.name} is an output"
    return f"{node.name} has {len(graph.readers(node))} readers"


@dataclass(frozen=True)
class Match:
    """The root equals `result`, an expression in `operands`. What lies between them is fused."""

    operands: tuple[Node, ...]
    result: Node
    attrs: dict[str, Any] = field(default_factory=dict)


class Rooted(SubgraphProperty):
    """A pattern with one result, which one function both recognises and rewrites."""

    op: str

    @abstractmethod
    def match(self, root: Node, graph: Graph) -> Match | None:
        """None if `root` is something else. A near miss is declined with its reason."""

    def create_selector(self) -> SubgraphSelector:
        return _RootedSelector(self)

    def create_node(self, subgraph: Graph) -> FusedOp:
        *shared, root = subgraph.outputs
        found = self.match(root, subgraph)
        require(found, "a part of it belongs to another match")
        assert found is not None
        return FusedOp(self.op, found.attrs, body=Graph(subgraph.inputs, [*shared, found.result]))


class _RootedSelector(SubgraphSelector):
    def __init__(self, pattern: Rooted) -> None:
        self._pattern = pattern

    def select(self, node: Node) -> bool:
        if (found := self._pattern.match(node, self.graph)) is None:
            return False
        require_float(node)
        require(found.result.shape == node.shape, "a part of it is broadcast to a larger shape")
        inner = Graph(found.operands, [node]).nodes
        self._members = set(inner)
        for member in inner[:-1]:
            # An expand costs nothing, so others may go on reading it as a second result.
            is_kept = member.op == "expand" or self.graph.stays_inside(member, self._members)
            require(is_kept, why_needed(self.graph, member))
        return True

    def select_input(self, node: Node, producer: Node) -> bool:
        return producer in self._members
