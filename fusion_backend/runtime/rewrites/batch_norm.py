"""A batch norm that no layer took in is a scale and a shift, and so joins an elementwise pass."""

from fusion_backend.graph import Graph, Node
from fusion_backend.graph.build import apply, constant, reshape
from fusion_backend.runtime.groups import rewrite


def decompose_batch_norms(graph: Graph) -> Graph:
    """The factors depend on constants alone, so a plan computes them once."""
    return rewrite(graph, _decompose)


def _decompose(node: Node, inputs: tuple[Node, ...]) -> Node | None:
    if node.op != "batch_norm" or any(x.dtype != "float32" for x in inputs):
        return None
    x, mean, variance, *affine = inputs
    scale = apply("rsqrt", apply("add", variance, constant(node.attrs["eps"], x.dtype)))
    scale = apply("mul", scale, affine[0]) if affine else scale
    bias = affine[1] if affine[1:] else constant(0, x.dtype)
    shift = apply("sub", bias, apply("mul", mean, scale))
    channels = (*mean.shape, *[1] * (len(x.shape) - 2))
    scale, shift = reshape(scale, channels), reshape(shift, channels)
    return apply("add", apply("mul", x, scale), shift)
