"""Elementwise nodes, any number of them in one pass over memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusion_backend import native
from fusion_backend._util.decline import require
from fusion_backend.graph import Node, dtypes
from fusion_backend.graph.int8 import quant_params
from fusion_backend.ops import OPS
from fusion_backend.ops.dims import dims_in
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.table import lowers
from fusion_backend.runtime.units import Unit
from fusion_backend.runtime.views import View

_ARITHMETIC = dtypes.INTEGERS | {"float32", "bool"}
_DIVISIONS = {"floor_divide", "trunc_divide", "remainder", "fmod"}
_FOR_INTEGERS = _DIVISIONS | {
    *("where", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not"),
    *("left_shift", "right_shift"),
    *("add", "sub", "mul", "neg", "abs", "square", "maximum", "minimum", "relu", "clamp"),
}
_CONVERSIONS = {"cast", "quantize", "dequantize"}
_CHEAP = _FOR_INTEGERS - _DIVISIONS | _CONVERSIONS


def _check(node: Node) -> None:
    if node.op in _CONVERSIONS:
        return
    dtype = node.inputs[-1].dtype
    is_known = dtype == "float32" or (dtype in _ARITHMETIC and node.op in _FOR_INTEGERS)
    require(is_known, f"we have no {dtype} kernel for it")
    require(not any(dims_in(node.attrs)), "an attribute of it depends on a free size")
    if node.op in _DIVISIONS and dtype != "float32":
        divisor = node.input("other")
        is_safe = divisor.is_constant and divisor.value.all()
        require(is_safe, "its integer divisor may be 0, on which torch raises")


@dataclass(frozen=True)
class _Pass:
    formula: native.Formula
    inputs: tuple[Node, ...]
    cost: int  # for each element, in copies


def _compile(nodes: Sequence[Node]) -> _Pass:
    reads = dict.fromkeys(source for node in nodes for source in node.inputs if source not in nodes)
    inputs = [x for x in reads if not _is_literal(x)] or list(reads)[:1]
    values = {node: index for index, node in enumerate(inputs)}
    instructions: list[native.Instruction] = []

    def add(op: str, dtype: str, *operands: int, immediates: Sequence[Any] = ()) -> int:
        instructions.append((op, dtype, operands, tuple(immediates)))
        return len(inputs) + len(instructions) - 1

    def literal(value: Any, dtype: str) -> int:
        return add(
            "constant", dtype, immediates=[float(value) if dtype == "float32" else int(value)]
        )

    def value(node: Node) -> int:
        if node not in values:
            values[node] = literal(node.value.item(), node.dtype)
        return values[node]

    def translate(node: Node) -> int:
        x, dtype = value(node.inputs[0]), node.dtype
        if node.op == "clamp":
            for op, bound in (("maximum", node.attrs["min"]), ("minimum", node.attrs["max"])):
                x = x if bound is None else add(op, dtype, x, literal(bound, dtype))
            return x
        if node.op == "pow" and _is_literal(node.inputs[1]) and node.inputs[1].value.item() == 3:
            return add("mul", dtype, add("square", dtype, x), x)
        op, immediates = spelling(node)
        if op == "quantize" and node.inputs[1:]:
            scaled = add("mul", "float32", x, value(node.inputs[1]))
            return add(op, dtype, scaled, immediates=immediates)
        if op == "dequantize" and node.inputs[1:]:
            factors = value(node.inputs[1])
            return add("mul", dtype, add(op, dtype, x, immediates=immediates), factors)
        return add(op, dtype, *map(value, node.inputs), immediates=immediates)

    for node in nodes:
        values[node] = translate(node)
    formula = native.Formula([node.dtype for node in inputs], instructions)
    return _Pass(formula, tuple(inputs), sum(1 if node.op in _CHEAP else 4 for node in nodes))


def spelling(node: Node) -> tuple[str, tuple[float | int, ...]]:
    """The native instruction's name, and its immediates."""
    if node.op == "gelu":
        return "gelu_tanh" if node.attrs["approximate"] == "tanh" else "gelu", ()
    if node.op in ("quantize", "dequantize"):
        return node.op, quant_params(node)
    return node.op, tuple(float(node.attrs[name]) for name in OPS[node.op].attrs)


def _is_literal(node: Node) -> bool:
    return node.is_constant and node.dtype in _ARITHMETIC and all(size == 1 for size in node.shape)


def run_elementwise(
    builder: PlanBuilder, nodes: Sequence[Node], out: View, views: Mapping[Node, View] | None = None
) -> None:
    """Compute `nodes` in one step, and write the last to `out`, which may be one of its inputs.

    `views` gives values that are not bound, such as a layer's result before its post-ops.
    """
    compiled = builder.context.cached(("pass", *nodes), lambda: _compile(nodes))
    inputs = [((views or {}).get(x) or builder.view(x)).expand(out.shape) for x in compiled.inputs]
    threads = builder.threads(out.size * compiled.cost)
    step = native.elementwise(compiled.formula, inputs, out, threads)
    builder.emit(step, " ".join(node.op for node in nodes))


@lowers([op for op, row in OPS.items() if row.kind == "elementwise"], _check)
def _elementwise(builder: PlanBuilder, unit: Unit) -> None:
    shape = builder.shape(unit.result)
    sources = (builder.view(node) for node in unit.inputs if not node.is_constant)
    # The result lies as its first whole input does, so channels-last is carried on.
    model = next((view for view in sources if view.shape == shape and not view.is_broadcast), None)
    out = builder.destination(unit.result, model.order if model else None)
    run_elementwise(builder, unit.nodes, out)
    builder.bind(unit.result, out)


def convert(builder: PlanBuilder, view: View, dtype: str) -> View:
    """`view` as `dtype`: itself, or else a copy."""
    if view.dtype == dtype:
        return view
    out = builder.allocate(dtype, view.shape, None if view.is_broadcast else view.order)
    formula = native.Formula([view.dtype], [("cast", dtype, (0,), ())])
    builder.emit(native.elementwise(formula, [view], out, builder.threads(out.size)), "cast")
    return out
