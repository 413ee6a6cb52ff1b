"""Views, which cost nothing, and the ops that only move or make data."""

from collections.abc import Mapping, Sequence
from typing import Any

from fusion_backend import native
from fusion_backend._util.decline import require
from fusion_backend.graph import Node
from fusion_backend.graph.build import constant
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.elementwise import convert
from fusion_backend.runtime.lowering.table import any_dtype, lowers
from fusion_backend.runtime.sizes import is_open
from fusion_backend.runtime.units import Unit
from fusion_backend.runtime.views import Reshaped, View


def apply_view(builder: PlanBuilder, node: Node, source: View) -> View:
    """What the view op `node` makes of `source`."""
    if node.op == "reshape":
        return builder.reshape(source, builder.shape(node))
    if node.op == "expand":
        return source.expand(builder.shape(node))
    attrs = builder.attrs(node)
    if node.op == "permute":
        return source.permute(attrs["axes"])
    return source.slice(**attrs) if node.op == "slice" else source.select(**attrs)


@lowers("reshape expand permute slice select", any_dtype)
def _view(builder: PlanBuilder, unit: Unit) -> None:
    node = unit.lead
    source = builder.lazy_view(node.inputs[0])
    result: View | Reshaped | None = None
    if node.op == "reshape" and not builder.schedule.is_fixed(node):
        base, shape = source.source if isinstance(source, Reshaped) else source, builder.shape(node)
        result = base.reshape(shape) or Reshaped(base, shape)
    elif node.op == "permute" and isinstance(source, Reshaped):
        result = source.permute(node.attrs["axes"])
    builder.bind(node, result or apply_view(builder, node, builder.view(node.inputs[0])))


@lowers("concat stack", any_dtype)
def _join(builder: PlanBuilder, unit: Unit) -> None:
    node = unit.lead
    sources = [builder.view(source) for source in node.inputs]
    largest = max(sources, key=lambda view: view.size)
    keeps_layout = node.op == "concat" and not largest.is_broadcast
    out = builder.destination(node, largest.order if keeps_layout else None)
    pairs = list(zip(sources, builder.parts(node, out), strict=True))
    in_place = sum(source.slot == out.slot for source in sources)
    builder.copy(pairs, f"concat; {in_place} of {len(pairs)} parts were written in place")
    builder.bind(node, out)


def _filled(builder: PlanBuilder, value: Any, dtype: str, shape: tuple[int, ...]) -> View:
    if is_open(value) and dtype in ("int64", "float32"):  # which hold any size
        return convert(builder, _counted(builder, value, 0, 1), dtype).select(0, 0).expand(shape)
    value = int(value) if is_open(value) else value
    return builder.constant(constant(value, dtype).value, dtype).expand(shape)


def _counted(builder: PlanBuilder, start: int, step: int, length: int) -> View:
    out = builder.allocate("int64", (length,))
    builder.emit(native.arange(start, step, out))
    return out


def _check_fill(node: Node) -> None:
    require(node.dtype != "bfloat16", "we have no bfloat16 kernel for it")
    value = node.attrs["value"]
    wraps = node.dtype == "uint8" and isinstance(value, int | float) and value < 0
    require(not wraps, "its value wraps around")


@lowers("full", _check_fill)
def _full(builder: PlanBuilder, unit: Unit) -> None:
    node = unit.lead
    value = builder.attrs(node)["value"]
    builder.bind(node, _filled(builder, value, node.dtype, builder.shape(node)))


@lowers("arange", any_dtype)
def _arange(builder: PlanBuilder, unit: Unit) -> None:
    attrs, (length,) = builder.attrs(unit.lead), builder.shape(unit.lead)
    start, step = (x if is_open(x) else int(x) for x in (attrs["start"], attrs["step"]))
    builder.bind(unit.lead, _counted(builder, start, step, length))


@lowers("pad", _check_fill)
def _pad(builder: PlanBuilder, unit: Unit) -> None:
    node = unit.lead
    source = builder.view(node.input("input"))
    attrs: Mapping[str, Any] = builder.attrs(node)
    out = builder.destination(node, None if source.is_broadcast else source.order)
    for axis, (before, after) in enumerate(zip(attrs["before"], attrs["after"], strict=True)):
        # A negative amount crops.
        source = source.slice(axis, max(-before, 0), max(source.shape[axis] + min(after, 0), 0))
    starts = [max(before, 0) for before in attrs["before"]]
    pad_into(builder, source, out, starts, _filled(builder, attrs["value"], node.dtype, ()))
    builder.bind(node, out)


def pad_into(
    builder: PlanBuilder, source: View, out: View, starts: Sequence[int], fill: View
) -> None:
    """Copy `source` into `out` at `starts`, and the scalar `fill` all around it."""
    inner, borders = out, []
    for axis, (start, size) in enumerate(zip(starts, source.shape, strict=True)):
        borders += [inner.slice(axis, 0, start), inner.slice(axis, start + size, None)]
        inner = inner.slice(axis, start, start + size)
    builder.copy([(source, inner), *((fill.expand(part.shape), part) for part in borders)], "pad")
