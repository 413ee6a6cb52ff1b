"""Activations that a model writes out by hand, turned back into one op.

    gelu(x)      = x / 2 * (1 + erf(x / sqrt(2)))
    gelu_tanh(x) = x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))
    silu(x)      = x * sigmoid(x)

Products and sums come in any order and grouping, so each is multiplied out before it is compared.
"""

import math

from fusion_backend.plugin import (
    Graph,
    Node,
    apply,
    scalar,
)
from fusion_patterns.algebra import FLOATS, is_near, with_scalar

_Polynomial = dict[int, float]  # the coefficient of each power
_MAX_DEPTH = 6

_ROOT = math.sqrt(2 / math.pi)
_GELUS = {"erf": ("none", {1: math.sqrt(0.5)}), "tanh": ("tanh", {1: _ROOT, 3: _ROOT * 0.044715})}


def name_activations(graph: Graph) -> Graph:
    return graph.rewrite(lambda node, inputs: _activation(node.replace(inputs=inputs)))


def _activation(node: Node) -> Node | None:
    if node.op not in ("mul", "div") or node.dtype not in FLOATS:
        return None
    factor, others = _factors(node, _MAX_DEPTH)
    for x, gate in (others, others[::-1]) if len(others) == 2 else ():
        if x.shape != node.shape:
            continue
        if gate.op == "sigmoid" and gate.inputs == (x,) and factor == 1:
            return apply("silu", x)
        curve, one = with_scalar(gate, "add") or (gate, 0)
        if curve.op in _GELUS and one == 1 and is_near(factor, 0.5):
            approximate, wanted = _GELUS[curve.op]
            found = _polynomial(curve.inputs[0], x, _MAX_DEPTH) or {}
            if found.keys() == wanted.keys() and all(is_near(found[n], wanted[n]) for n in found):
                return apply("gelu", x, approximate=approximate)
    return None


def _factors(node: Node, depth: int) -> tuple[float, list[Node]]:
    """A product as a number and its other factors."""
    if depth and (scaled := with_scalar(node, "mul")):
        factor, others = _factors(scaled[0], depth - 1)
        return factor * scaled[1], others
    if depth and node.op == "mul":
        (a, left), (b, right) = (_factors(x, depth - 1) for x in node.inputs)
        return a * b, left + right
    return 1.0, [node]


def _polynomial(node: Node, x: Node, depth: int) -> _Polynomial | None:
    if node is x:
        return {1: 1.0}
    if (number := scalar(node)) is not None:
        return {0: number}
    if not depth or node.op not in ("add", "mul", "div", "square", "pow"):
        return None
    parts = [_polynomial(source, x, depth - 1) for source in node.inputs]
    first, second = parts[0], parts[-1]
    if first is None or second is None:
        return None
    if node.op == "add":
        return {n: first.get(n, 0) + second.get(n, 0) for n in first.keys() | second.keys()}
    if node.op == "div":
        return _times(first, {0: 1 / second[0]}) if list(second) == [0] and second[0] else None
    if node.op == "pow":
        return _times(first, _times(first, first)) if second == {0: 3} else None
    return _times(first, second)


def _times(first: _Polynomial, second: _Polynomial) -> _Polynomial:
    result: _Polynomial = {}
    for m, a in first.items():
        for n, b in second.items():
            result[m + n] = result.get(m + n, 0) + a * b
    return result
