"""Layer, RMS and group norm. Batch norm has become a scale and a shift by now."""

import math

from fusion_backend import native
from fusion_backend.graph import Node
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.table import lowers
from fusion_backend.runtime.units import Unit
from fusion_backend.runtime.views import View


def _affine(builder: PlanBuilder, node: Node, width: int) -> tuple[View | None, View | None]:
    given = [builder.dense(builder.reshape(builder.view(x), (width,))) for x in node.inputs[1:]]
    weight, bias, *_ = *given, None, None
    return weight, bias


@lowers("layer_norm rms_norm")
def _normalize(builder: PlanBuilder, unit: Unit) -> None:
    node = unit.lead
    shape, terms = builder.shape(node), unit.nodes[0].inputs if unit.nodes[1:] else node.inputs[:1]
    views = [builder.view(term).expand(shape) for term in terms]
    split = len(shape) - node.attrs["rank"]
    matrix = (math.prod(shape[:split]), math.prod(shape[split:]))

    # Rows are taken in the order in which they lie, which need not be that of the axes.
    model = min(views, key=lambda view: view.is_broadcast)
    order = [*(axis for axis in model.order if axis < split), *range(split, len(shape))]
    out = builder.destination(node, order)
    if (rows := out.permute(order).reshape(matrix)) is None or rows.strides[1] != 1:
        out = builder.allocate(node.dtype, shape, order)
        rows = builder.reshape(out.permute(order), matrix)
    source, residual, *_ = *(_rows(builder, view.permute(order), matrix) for view in views), None
    assert source is not None

    affine, eps = _affine(builder, node, matrix[1]), node.attrs["eps"]
    centers, threads = node.op == "layer_norm", builder.threads(2 * out.size)
    step = native.normalize(
        source,
        residual,
        *affine,
        eps,
        centers,
        rows,
        threads,
        builder.context.options.safe_accumulation,
    )
    builder.emit(step, " ".join(inner.op for inner in unit.nodes))
    builder.bind(node, out)


def _rows(builder: PlanBuilder, view: View, matrix: tuple[int, int]) -> View:
    rows = builder.reshape(view, matrix)
    return rows if rows.strides[1] == 1 else builder.dense(rows)


@lowers("group_norm")
def _group_norm(builder: PlanBuilder, unit: Unit) -> None:
    node, attrs = unit.lead, builder.attrs(unit.lead)
    batch, channels, *spatial = shape = builder.shape(node)
    source = builder.reshape(
        builder.view(node.input("input")), (batch, channels, math.prod(spatial))
    )
    out = builder.allocate(node.dtype, source.shape, None if source.is_broadcast else source.order)
    affine, threads = _affine(builder, node, channels), builder.threads(2 * out.size)
    builder.emit(native.group_norm(source, attrs["groups"], *affine, attrs["eps"], out, threads))
    builder.bind(node, builder.reshape(out, shape))
