"""Safe accumulation: the kernels of reductions then add float32 up in float64.

Attention, group norm and a chain of `+` over lookups have no such kernel of their own, and are
written in terms of ops that have one.
"""

import math
from collections import Counter
from collections.abc import Callable

from fusion_backend.graph import Graph, Node
from fusion_backend.graph.build import (
    apply,
    cast,
    constant,
    expand,
    reshape,
    transpose,
)
from fusion_backend.graph.table_rows import addends, table_rows
from fusion_backend.ops import ACCUMULATORS
from fusion_backend.ops.dims import product
from fusion_backend.runtime.groups import adopted


def hides_a_reduction(node: Node) -> bool:
    """Whether a fused node runs a reduction as something else: a sum as a matmul, or in Python."""
    if (fusion := node._fusion) is None:
        return False
    kept = Counter[str]() if fusion.kernel else _reductions(fusion.body)
    return bool(_reductions(fusion.subgraph) - kept)


def _reductions(graph: Graph) -> Counter[str]:
    found = Counter(node.op for node in graph.nodes if _accumulates(node))
    return sum((_reductions(node.subgraph) for node in graph.nodes if node.subgraph), found)


def expose_reductions(graph: Graph, native: bool) -> Graph:
    """Torch can run attention and group norm in float64 as they are."""
    rows, renewed = table_rows(graph.nodes), dict[Node, Node]()
    sums = {node for node in rows if node.op == "add" and node.dtype == "float32"}

    def expose(node: Node, inputs: tuple[Node, ...]) -> Node:
        new = node.replace(inputs=inputs)
        # A single addition rounds once as it is.
        if node in sums and not graph.stays_inside(node, sums) and len(terms := addends(node)) > 2:
            new = _sum_of_rows(node, *(renewed[term] for term in terms))
        elif native and _accumulates(node) and node.op in _DECOMPOSITIONS:
            new = _DECOMPOSITIONS[node.op](node, *inputs)
        renewed[node] = adopted(new, node)
        return renewed[node]

    return graph.rewrite(expose)


def _accumulates(node: Node) -> bool:
    return node.op in ACCUMULATORS and node.dtype == "float32"


def _sum_of_rows(node: Node, *terms: Node) -> Node:
    parts = [expand(term, node.shape) for term in terms]
    stacked = apply("stack", *parts, shape=(len(parts), *node.shape), axis=0)
    return apply("sum", stacked, shape=node.shape, axes=(0,), keepdim=False)


def _group_norm(node: Node, x: Node, *affine: Node) -> Node:
    (batch, channels, *spatial), groups = x.shape, node.attrs["groups"]
    rows = reshape(x, (batch, groups, product((channels // groups, *spatial))))
    result = reshape(apply("layer_norm", rows, rank=1, eps=node.attrs["eps"]), node.shape)
    for op, factor in zip(("mul", "add"), affine, strict=False):
        result = apply(op, result, reshape(factor, (channels, *[1] * len(spatial))))
    return result


def _attention(node: Node, query: Node, key: Node, value: Node, *masks: Node) -> Node:
    attrs, queries, keys = node.attrs, query.shape[-2], key.shape[-2]
    scale = apply("full", dtype=node.dtype, shape=(), value=attrs["scale"])
    hidden, zero = constant(-math.inf, node.dtype), constant(0, node.dtype)

    scores = apply("mul", apply("matmul", query, transpose(key)), scale)
    if "cap" in attrs:
        scores = apply("mul", apply("tanh", scores), constant(attrs["cap"], node.dtype))
    for mask in masks:
        if mask.dtype != "bool":
            scores = apply("add", scores, cast(mask, node.dtype))
        elif attrs["masked_rows_zero"] and attrs["fill"] == -math.inf:
            # Torch's own attention adds its mask, so a NaN under it still shows.
            scores = apply("add", scores, apply("where", mask, zero, hidden))
        else:
            scores = apply("where", mask, scores, constant(attrs["fill"], node.dtype))
    if attrs["causal"]:
        rows, columns = (
            apply("arange", dtype="int64", shape=(size,), start=0, step=1)
            for size in (queries, keys)
        )
        scores = apply("where", apply("le", columns, reshape(rows, (queries, 1))), scores, hidden)

    axis = len(scores.shape) - 1
    weights = apply("softmax", scores, axis=axis)
    if attrs["masked_rows_zero"]:
        is_seen = cast(apply("ne", scores, hidden), node.dtype)
        count = apply("sum", is_seen, axes=(axis,), keepdim=True)
        weights = apply("where", apply("eq", count, zero), zero, weights)
    return apply("matmul", weights, value, shape=node.shape)


_DECOMPOSITIONS: dict[str, Callable[..., Node]] = {
    "group_norm": _group_norm,
    "attention": _attention,
    "capped_attention": _attention,
}
