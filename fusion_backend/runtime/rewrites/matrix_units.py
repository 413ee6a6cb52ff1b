"""The products of two computed values that oneDNN may take in 16 bits, as it alone can on AMX."""

import math

from fusion_backend.graph import Node
from fusion_backend.graph.build import apply, constant

_LEAST_SIDE = 32
_MOST_KEYS = 2048  # since all the scores are held at once


def is_large_product(*factors: Node) -> bool:
    """Its sides must be fixed, since a primitive would need a plan for each size."""
    return all(
        not x.is_constant
        and len(x.shape) >= 2
        and all(isinstance(side, int) and side >= _LEAST_SIDE for side in x.shape[-2:])
        for x in factors
    )


def can_open(node: Node) -> bool:
    """Whether it is attention in bfloat16, with no mask by which our own kernel could skip keys."""
    if node.op != "attention" or node.inputs[3:] or node.attrs["causal"]:
        return False
    if {x.dtype for x in (node, *node.inputs)} != {"bfloat16"} or not is_large_product(
        *node.inputs
    ):
        return False
    keys, has_one_batch = node.inputs[1].shape[-2], len({x.shape[:-2] for x in node.inputs}) == 1
    is_short = isinstance(keys, int) and keys <= _MOST_KEYS
    return is_short and has_one_batch and isinstance(node.attrs["scale"], float)


def opened(node: Node, query: Node, key: Node, value: Node) -> Node:
    """Two products and a softmax, in float32. The weights are rounded, as in torch's kernel."""
    *batch, rows, columns = range(len(key.shape))
    turned = apply("permute", key, axes=(*batch, columns, rows))
    products = apply("matmul", query, turned, dtype="float32")
    scores = apply("mul", products, constant(node.attrs["scale"], "float32"))
    weights = apply("softmax", scores, axis=columns)
    if node.attrs["masked_rows_zero"]:
        peaks = apply("amax", scores, axes=(columns,), keepdim=True)
        is_blind = apply("eq", peaks, constant(-math.inf, "float32"))
        weights = apply("where", is_blind, constant(0, "float32"), weights)
    return apply("matmul", apply("cast", weights, dtype="bfloat16"), value, dtype="float32")
