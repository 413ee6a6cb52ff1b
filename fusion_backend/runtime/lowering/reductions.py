"""Ops that work along axes."""

import math
from typing import Any

from fusion_backend import native
from fusion_backend._util.decline import require
from fusion_backend.graph import Node
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.table import lowers
from fusion_backend.runtime.units import Unit
from fusion_backend.runtime.views import ShapeError, View

_BESIDE_FLOAT32 = {
    "sum": {"int64"},
    "prod": {"int64"},
    "cumsum": {"int64"},
    "amax": {"int64", "bool"},
    "amin": {"int64", "bool"},
}


def _check(node: Node) -> None:
    known = {"float32", *_BESIDE_FLOAT32.get(node.op, ())}
    require(node.dtype in known, f"we have no {node.dtype} kernel for it")


@lowers("sum prod mean amax amin norm", _check)
def _reduce(builder: PlanBuilder, unit: Unit) -> None:
    node = unit.lead
    source, axes = builder.view(node.input("input")), node.attrs["axes"]
    if node.op in ("amax", "amin") and not source.size:
        raise ShapeError("an empty axis has no largest or smallest element")
    kept = out = builder.destination(node, source.order if node.attrs["keepdim"] else None)
    for axis in () if node.attrs["keepdim"] else axes:
        kept = kept.unsqueeze(axis)
    op: Any = f"norm{node.attrs['order']}" if node.op == "norm" else node.op.removeprefix("a")
    if op == "norm2" and source.size == out.size:
        op = "norm1"  # as in eager, so that a lone element is not lost in its square
    threads = builder.threads(source.size)
    builder.emit(
        native.reduce(op, source, axes, kept, threads, builder.context.options.safe_accumulation),
        op,
    )
    builder.bind(node, out)


@lowers("softmax log_softmax cumsum", _check)
def _along_axis(builder: PlanBuilder, unit: Unit) -> None:
    node = unit.lead
    source, axis = builder.view(node.input("input")), node.attrs["axis"]
    out = builder.destination(node, None if source.is_broadcast else source.order)
    if node.op == "cumsum":
        builder.emit(native.cumsum(source, axis, out, builder.threads(out.size)))
    else:
        is_log, threads = node.op == "log_softmax", builder.threads(4 * out.size)
        builder.emit(
            native.softmax(
                source, axis, is_log, out, threads, builder.context.options.safe_accumulation
            )
        )
    builder.bind(node, out)


def _check_sort(node: Node) -> None:
    dtype = node.input("input").dtype
    require(dtype in ("float32", "int64"), f"we have no {dtype} kernel for it")


@lowers("sort topk", _check_sort)
def _sort(builder: PlanBuilder, unit: Unit) -> None:
    source, attrs = builder.view(unit.lead.input("input")), builder.attrs(unit.lead)
    axis, shape = attrs["axis"], list(source.shape)
    if (k := attrs.get("k", shape[axis])) > shape[axis]:
        raise ShapeError(f"it takes the top {k} of {shape[axis]} elements")
    shape[axis] = k
    values, indices = (builder.allocate(dtype, shape) for dtype in (source.dtype, "int64"))
    if unit.lead.op == "sort":
        threads = builder.threads(16 * source.size)
        step = native.sort(source, axis, attrs["descending"], values, indices, threads)
    else:
        threads = builder.threads(source.size + 64 * values.size)
        order = attrs["largest"], attrs["sorted"]
        step = native.topk(source, axis, *order, values, indices, threads)
    builder.emit(step)
    for part in unit.outputs:
        builder.bind(part, (values, indices)[part.attrs["index"]])


def _check_search(node: Node) -> None:
    dtype = node.input("input").dtype
    require(dtype in ("float32", "float64", "int64"), f"we have no {dtype} kernel for it")


@lowers("searchsorted", _check_search)
def _searchsorted(builder: PlanBuilder, unit: Unit) -> None:
    node = unit.lead
    values, lines = map(builder.view, node.inputs)
    if len(lines.shape) > 1:
        lines = lines.unsqueeze(-2)
    lines, out = lines.expand((*values.shape, lines.shape[-1])), builder.destination(node)
    threads = builder.threads(16 * out.size)
    builder.emit(native.searchsorted(lines, values, node.attrs["right"], out, threads))
    builder.bind(node, out)


@lowers("cdist")
def _cdist(builder: PlanBuilder, unit: Unit) -> None:
    node = unit.lead
    out = builder.allocate("float32", builder.shape(node))
    outer = out.shape[:-2]

    def matrices(view: View) -> View:
        view = view if view.strides[-1] == 1 else builder.dense(view)
        sides = view.shape[-2:]
        return builder.reshape(view.expand((*outer, *sides)), (math.prod(outer), *sides))

    a, b = (matrices(builder.view(x)) for x in node.inputs)
    norm: Any = f"norm{node.attrs['order']}"
    threads = builder.threads(out.size * a.shape[2])
    builder.emit(native.distances(norm, a, b, matrices(out), threads), norm)
    builder.bind(node, out)
