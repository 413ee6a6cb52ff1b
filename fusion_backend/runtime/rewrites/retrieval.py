"""topk(scores of a query against a table of items) as one op, which never holds all the scores.

Between the product and `topk` may stand, in this order and each at most once: a positive factor,
an addend, and fills of one value, by a mask and by ids.
"""

import math
from typing import Any

from fusion_backend.graph import Graph, Node
from fusion_backend.graph.build import apply
from fusion_backend.runtime.groups import rewrite

# With fewer items, or with a larger share of them wanted, too many would be scored twice.
_FEWEST_ITEMS, _ITEMS_FOR_EACH_HIT = 4096, 64


def fuse_retrieval(graph: Graph) -> Graph:
    matches = {node: found for node in graph.nodes if (found := _match(graph, node))}
    if not matches:
        return graph
    new: dict[Node, Node] = {}

    def fuse(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        new.update(zip(node.inputs, inputs, strict=True))
        if node not in matches:
            return None
        operands, attrs = matches[node]
        values = (new.get(x, x) for x in operands.values())
        return apply("linear_topk", *values, roles=tuple(operands)[1:], **attrs)

    return rewrite(graph, fuse)


def _match(graph: Graph, node: Node) -> tuple[dict[str, Node], dict[str, Any]] | None:
    """The operands by their roles, with the queries first, and the attributes."""
    if node.op != "topk" or not (node.attrs["largest"] and node.attrs["sorted"]):
        return None
    x, k = node.inputs[0], node.attrs["k"]
    items, last = x.shape[-1], len(x.shape) - 1
    if not (isinstance(items, int) and isinstance(k, int) and k and node.attrs["axis"] == last):
        return None
    if items < max(_FEWEST_ITEMS, _ITEMS_FOR_EACH_HIT * k):
        return None

    chain, operands = [x], dict[str, Node]()
    attrs: dict[str, Any] = {"k": k, "scale": 1.0, "fill": -math.inf, "wrap": False}
    attrs["masks_if"] = True
    while fill := _fill(x):
        role, operand, value, rest = fill
        if role in operands or (operands and value != attrs["fill"]):
            return None
        operands[role], attrs["fill"] = operand, value
        if role == "mask":
            attrs["masks_if"] = rest is x.inputs[2]
        else:
            attrs["wrap"] = x.attrs["wrap"]
        chain.append(x := rest)
    if x.op == "add":
        is_first = _unscaled(x.inputs[0])[0].op == "linear" and x.inputs[0].shape == x.shape
        x, operands["addend"] = x.inputs if is_first else x.inputs[::-1]
        chain.append(x)
    layer, attrs["scale"] = _unscaled(x)
    chain.append(layer)

    if layer.op != "linear" or not all(x.is_constant for x in layer.inputs[1:]):
        return None
    is_whole = all(graph.is_private(x) and x.shape == layer.shape for x in chain)
    if not is_whole or any(x.dtype != "float32" for x in (*chain, *layer.inputs)):
        return None
    own = zip(("queries", "table", "bias"), layer.inputs, strict=False)
    return (dict(own) | operands, attrs) if layer.inputs[1].shape[1] else None


def _number(node: Node) -> float:
    """The value of a tensor that is one number throughout, or else NaN."""
    while node.kind == "view":
        node = node.inputs[0]
    if node.op == "full" and isinstance(node.attrs["value"], int | float):
        return float(node.attrs["value"])
    if node.is_constant and node.dtype == "float32" and all(size == 1 for size in node.shape):
        return float(node.value.item())
    return math.nan


def _fill(node: Node) -> tuple[str, Node, float, Node] | None:
    """If `node` puts one value in some places: how it names them, that value, and the rest."""
    if node.op == "where" and not math.isnan(value := _number(node.inputs[1])):
        return "mask", node.inputs[0], value, node.inputs[2]
    if node.op == "where" and not math.isnan(value := _number(node.inputs[2])):
        return "mask", node.inputs[0], value, node.inputs[1]
    if node.op == "scatter" and not math.isnan(value := _number(node.input("source"))):
        is_along_items = node.attrs["axis"] == len(node.shape) - 1
        is_by_row = node.input("index").shape[1:-1] == node.shape[1:-1]
        if is_along_items and is_by_row and node.attrs["reduce"] is None:
            return "excluded", node.input("index"), value, node.input("input")
    return None


def _unscaled(node: Node) -> tuple[Node, float]:
    """What `node` is a positive multiple of, and the factor."""
    orders = {"mul": (node.inputs, node.inputs[::-1]), "div": (node.inputs,)}.get(node.op, ())
    for x, other in orders:
        if 1e-30 < (number := _number(other)) < 1e30:
            return x, number if node.op == "mul" else 1 / number
    return node, 1.0
