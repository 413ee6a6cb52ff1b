"""Normalisations, with the sums before them, and those that a model writes out by hand.

rms_norm(x)   = x / sqrt(mean(x**2) + eps) * weight
layer_norm(x) = rms_norm(x - mean(x)) + bias

With a sum in place of the mean of squares, as in DIN's Dice, the weight takes a constant factor.
"""

import operator
from typing import NamedTuple, cast

from fusion_backend.plugin import (
    Graph,
    Match,
    Node,
    Rooted,
    apply,
    constant,
    derived,
    either_order,
    require,
)
from fusion_patterns.algebra import squared, with_scalar, without_expand
from fusion_patterns.lookups import LOOKUPS

_NORMS = ("layer_norm", "rms_norm")


class ResidualLayerNorm(Rooted):
    """norm(x + y), with the sum never stored."""

    name = "residual_layer_norm"

    def match(self, root: Node, graph: Graph) -> Match | None:
        if root.op not in _NORMS or (total := root.input("input")).op != "add":
            return None
        return Match((*total.inputs, *root.inputs[1:]), root)


class EmbeddingLayerNorm(Rooted):
    """norm(a sum of lookups): the rows are added up as they are read."""

    name = "embedding_layer_norm"

    def match(self, root: Node, graph: Graph) -> Match | None:
        if root.op not in _NORMS:
            return None
        operands, lookups, pending = [*root.inputs[1:]], 0, [root.input("input")]
        while pending:
            node = pending.pop()
            if node.op == "add" and graph.is_private(node):
                pending += dict.fromkeys(node.inputs)  # or each x + x would double the walk
            elif node.op in LOOKUPS and graph.is_private(node):
                operands, lookups = [*operands, *node.inputs], lookups + 1
            else:
                operands.append(node)
        return Match(tuple(operands), root, {"lookups": lookups}) if lookups else None


def _summed(node: Node) -> tuple[Node, float] | None:
    """(x, c) if `node` is c times the mean of x over its last axis, with that axis kept."""
    shape, node = without_expand(node).shape, without_expand(node)
    node = node.input("input") if node.op == "reshape" else node
    if node.op not in ("mean", "sum"):
        return None
    x = node.input("input")
    if node.attrs["axes"] != (len(x.shape) - 1,) or shape != (*x.shape[:-1], 1):
        return None
    count = 1 if node.op == "mean" else x.shape[-1]
    return (x, count) if isinstance(count, int) and count else None


def _mean_of(node: Node) -> Node | None:
    found = _summed(node)
    return found[0] if found and found[1] == 1 else None


def _mean_square(node: Node) -> tuple[Node, float, float] | None:
    """(x, c, eps) if `node` is c (mean(x**2) + eps). The eps may be added before or after a sum."""
    total, after = with_scalar(node, "add") or (node, None)
    if not (found := _summed(total)):
        return None
    terms, count = found
    squares, before = with_scalar(terms, "add") or (terms, None)
    if (before is None) == (after is None) or not (x := squared(squares)):
        return None
    return x, count, (before or 0) + (after or 0) / count


class _Normalised(NamedTuple):
    x: Node
    weight: Node | None
    eps: float


def _divided_by_rms(node: Node) -> _Normalised | None:
    """x / sqrt(mean(x**2) + eps), with any weight applied before or after the division."""
    node, weight = _with_vector(node, "mul")
    ways = [(x, root, "rsqrt") for x, root in either_order(node, "mul")]
    ways += [(node.input("input"), node.input("other"), "sqrt")] if node.op == "div" else []
    for numerator, root, op in ways:
        if root.op != op or not (found := _mean_square(root.input("input"))):
            continue
        x, count, eps = found
        unweighted, early_weight = _with_vector(numerator, "mul")
        if numerator is x or (unweighted is x and not weight):
            weight = weight if numerator is x else early_weight
            return _Normalised(x, _divided(weight, count**0.5, x), eps)
    return None


def _divided(weight: Node | None, divisor: float, x: Node) -> Node | None:
    if divisor == 1:
        return weight
    weight = weight or constant([1.0] * cast(int, x.shape[-1]), x.dtype)
    return derived(operator.truediv, weight, constant(divisor, "float32"), shape=weight.shape)


def _with_vector(node: Node, op: str) -> tuple[Node, Node | None]:
    """(x, v) if `node` is x `op` v for a constant v along the last axis, else (node, None)."""
    for x, vector in either_order(node, op):
        if vector.is_constant and vector.shape == node.shape[-1:] and x.shape == node.shape:
            return x, vector
    return node, None


def _continues(graph: Graph, node: Node, op: str) -> bool:
    """Whether the match goes on: the node's one reader applies a vector to it."""
    return graph.is_private(node) and _with_vector(graph.readers(node)[0], op)[1] is not None


class RmsNorm(Rooted):
    name = "rms_norm"

    def match(self, root: Node, graph: Graph) -> Match | None:
        if not (found := _divided_by_rms(root)):
            return None
        x, weight, eps = found
        if not weight and _continues(graph, root, "mul"):
            return None
        return Match((x,), apply("rms_norm", x, weight, rank=1, eps=eps), {"eps": eps})


class WrittenOutLayerNorm(Rooted):
    name = "layer_norm"

    def match(self, root: Node, graph: Graph) -> Match | None:
        unshifted, bias = _with_vector(root, "add")
        if not (found := _divided_by_rms(unshifted)):
            return None
        centred, weight, eps = found
        if bias and not weight:
            return None
        if not bias and _continues(graph, root, "add" if weight else "mul"):
            return None
        if centred.op != "sub" or _mean_of(centred.input("other")) is not centred.input("input"):
            return None
        x = centred.input("input")
        return Match((x,), apply("layer_norm", x, weight, bias, rank=1, eps=eps), {"eps": eps})


class L2Normalize(Rooted):
    """x / max(|x|, eps): one pass for the lengths, and one for all the rest."""

    name = "l2_normalize"

    def match(self, root: Node, graph: Graph) -> Match | None:
        if root.op != "div":
            return None
        x, divisor = root.input("input"), without_expand(root.input("other"))
        length = divisor.input("input") if divisor.op == "clamp" else divisor
        if length.op != "norm" or length.inputs != (x,):
            return None
        require(length.attrs["order"] == 2, "the norm is not of order 2")
        axes = length.attrs["axes"]
        is_aligned = length.attrs["keepdim"] or axes == tuple(range(len(axes)))
        require(is_aligned, "the lengths are broadcast along other axes than their own")
        if divisor is not length:
            divisor = apply("clamp", apply("expand", length, shape=root.shape), **divisor.attrs)
        return Match((x,), apply("div", x, divisor), {"axes": axes})
