"""A batch norm that no layer took in is a scale and a shift, and so joins an elementwise pass."""

from fusion_backend.graph import Graph, Node
from fusion_backend.graph.build import apply, constant, reshape


def decompose_batch_norms(graph: Graph) -> Graph:
    """The factors depend on constants alone, so a plan computes them once."""

    def decompose(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node.op != "batch_norm" or any(x.dtype != "float32" for x in inputs):
            return None

        def part(new: Node) -> Node:
            return new.replace(name=node.name, module_path=node.module_path)

        x, mean, variance, *affine = inputs
        scale = part(
            apply("rsqrt", part(apply("add", variance, constant(node.attrs["eps"], x.dtype))))
        )
        scale = part(apply("mul", scale, affine[0])) if affine else scale
        bias = affine[1] if affine[1:] else constant(0, x.dtype)
        shift = part(apply("sub", bias, part(apply("mul", mean, scale))))
        channels = (*mean.shape, *[1] * (len(x.shape) - 2))
        scale, shift = (part(reshape(factor, channels)) for factor in (scale, shift))
        return part(apply("add", part(apply("mul", x, scale)), shift))

    return graph.rewrite(decompose)
