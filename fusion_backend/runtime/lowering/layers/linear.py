"""Fully connected layers: oneDNN's inner product, or our own kernel on the same weights."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from fusion_backend import native
from fusion_backend.graph import Node
from fusion_backend.onednn import Arg, Implementation, Layout, PostOp
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.elementwise import convert
from fusion_backend.runtime.lowering.layers import sixteen_bit
from fusion_backend.runtime.lowering.layers.choice import Candidate, emit_best, threads_for
from fusion_backend.runtime.lowering.layers.layer import Layer, bias_of
from fusion_backend.runtime.lowering.layers.panels import (
    emit_fully_connected,
    own_panels,
    panel_geometry,
)
from fusion_backend.runtime.lowering.layers.primitives import (
    Operation,
    emit_operation,
    first_fast,
    library_of,
    packed,
)
from fusion_backend.runtime.lowering.table import lowers
from fusion_backend.runtime.units import Unit
from fusion_backend.runtime.views import View

# The weights keep, at every batch, the layout that oneDNN wants for this one.
_TYPICAL_ROWS = 256
# With fewer rows, reading the weights takes longer than multiplying by them.
_MEMORY_BOUND_ROWS = 4
# Our kernel is faster up to so many rows, as it costs less to start, and on weights that the
# second-level cache does not hold, as it fetches them ahead of their use.
_FEW_ROWS = 64
_CACHED_BYTES = 512 << 10
# With so few inputs or outputs, a layer is little more than one pass over its rows.
_THIN = 16
# oneDNN adds up more inputs than this less exactly than eager does.
_DEEP = 1024


def prefers_own_kernel(rows: int, depth: int, columns: int) -> bool:
    if native.isa() == "portable":
        return False
    if rows <= _FEW_ROWS or min(depth, columns) <= _THIN:
        return True
    return depth > _DEEP or 4 * depth * columns > _CACHED_BYTES


def work_of(rows: int, depth: int, columns: int) -> int:
    return max(rows, _MEMORY_BOUND_ROWS) * depth * max(columns, native.vector_lanes())


@lowers("linear", sixteen_bit.check_layer, needs_onednn=True)
def _linear(builder: PlanBuilder, unit: Unit) -> None:
    source = builder.view(unit.lead.input("input"))
    last = len(source.shape) - 1
    # Rows are taken in the order in which they lie, which need not be that of the axes.
    order = [*(axis for axis in source.order if axis != last), last]
    layer, depth = Layer(builder, unit, order), source.shape[last]
    source = builder.reshape(source.permute(order), (layer.rows, depth))
    if source.dtype != "float32" and depth:
        threads = threads_for(builder, work_of(layer.rows, depth, layer.channels))
        weights = library_of(builder).any_layout((layer.channels, depth), source.dtype)
        operation = functools.partial(_inner_product, builder, layer, source, weights, threads)
        if sixteen_bit.try_emit(builder, layer, operation):
            return
    product = _Product(layer, convert(builder, source, "float32"))

    sizes = layer.rows, depth, layer.channels
    prefer = "own" if prefers_own_kernel(*sizes) else "inner_product"
    candidates: dict[str, Candidate] = {}
    if depth == 0 or product.weight.is_constant:
        candidates["own"] = product.emit_own
    # Asking oneDNN what it has is a quarter of the time of a new plan, so not without need.
    may_win = prefer != "own" or builder.machine.tuner is not None
    if depth and (not candidates or (may_win and product.has_fast_inner_product(builder))):
        candidates["inner_product"] = product.emit_inner_product
    emit_best(builder, layer, candidates, prefer=prefer, work=work_of(*sizes), geometry=[depth])


class _Product:
    def __init__(self, layer: Layer, source: View) -> None:
        self.layer, self.source, self.weight = layer, source, layer.node.input("weight")

    def has_fast_inner_product(self, builder: PlanBuilder) -> bool:
        operation = self._operation(builder, builder.machine.threads)
        return first_fast(operation.implementations(())) is not None

    def emit_own(self, builder: PlanBuilder, threads: int) -> None:
        source = self.source if self.source.strides[1] == 1 else builder.dense(self.source)
        emit_fully_connected(builder, self.layer, source, self._panels(builder), threads)

    def emit_inner_product(self, builder: PlanBuilder, threads: int) -> None:
        emit_operation(builder, self.layer, self._operation(builder, threads))

    def _operation(self, builder: PlanBuilder, threads: int) -> Operation:
        weights = self._weights_layout(builder)
        return _inner_product(builder, self.layer, self.source, weights, threads, "float32")

    def _panels(self, builder: PlanBuilder) -> View:
        if self.source.shape[1] == 0:
            width = native.panel_width()
            return builder.constant(np.empty((-(-self.layer.channels // width), 0, width), "f"))
        layout = self._weights_layout(builder)
        if geometry := panel_geometry(layout):
            return packed(builder, self.weight, layout).window(*geometry)
        return own_panels(builder, self.weight)

    def _weights_layout(self, builder: PlanBuilder) -> Layout:
        shape = builder.shape(self.weight)
        if not self.weight.is_constant:
            return library_of(builder).strided(shape)
        return builder.machine.shared(("pinned", shape), lambda: _pin(builder, self.weight))


def _inner_product(
    builder: PlanBuilder, layer: Layer, source: View, weights: Layout, threads: int, writes: str
) -> Operation:
    library, weight = library_of(builder), layer.node.input("weight")

    def implementations(post_ops: Sequence[PostOp]) -> Iterator[Implementation]:
        return library.inner_product(
            library.strided(source.shape, dtype=source.dtype),
            weights,
            library.strided((layer.channels,)) if layer.node.optional_input("bias") else None,
            library.strided((layer.rows, layer.channels), dtype=writes),
            post_ops,
            threads=threads,
        )

    def operands(chosen: Implementation) -> dict[int, View]:
        if weight.is_constant:
            matrix = packed(builder, weight, chosen.layout(Arg.WEIGHTS))
        else:
            matrix = builder.dense(builder.view(weight))
        found: dict[int, View] = {Arg.SRC: builder.dense(source), Arg.WEIGHTS: matrix}
        return found | ({Arg.BIAS: bias} if (bias := bias_of(builder, layer)) else {})

    name = "inner_product" if source.dtype == "float32" else f"{source.dtype} inner_product"
    return Operation(name, implementations, operands, as_matrix=True)


def _pin(builder: PlanBuilder, weight: Node) -> Layout:
    library, (columns, depth) = library_of(builder), builder.shape(weight)
    found = library.inner_product(
        library.strided((_TYPICAL_ROWS, depth)),
        library.any_layout((columns, depth)),
        None,
        library.strided((_TYPICAL_ROWS, columns)),
        threads=builder.machine.threads,
    )
    return next(found).layout(Arg.WEIGHTS)
