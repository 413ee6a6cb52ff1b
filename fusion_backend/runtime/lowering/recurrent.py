"""Recurrent layers. One step loops over time."""

from fusion_backend import native
from fusion_backend._util.decline import require
from fusion_backend.graph import Node
from fusion_backend.ops.recurrent import GATES
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers.panels import own_panels
from fusion_backend.runtime.lowering.table import lowers
from fusion_backend.runtime.units import Unit
from fusion_backend.runtime.views import View


def _projection(node: Node) -> Node | None:
    return node.optional_input("projection") if node.op == "lstm" else None


def _check(node: Node) -> None:
    dtype = node.input("input").dtype
    require(dtype == "float32", f"we have no {dtype} kernel for it")
    for matrix in filter(None, (node.input("weight"), _projection(node))):
        require(matrix.is_constant, "the weight is computed at run time")
        require(all(matrix.shape), "it has no units")


@lowers(GATES, _check)
def _recurrent(builder: PlanBuilder, unit: Unit) -> None:
    node = unit.lead

    def rows(name: str) -> View:
        view = builder.view(node.input(name))
        return view if view.strides[-1] == 1 else builder.dense(view)

    gates, bias = rows("input"), rows("bias")
    names = ("hidden", "cell") if node.op == "lstm" else ("hidden",)
    initial = [builder.view(node.input(name)) for name in names]
    last = [builder.allocate("float32", state.shape) for state in initial]
    out = None
    if every := next((part for part in unit.outputs if part.attrs["index"] == 0), None):
        out = builder.destination(every, (*gates.select(2, 0).order, 2))
        out = out if out.strides[-1] == 1 else builder.allocate("float32", out.shape)
    lengths, projection = node.optional_input("lengths"), _projection(node)
    weights = own_panels(builder, node.input("weight"))
    cell = node.attrs.get("activation", node.op)
    step = native.recurrent(
        cell,
        gates,
        weights,
        bias,
        own_panels(builder, projection) if projection else None,
        builder.view(lengths) if lengths else None,
        node.attrs["reverse"],
        list(zip(initial, last, strict=True)),
        out,
        builder.threads(4 * gates.size),
    )
    builder.emit(step, cell, [("the length", "is not from 1 to that of the padded sequences")])
    for part in unit.outputs:
        result = (out, *last)[part.attrs["index"]]
        assert result is not None
        builder.bind(part, result)
