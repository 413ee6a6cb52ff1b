"""Which values are rows of embedding tables, or sums of such rows, and so need only the ids.

The last axis of such a value runs along the rows. With rows of width 1, which models squeeze and
concatenate freely, it may have no such axis.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from fusion_backend.graph.build import is_zero
from fusion_backend.graph.node import Node
from fusion_backend.ops import LOOKUPS, dtypes

# Those whose ids have a shape, so that a sum over their result can become part of the lookup.
DENSE_LOOKUPS = frozenset(op for op in LOOKUPS if "ragged" not in op)


class TableRows(NamedTuple):
    width: Any
    reduction: str  # "sum", "mean" or "max"; a single row counts as a sum
    table_dtype: str


def table_rows(
    nodes: Iterable[Node], shape: Callable[[Node], Sequence[Any]] = lambda node: node.shape
) -> dict[Node, TableRows]:
    """Those of `nodes`, which are in order, that are such values and made of `nodes` alone."""
    found: dict[Node, TableRows] = {}
    members: set[Node] = set()
    for node in nodes:
        members.add(node)
        if node.dtype in dtypes.FLOATS and (rows := _rows(node, found, members, shape)):
            found[node] = rows
    return found


def _rows(
    node: Node,
    found: dict[Node, TableRows],
    members: set[Node],
    shape: Callable[[Node], Sequence[Any]],
) -> TableRows | None:
    def common_sum(parts: Iterable[Node]) -> TableRows | None:
        first, *others = {found.get(part) for part in parts} or {None}
        return first if first and first.reduction == "sum" and not others else None

    if node.op in DENSE_LOOKUPS:
        return TableRows(shape(node)[-1], node.attrs.get("mode", "sum"), node.inputs[0].dtype)
    if node.op == "reshape" and (rows := found.get(node.inputs[0])):
        return rows if rows.width == 1 or shape(node)[-1:] == (rows.width,) else None
    if node.op == "add" and node.inputs[0] is not node.inputs[1]:
        return common_sum(x for x in node.inputs if not is_zero(x))
    if node.op not in ("sum", "mean") or not (rows := common_sum(summed_parts(node, members))):
        return None
    source = node.inputs[0]
    if rows.width != 1 and len(source.shape) - 1 in node.attrs["axes"]:
        return None
    # A mean divides by the count of rows, and a mean of nothing is NaN.
    are_single = all(part.op.endswith("embedding") for part in summed_parts(node, members))
    is_countable = node.op == "sum" or (are_single and all(shape(source)))
    return rows._replace(reduction=node.op) if is_countable else None


def summed_parts(node: Node, members: Iterable[Node]) -> Sequence[Node]:
    """A sum over the axis of a concat is the sum of its parts' sums."""
    source = node.inputs[0]
    is_join = source in members and source.op in ("concat", "stack")
    return source.inputs if is_join and source.attrs["axis"] in node.attrs["axes"] else [source]


def addends(node: Node) -> list[Node]:
    """The terms of a tree of additions, without the 0 that Python's `sum` starts from."""
    found, pending = [], [node]
    while pending:
        node = pending.pop()
        if node.op == "add":
            pending += node.inputs[::-1]
        elif not is_zero(node):
            found.append(node)
    return found
