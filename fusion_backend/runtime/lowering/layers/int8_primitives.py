"""int8 layers whose products oneDNN takes, as it alone can on AMX.

It writes the raw sums in int32, and our own kernel's epilogue finishes them. So the answer has the
same bits whichever kernel runs.
"""

from collections.abc import Iterator

from fusion_backend import native
from fusion_backend.graph import int8
from fusion_backend.onednn import Implementation, Window
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers import conv, linear
from fusion_backend.runtime.lowering.layers.int8 import emit_step, padded
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.lowering.layers.primitives import (
    Operation,
    Request,
    emit_bare,
    first_fast,
    library_of,
)
from fusion_backend.runtime.lowering.layers.probe import prefers_onednn
from fusion_backend.runtime.sizes import traced
from fusion_backend.runtime.views import dense_strides


def pays(builder: PlanBuilder, layer: Layer) -> bool:
    return prefers_onednn(builder, layer, has_amx_kernel=True)


def accepts(builder: PlanBuilder, layer: Layer) -> bool:
    """Without VNNI, oneDNN's sums may saturate. It would also shift a signed source its own way."""
    has_vnni = any(x in library_of(builder).isa for x in ("vnni", "bf16", "fp16", "amx", "avx10"))
    if not has_vnni or layer.source.dtype == "int8" or int8.is_depthwise(layer.node):
        return False
    if not (layer.source.size and layer.rows):
        return False
    operation = _operation(builder, layer)
    whole = Request(traced(operation.rows), builder.max_threads)
    return first_fast(operation.implementations(whole)) is not None


def emit(builder: PlanBuilder, layer: Layer, threads: int) -> None:
    row_scales, sums = None, builder.allocate("int32", layer.shape, layer.order)
    matrix = layer.as_matrix(sums)
    assert matrix is not None
    if layer.node.op == "int8_conv":
        is_padded = any((*layer.node.attrs["before"], *layer.node.attrs["after"]))
        image = padded(builder, layer, layer.source, 0) if is_padded else layer.source
        source, out = builder.dense(image, layer.order), sums
    else:
        rows = builder.reshape(layer.source.permute(layer.order), (layer.rows, layer.depth))
        source, out = builder.dense(rows), matrix
    if source.dtype == "float32":
        floats, source = source, builder.allocate("uint8", source.shape)
        row_scales, given = builder.allocate("float32", (layer.rows,)), layer.node.inputs[4:]
        factors = builder.view(given[0]) if given else None
        builder.emit(native.round_rows(floats, factors, source, row_scales, threads))
    emit_bare(builder, layer, _operation(builder, layer), source, out, threads)
    emit_step(builder, layer, matrix, 1, threads, row_scales)


def _operation(builder: PlanBuilder, layer: Layer) -> Operation:
    return (_convolution if layer.node.op == "int8_conv" else _inner_product)(builder, layer)


def _is_exact(implementation: Implementation) -> bool:
    """Those that are not built on brgemm pass each sum through a float32."""
    return implementation.name.startswith("brg")


def _inner_product(builder: PlanBuilder, layer: Layer) -> Operation:
    library, (columns, depth) = library_of(builder), map(int, layer.weight_shape)

    def implementations(request: Request) -> Iterator[Implementation]:
        found = library.inner_product(
            library.strided((request.rows, depth), dtype="uint8"),
            request.weights or library.any_layout((columns, depth), "int8"),
            None,
            library.strided((request.rows, columns), dtype="int32"),
            threads=request.threads,
        )
        return filter(_is_exact, found)

    return Operation("inner_product", "int8", layer.rows, linear.UNITS, implementations)


def _convolution(builder: PlanBuilder, layer: Layer) -> Operation:
    """Its image comes padded, with the zero point."""
    library, attrs, order = library_of(builder), layer.node.attrs, layer.order
    filters, none = conv.filters_of(layer), (0,) * len(attrs["stride"])
    sides = zip(attrs["before"], map(int, layer.source.shape[2:]), attrs["after"], strict=True)
    image, result = [int(layer.source.shape[1]), *map(sum, sides)], [*map(int, layer.shape[1:])]
    window = Window(tuple(attrs["stride"]), tuple(attrs["dilation"]), none, none)

    def implementations(request: Request) -> Iterator[Implementation]:
        source, out = (request.rows, *image), (request.rows, *result)
        found = library.convolution(
            library.strided(source, dense_strides(source, order), "uint8"),
            request.weights or library.any_layout(filters, "int8"),
            None,
            library.strided(out, dense_strides(out, order), "int32"),
            window=window,
            threads=request.threads,
        )
        return filter(_is_exact, found)

    return Operation("convolution", "int8", layer.shape[0], conv.UNITS, implementations)
