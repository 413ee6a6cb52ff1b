"""How recommenders cross their features."""

import numpy as np

from fusion_backend.plugin import Graph, Node, apply, constant, require, reshape
from fusion_patterns.matching import Match, Rooted, either_order


class DotInteraction(Rooted):
    """DLRM's (T Tt)[:, i, j], with the pairs picked by one flat index."""

    name = "dot_interaction"
    op = "sg_dot_interaction"

    def match(self, root: Node, graph: Graph) -> Match | None:
        if root.op != "index" or root.attrs["axes"] != (1, 2) or root.inputs[0].op != "matmul":
            return None
        product, first, second = root.inputs
        if len(product.shape) != 3:
            return None
        batch, rows, columns = product.shape
        require(first.is_constant and second.is_constant, "the pairs are computed at run time")
        require(isinstance(rows, int) and isinstance(columns, int), "the number of fields is free")
        assert isinstance(rows, int) and isinstance(columns, int)  # noqa: PT018
        for index, size in ((first.value, rows), (second.value, columns)):
            require(((index >= -size) & (index < size)).all(), "a pair is out of range")
        pairs = constant(first.value % rows * columns + second.value % columns, "int64")
        flat = reshape(product, (batch, rows * columns))
        result = apply("index", flat, pairs, shape=root.shape, axes=(1,), wrap=False)
        return Match(product.inputs, result)


def _squared(node: Node) -> Node | None:
    return node.inputs[0] if node.op in ("square", "mul") and len(set(node.inputs)) == 1 else None


class FactorizationMachine(Rooted):
    """sum(x)**2 - sum(x**2) over the fields. The second is a norm, so x**2 is never stored."""

    name = "factorization_machine"
    op = "sg_factorization_machine"

    def match(self, root: Node, graph: Graph) -> Match | None:
        if root.op != "sub" or not (total := _squared(root.input("input"))):
            return None
        squares = root.input("other")
        if (
            not total.op == squares.op == "sum"
            or _squared(squares.inputs[0]) is not total.inputs[0]
        ):
            return None
        require(total.attrs == squares.attrs, "the two sums are over different axes")
        length = apply("norm", total.inputs[0], shape=total.shape, order=2, **total.attrs)
        return Match(total.inputs, apply("sub", apply("square", total), apply("square", length)))


class CrossLayers(Rooted):
    """DCN's x' = x0 (w . x) + b + x, for any number of layers, in one FC and one pass.

    Each x is a x0 + c, for a number a in each row and the constant sum c of the biases so far:

        a' = a + a (w . x0) + w . c        c' = c + b

    so only the products of x0 with the layers' weights are needed.
    """

    name = "cross_layers"
    op = "sg_cross_layers"

    def match(self, root: Node, graph: Graph) -> Match | None:
        layers: list[tuple[Node, Node | None]] = []
        x, start = root, None
        while x is not start and (layer := _cross_layer(x)) and start in (None, layer[0]):
            start, fc, bias = layer
            layers.insert(0, (fc, bias))
            x = fc.input("input")
        if start is None or x is not start or _is_crossed_again(graph, root, start):
            return None

        rows = (*root.shape[:-1], 1)
        weights = np.concatenate([fc.input("weight").value for fc, _ in layers])
        products = apply("linear", start, constant(weights), shape=(*rows[:-1], len(layers)))
        factor, shift = constant(1, root.dtype), np.zeros(weights.shape[1])
        for index, (fc, bias) in enumerate(layers):
            product = apply(
                "slice",
                products,
                shape=rows,
                axis=len(rows) - 1,
                start=index,
                stop=index + 1,
                step=1,
            )
            offset = weights[index] @ shift + sum(float(b.value[0]) for b in fc.inputs[2:])
            gain = apply("add", apply("mul", factor, product), constant(offset, root.dtype))
            factor = apply("add", factor, gain)
            shift = shift + (bias.value.ravel() if bias else 0)
        result = apply("add", apply("mul", start, factor), constant(shift, root.dtype))
        return Match((start,), result, {"layers": len(layers)})


def _cross_layer(node: Node) -> tuple[Node, Node, Node | None] | None:
    """(x0, the FC of x, b), if `node` is a cross layer with its three terms in any order."""
    if node.op != "add":
        return None
    groupings = [
        [*inner.inputs, last] for inner, last in either_order(node, "add") if inner.op == "add"
    ]
    for terms in (*groupings, list(node.inputs)):
        biases = [
            x
            for x in terms
            if x.is_constant and x.shape in (node.shape[-1:], (1, *node.shape[-1:]))
        ]
        others = [x for x in terms if x not in biases]
        for product, x in (others, others[::-1]) if len(others) == 2 else ():
            for start, fc in either_order(product, "mul"):
                is_dot = fc.op == "linear" and fc.shape[-1] == 1 and fc.input("input") is x
                if (
                    is_dot
                    and start.shape == x.shape == node.shape
                    and all(c.is_constant for c in fc.inputs[1:])
                ):
                    return start, fc, biases[0] if biases else None
    return None


def _is_crossed_again(graph: Graph, node: Node, start: Node) -> bool:
    """Whether a longer match ends a few nodes further on."""
    frontier = [node]
    for _ in range(4):
        frontier = [reader for x in frontier for reader in graph.readers(x)]
        layers = filter(None, map(_cross_layer, frontier))
        if any(layer[0] is start for layer in layers):
            return not graph.is_output(node)
    return False
