"""Safe accumulation: each reduction of float32 becomes a wide node.

Attention, group norm and a chain of `+` over lookups have no wide kernel of their own, and are
written in terms of ops that have one.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from fusion_backend.graph import Dim, Graph, Node
from fusion_backend.graph.accumulation import can_widen, widened
from fusion_backend.graph.build import (
    apply,
    cast,
    constant,
    expand,
    is_zero,
    placeholder,
    reshape,
    transpose,
)
from fusion_backend.graph.dims import broadcast, product


def hides_a_reduction(node: Node) -> bool:
    """Whether a fused node runs a reduction as something else: a sum as a matmul, or in Python."""
    if (fusion := node._fusion) is None:
        return False
    kept = Counter[str]() if fusion.kernel else _reductions(fusion.body)
    return bool(_reductions(fusion.subgraph) - kept)


def _reductions(graph: Graph) -> Counter[str]:
    found = Counter(node.op for node in graph.nodes if can_widen(node))
    return sum((_reductions(node.subgraph) for node in graph.nodes if node.subgraph), found)


def widen_accumulators(graph: Graph) -> Graph:
    sums, renewed = _sums_of_lookups(graph), dict[Node, Node]()

    def widen(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node in sums:
            new = _decompose(node, _sum_of_rows, [renewed[term] for term in sums[node]])
        elif can_widen(node) and node.op in _DECOMPOSITIONS:
            new = _decompose(node, _DECOMPOSITIONS[node.op], inputs)
        else:
            new = widened(node.replace(inputs=inputs))
        renewed[node] = new
        return new

    return graph.rewrite(widen)


def _sums_of_lookups(graph: Graph) -> dict[Node, list[Node]]:
    """The terms of each chain of additions, by the node that ends it."""
    chains: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.op != "add" or node.dtype != "float32":
            continue
        operands = [x for x in node.inputs if not is_zero(x)]
        terms = [term for x in operands for term in chains.get(x, [x])]
        if all(x in chains or _is_looked_up(x) for x in operands) and len(set(terms)) == len(terms):
            chains[node] = terms
    return {
        node: terms
        for node, terms in chains.items()
        if len(terms) > 2  # a single addition rounds once as it is
        and (graph.is_output(node) or any(x not in chains for x in graph.readers(node)))
    }


def _is_looked_up(node: Node) -> bool:
    while node.kind == "view":
        node = node.inputs[0]
    return node.op in ("embedding", "embedding_bag", "ragged_embedding_bag")


def _decompose(node: Node, build: Callable[..., Node], inputs: Sequence[Node]) -> Node:
    """The nodes of `build(node, *inputs)`, widened, and under the name of `node`."""

    def adopt(part: Node, sources: tuple[Node, ...]) -> Node:
        return widened(part.replace(inputs=sources, name=node.name, module_path=node.module_path))

    parameters = [placeholder(x.name, x.dtype, x.shape) for x in inputs]
    return Graph(parameters, [build(node, *parameters)]).replay(inputs, adopt)[0]


def _sum_of_rows(node: Node, *terms: Node) -> Node:
    parts = [expand(term, node.shape) for term in terms]
    stacked = apply("stack", *parts, shape=(len(parts), *node.shape), axis=0)
    return apply("sum", stacked, shape=node.shape, axes=(0,), keepdim=False)


def _group_norm(node: Node, x: Node, *affine: Node) -> Node:
    (batch, channels, *spatial), groups = x.shape, node.attrs["groups"]
    is_fixed = isinstance(channels, int) and isinstance(groups, int)
    members = channels // groups if is_fixed else Dim(f"({channels}) // ({groups})")
    rows = reshape(x, (batch, groups, product((members, *spatial))))
    result = reshape(apply("layer_norm", rows, rank=1, eps=node.attrs["eps"]), node.shape)
    for op, factor in zip(("mul", "add"), affine, strict=False):
        result = apply(op, result, reshape(factor, (channels, *[1] * len(spatial))))
    return result


def _attention(node: Node, query: Node, key: Node, value: Node, *masks: Node) -> Node:
    attrs, queries, keys = node.attrs, query.shape[-2], key.shape[-2]
    shape = (*broadcast(query.shape[:-2], key.shape[:-2]), queries, keys)
    scale = apply("full", dtype=node.dtype, shape=(), value=attrs["scale"])
    hidden, zero = constant(-math.inf, node.dtype), constant(0, node.dtype)

    scores = apply("mul", apply("matmul", query, transpose(key), shape=shape), scale)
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
        kept = (*scores.shape[:-1], 1)
        is_seen = cast(apply("ne", scores, hidden), node.dtype)
        count = apply("sum", is_seen, shape=kept, axes=(axis,), keepdim=True)
        weights = apply("where", apply("eq", count, zero), zero, weights)
    return apply("matmul", weights, value, shape=node.shape)


_DECOMPOSITIONS: dict[str, Callable[..., Node]] = {
    "group_norm": _group_norm,
    "attention": _attention,
}
