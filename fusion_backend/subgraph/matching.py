"""Small questions that many patterns ask of a node."""

from collections.abc import Collection, Iterator

from fusion_backend._util.decline import require
from fusion_backend.graph import Graph, Node

FLOATS = ("float32", "bfloat16", "float16")


def scalar(node: Node) -> float | None:
    """The number that `node` holds, if it is a constant with no axes."""
    return float(node.value) if node.is_constant and node.shape == () else None


def either_order(node: Node, op: str) -> Iterator[tuple[Node, Node]]:
    """The operands of a commutative `op`, both ways round. Nothing if `node` is another op."""
    if node.op == op:
        first, second = node.inputs
        yield from ((first, second), (second, first))


def require_private(graph: Graph, node: Node) -> None:
    """Decline unless the value has one reader and is not an output, so can be fused away."""
    require(graph.is_private(node), why_needed(graph, node))


def require_dtype(node: Node, dtypes: Collection[str]) -> None:
    require(node.dtype in dtypes, f"it computes in {node.dtype}, not {' or '.join(dtypes)}")


def why_needed(graph: Graph, node: Node) -> str:
    """Why a value cannot vanish inside a fused node."""
    if graph.is_output(node):
        return f"{node.name} is an output"
    return f"{node.name} has {len(graph.readers(node))} readers"
