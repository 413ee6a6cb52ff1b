"""Attention in bfloat16 as two products and a softmax, so that oneDNN can put it on AMX.

Only where our own kernel has nothing to skip, and where the lengths are fixed: a primitive would
need a plan for each. The scores stay float32, and the weights are rounded, as in torch's kernel.
"""

from fusion_backend.graph import Graph, Node
from fusion_backend.graph.build import apply, constant
from fusion_backend.runtime.groups import rewrite
from fusion_backend.runtime.rewrites.precision import is_large_product

_MOST_KEYS = 2048  # since all the scores are held at once


def open_attention(graph: Graph) -> Graph:
    """For a graph whose roundings are written out."""
    return rewrite(graph, _opened)


def _opened(node: Node, inputs: tuple[Node, ...]) -> Node | None:
    if node.op != "attention" or inputs[3:] or node.attrs["causal"]:
        return None
    if not all(x.op == "cast" and x.inputs[0].dtype == "bfloat16" for x in inputs):
        return None
    query, key, value = (x.inputs[0] for x in inputs)
    if len({x.shape[:-2] for x in inputs}) > 1 or not isinstance(node.attrs["scale"], float):
        return None
    if not is_large_product(*inputs) or int(key.shape[-2]) > _MOST_KEYS:  # type: ignore[arg-type]
        return None
    *batch, rows, columns = range(len(key.shape))
    turned = apply("permute", key, axes=(*batch, columns, rows))
    products = apply("matmul", query, turned, dtype="float32")
    scores = apply("mul", products, constant(node.attrs["scale"], "float32"))
    weights = apply("cast", apply("softmax", scores, axis=columns), dtype="bfloat16")
    return apply("matmul", weights, value, dtype="float32")
