"""int8 as float32 arithmetic, with the roundings written out.

This is what the int8 kernels are checked against, and what runs where there are none. A quantized
value is held as a whole number in float32, so that a NaN or an infinity can stay what it is.
"""

import math
from collections.abc import Callable

import numpy as np

from fusion_backend.graph import Array, Graph, Node
from fusion_backend.graph.build import apply, cast, constant, derived
from fusion_backend.ops import MOVERS, QUANTIZERS
from fusion_backend.ops.elementwise import LEAST_PEAK
from fusion_backend.runtime.groups import adopted, rewrite


def emulate_int8(graph: Graph) -> Graph:
    """`graph` without int8 ops. Its inputs and outputs keep their dtypes."""
    outputs = zip(rewrite(graph, _in_floats).outputs, graph.outputs, strict=True)
    return Graph(graph.inputs, [adopted(cast(x, old.dtype), old) for x, old in outputs])


def _in_floats(node: Node, inputs: tuple[Node, ...]) -> Node:
    if node.op in QUANTIZERS:
        return emulated(node, inputs)
    pairs = list(zip(inputs, node.inputs, strict=True))
    if node.op in MOVERS and any(x.dtype != old.dtype for x, old in pairs):
        wide = [cast(x, "float32") if old.dtype == node.dtype else x for x, old in pairs]
        return node.replace(inputs=tuple(wide), dtype="float32", _group=None)
    return node.replace(inputs=tuple(cast(x, old.dtype) for x, old in pairs), _group=None)


def emulated(node: Node, inputs: tuple[Node, ...]) -> Node:
    """One int8 op, on `inputs`."""
    return _FORMS[node.op](node, *inputs)


def _with(op: str, x: Node, other: Node | float | None) -> Node:
    if other is None:
        return x
    return apply(op, x, other if isinstance(other, Node) else constant(other, "float32"))


def _quantize(node: Node, x: Node, factors: Node | None = None) -> Node:
    limits, x = np.iinfo(node.dtype), _with("mul", x, factors)
    steps = apply("round", _with("mul", x, 1 / node.attrs["scale"]))
    steps = _with("add", steps, node.attrs["zero_point"] or None)
    steps = apply("clamp", steps, min=float(limits.min), max=float(limits.max))
    return apply("where", _with("lt", apply("abs", x), math.inf), steps, x)


def _dequantize(node: Node, q: Node, factors: Node | None = None) -> Node:
    steps = _with("sub", cast(q, "float32"), node.attrs["zero_point"] or None)
    return _with("mul", _with("mul", steps, node.attrs["scale"]), factors)


def _dequantize_rows(node: Node, weight: Node, scales: Node) -> Node:
    return derived(_scale_rows, weight, scales, shape=weight.shape, dtype="float32")


def _scale_rows(weight: Array, scales: Array) -> Array:
    return np.multiply(weight, scales.reshape(-1, *[1] * (weight.ndim - 1)), dtype=np.float32)


def _round_rows(node: Node, x: Node, factors: Node | None = None) -> Node:
    x = _with("mul", x, factors)
    peak = apply("amax", apply("abs", x), axes=(len(x.shape) - 1,), keepdim=True)
    peak = apply("clamp", peak, min=LEAST_PEAK, max=None)
    up, down = apply("div", constant(127, "float32"), peak), _with("div", peak, 127)
    return apply("mul", apply("round", apply("mul", x, up)), down)


_FORMS: dict[str, Callable[..., Node]] = {
    "quantize": _quantize,
    "dequantize": _dequantize,
    "dequantize_rows": _dequantize_rows,
    "round_rows": _round_rows,
}
