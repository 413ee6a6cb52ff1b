"""How recommenders cross their features."""

import functools
from typing import Any, NamedTuple, cast

from fusion_backend.plugin import (
    Graph,
    Match,
    Node,
    Rooted,
    apply,
    derived,
    either_order,
    recipe,
    require,
    reshape,
)
from fusion_patterns.algebra import squared


class DotInteraction(Rooted):
    """DLRM's (T Tt)[:, i, j], with the pairs picked by one flat index."""

    name = "dot_interaction"

    def match(self, root: Node, graph: Graph) -> Match | None:
        if root.op != "index" or root.attrs["axes"] != (1, 2) or root.inputs[0].op != "matmul":
            return None
        product, first, second = root.inputs
        if len(product.shape) != 3:
            return None
        batch, rows, columns = product.shape
        require(first.is_constant and second.is_constant, "the pairs are computed at run time")
        require(isinstance(rows, int) and isinstance(columns, int), "the number of fields is free")
        rows, columns = cast(tuple[int, int], (rows, columns))
        for index, size in ((first.value, rows), (second.value, columns)):
            require(((index >= -size) & (index < size)).all(), "a pair is out of range")
        flatten = functools.partial(_flat_index, rows, columns)
        pairs = derived(flatten, first, second, shape=root.shape[1:], dtype="int64")
        flat = reshape(product, (batch, rows * columns))
        result = apply("index", flat, pairs, shape=root.shape, axes=(1,), wrap=False)
        return Match(product.inputs, result)


@recipe("flat_index")
def _flat_index(rows: int, columns: int, first: Any, second: Any) -> Any:
    return first % rows * columns + second % columns


class FactorizationMachine(Rooted):
    """sum(x)**2 - sum(x**2) over the fields. The second is a norm, so x**2 is never stored."""

    name = "factorization_machine"

    def match(self, root: Node, graph: Graph) -> Match | None:
        if root.op != "sub" or not (total := squared(root.input("input"))):
            return None
        squares = root.input("other")
        if not total.op == squares.op == "sum":
            return None
        if squared(squares.input("input")) is not total.input("input"):
            return None
        require(total.attrs == squares.attrs, "the two sums are over different axes")
        length = apply("norm", total.inputs[0], shape=total.shape, order=2, **total.attrs)
        return Match(total.inputs, apply("sub", apply("square", total), apply("square", length)))


class _Cross(NamedTuple):
    """One layer: start * fc(x) + bias + x."""

    start: Node
    fc: Node
    bias: Node | None


class CrossLayers(Rooted):
    """DCN's x' = x0 (w . x) + b + x, for any number of layers, each a dot product and one pass.

    Algebra could get all the dot products from x0 at once, but not eager's NaNs and infinities.
    """

    name = "cross_layers"

    def match(self, root: Node, graph: Graph) -> Match | None:
        layers: list[_Cross] = []
        x, start = root, None
        while x is not start and (layer := _cross_layer(x)) and start in (None, layer.start):
            layers.insert(0, layer)
            x, start = layer.fc.input("input"), layer.start
        if start is None or x is not start or _is_crossed_again(graph, root, start):
            return None
        return Match((start,), _crossed(start, layers), {"layers": len(layers)})


def _crossed(start: Node, layers: list[_Cross]) -> Node:
    x = start
    for _, fc, bias in layers:
        term = apply("mul", start, apply("linear", x, *fc.inputs[1:], shape=fc.shape))
        x = apply("add", apply("add", term, bias) if bias else term, x)
    return x


def _cross_layer(node: Node) -> _Cross | None:
    """The layer that ends at `node`, with its three terms in any order."""
    if node.op != "add":
        return None
    vectors = (node.shape[-1:], (1, *node.shape[-1:]))
    groupings = [[*inner.inputs, x] for inner, x in either_order(node, "add") if inner.op == "add"]
    for terms in (*groupings, node.inputs):
        biases = [x for x in terms if x.is_constant and x.shape in vectors]
        others = [x for x in terms if x not in biases]
        for product, x in (others, others[::-1]) if len(others) == 2 else ():
            for start, fc in either_order(product, "mul"):
                if _is_dot(fc, x) and start.shape == x.shape == node.shape:
                    return _Cross(start, fc, biases[0] if biases else None)
    return None


def _is_dot(fc: Node, x: Node) -> bool:
    """Whether `fc` is the product of `x` with one constant vector."""
    if fc.op != "linear" or fc.shape[-1] != 1:
        return False
    return fc.input("input") is x and all(weight.is_constant for weight in fc.inputs[1:])


def _is_crossed_again(graph: Graph, node: Node, start: Node) -> bool:
    """Whether a longer match ends a few nodes further on. A layer reads its input twice."""
    if graph.is_output(node) or len(graph.readers(node)) > 2:
        return False
    frontier = [node]
    for _ in range(4):
        frontier = [reader for x in frontier for reader in graph.readers(x)]
        if any(layer.start is start for layer in filter(None, map(_cross_layer, frontier))):
            return True
    return False
