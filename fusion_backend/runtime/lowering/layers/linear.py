"""Fully connected layers: oneDNN's inner product, or our own kernel on the same weights."""

from collections.abc import Iterator

import numpy as np

from fusion_backend import native
from fusion_backend.onednn import Arg, Implementation, Layout
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.elementwise import convert
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.lowering.layers.paired import pairing_of
from fusion_backend.runtime.lowering.layers.panels import (
    emit_fully_connected,
    own_panels,
    panel_geometry,
)
from fusion_backend.runtime.lowering.layers.primitives import (
    Operation,
    Request,
    emit_operation,
    first_fast,
    library_of,
    packed,
)
from fusion_backend.runtime.lowering.layers.probe import prefers_onednn
from fusion_backend.runtime.views import View

# The weights keep, at every batch, the layout that oneDNN wants for this one.
_TYPICAL_ROWS = 256
UNITS = (1024, 32, 1)  # of the pieces in which open rows run


def has_panels(builder: PlanBuilder, layer: Layer) -> bool:
    return layer.weight.is_constant or layer.depth == 0


def own_pays(builder: PlanBuilder, layer: Layer) -> bool:
    """It is level with oneDNN's or faster, takes any number of rows, and needs no OpenMP."""
    return "avx2" in builder.context.features and not prefers_onednn(builder, layer)


def emit_own(builder: PlanBuilder, layer: Layer, threads: int) -> None:
    pairing = pairing_of(builder, layer)
    panels = own_panels(builder, layer.weight) if pairing else _panels(builder, layer)
    emit_fully_connected(builder, layer, _rows(builder, layer), panels, threads, pairing)


def has_own_bfloat16(builder: PlanBuilder, layer: Layer) -> bool:
    return layer.source.dtype == "bfloat16" and layer.weight.is_constant and layer.depth > 0


def emit_own_bfloat16(builder: PlanBuilder, layer: Layer, threads: int) -> None:
    rows, panels = _rows(builder, layer, "bfloat16"), own_panels(builder, layer.weight, "bfloat16")
    emit_fully_connected(builder, layer, rows, panels, threads)


def _rows(builder: PlanBuilder, layer: Layer, dtype: str = "float32") -> View:
    rows = builder.reshape(layer.source.permute(layer.order), (layer.rows, layer.depth))
    return convert(builder, rows, dtype)


def _panels(builder: PlanBuilder, layer: Layer) -> View:
    if layer.depth == 0:
        width = native.panel_width()
        return builder.constant(np.empty((-(-layer.channels // width), 0, width), "float32"))
    layout = builder.context.library and _weights_layout(builder, layer, "float32")
    if layout and (geometry := panel_geometry(layout)):
        return packed(builder, layer.weight, layout).window(*geometry)
    return own_panels(builder, layer.weight)


def has_inner_product(builder: PlanBuilder, layer: Layer, dtype: str = "float32") -> bool:
    if not layer.depth or dtype not in ("float32", layer.source.dtype):
        return False
    if not layer.weight.is_constant:
        return dtype == "float32"  # even a slow one, as there is no other kernel for it
    return first_fast(_operation(builder, layer, dtype).sample(builder.max_threads)) is not None


def emit_inner_product(
    builder: PlanBuilder, layer: Layer, threads: int, dtype: str = "float32"
) -> None:
    def operands(chosen: Implementation) -> dict[int, View | None]:
        source = builder.dense(_rows(builder, layer, dtype))
        if layer.weight.is_constant:
            matrix = packed(builder, layer.weight, chosen.layout(Arg.WEIGHTS))
        else:
            matrix = builder.dense(builder.view(layer.weight))
        return {Arg.SRC: source, Arg.WEIGHTS: matrix, Arg.BIAS: layer.bias(builder)}

    emit_operation(builder, layer, _operation(builder, layer, dtype), threads, operands)


def _operation(builder: PlanBuilder, layer: Layer, dtype: str) -> Operation:
    library, weights = library_of(builder), _weights_layout(builder, layer, dtype)
    columns, depth = map(int, layer.weight_shape)
    bias = library.strided((columns,)) if layer.node.optional_input("bias") else None

    def implementations(request: Request) -> Iterator[Implementation]:
        source = library.strided((request.rows, depth), dtype=dtype)
        out = library.strided((request.rows, columns), dtype=request.writes)
        return library.inner_product(
            source, weights, bias, out, request.post_ops, threads=request.threads
        )

    return Operation("inner_product", dtype, layer.rows, UNITS, implementations, as_matrix=True)


def _weights_layout(builder: PlanBuilder, layer: Layer, dtype: str) -> Layout:
    library, (columns, depth) = library_of(builder), layer.weight_shape
    if not layer.weight.is_constant:
        return library.strided((columns, depth))

    def typical() -> Layout:
        source = library.strided((_TYPICAL_ROWS, depth), dtype=dtype)
        weights, out = (
            library.any_layout((columns, depth), dtype),
            library.strided((_TYPICAL_ROWS, columns)),
        )
        found = library.inner_product(source, weights, None, out, threads=builder.context.threads)
        return best.layout(Arg.WEIGHTS) if (best := next(found, None)) else weights

    return builder.context.cached(("layout", columns, depth, dtype), typical)
