"""int8 as float32 arithmetic, with the roundings written out.

This is what the int8 kernels are checked against, and what runs where there are none. A quantized
value is held as a whole number in float32, so that a NaN or an infinity can stay what it is.
"""

import math
from typing import Any

import numpy as np

from fusion_backend.graph import Array, Graph, Node
from fusion_backend.graph.build import apply, constant, derived
from fusion_backend.graph.ops import INT8_OPS, LEAST_PEAK, MOVERS

_FULL = "float32"


def emulate_int8(graph: Graph) -> Graph:
    """`graph` without int8 ops. Its inputs and outputs keep their dtypes."""

    def emulate(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op in INT8_OPS:
            return emulated(node, inputs)
        write = _Writer(node)
        is_widened = any(x.dtype != old.dtype for x, old in zip(inputs, node.inputs, strict=True))
        if is_widened and node.op in MOVERS:
            pairs = zip(inputs, node.inputs, strict=True)
            wide = [write.cast(x, _FULL) if old.dtype == node.dtype else x for x, old in pairs]
            return node.replace(inputs=tuple(wide), dtype=_FULL)
        return node.replace(inputs=tuple(map(write.cast, inputs, (x.dtype for x in node.inputs))))

    outputs = zip(graph.replay(graph.inputs, emulate), graph.outputs, strict=True)
    return Graph(graph.inputs, [_Writer(old).cast(x, old.dtype) for x, old in outputs])


def emulated(node: Node, inputs: tuple[Node, ...]) -> Node:
    """One int8 op, on `inputs`."""
    result: Node = _FORMS[node.op](_Writer(node), *inputs)
    return result


class _Writer:
    """Makes nodes under the name of the one that they stand for."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __call__(self, op: str, *inputs: Node | float, **attrs: Any) -> Node:
        sources = (x if isinstance(x, Node) else constant(x, _FULL) for x in inputs)
        new = apply(op, *sources, **attrs)
        return new.replace(name=self.node.name, module_path=self.node.module_path)

    def cast(self, value: Node, dtype: str) -> Node:
        return value if value.dtype == dtype else self("cast", value, dtype=dtype)

    def times(self, value: Node, factors: Node | None) -> Node:
        return value if factors is None else self("mul", value, factors)


def _quantize(write: _Writer, x: Node, factors: Node | None = None) -> Node:
    attrs, limits, x = write.node.attrs, np.iinfo(write.node.dtype), write.times(x, factors)
    steps = write("round", write("mul", x, 1 / attrs["scale"]))
    steps = write("add", steps, attrs["zero_point"]) if attrs["zero_point"] else steps
    steps = write("clamp", steps, min=float(limits.min), max=float(limits.max))
    return write("where", write("lt", write("abs", x), math.inf), steps, x)


def _dequantize(write: _Writer, q: Node, factors: Node | None = None) -> Node:
    attrs, steps = write.node.attrs, write.cast(q, _FULL)
    steps = write("sub", steps, attrs["zero_point"]) if attrs["zero_point"] else steps
    return write.times(write("mul", steps, attrs["scale"]), factors)


def _dequantize_rows(write: _Writer, weight: Node, scales: Node) -> Node:
    wide = derived(_scale_rows, weight, scales, shape=weight.shape, dtype=_FULL)
    return wide.replace(attrs=weight.attrs)


def _scale_rows(weight: Array, scales: Array) -> Array:
    return np.multiply(weight, scales.reshape(-1, *[1] * (weight.ndim - 1)), dtype=np.float32)


def _round_rows(write: _Writer, x: Node, factors: Node | None = None) -> Node:
    x = write.times(x, factors)
    axes, shape = (len(x.shape) - 1,), (*x.shape[:-1], 1)
    peak = write("amax", write("abs", x), shape=shape, axes=axes, keepdim=True)
    peak = write("clamp", peak, min=LEAST_PEAK, max=None)
    up, down = write("div", 127, peak), write("div", peak, 127)
    return write("mul", write("round", write("mul", x, up)), down)


_FORMS: dict[str, Any] = {
    "quantize": _quantize,
    "dequantize": _dequantize,
    "dequantize_rows": _dequantize_rows,
    "round_rows": _round_rows,
}
