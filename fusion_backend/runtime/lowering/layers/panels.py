"""Our own kernel for a layer that is rows times constant weights."""

from typing import Any

import numpy as np

from fusion_backend import native
from fusion_backend.graph import Array, Node, dtypes
from fusion_backend.graph.recipes import patched_by
from fusion_backend.onednn import Layout
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers.epilogue import Epilogue, PostOp
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.lowering.movement import pad_into
from fusion_backend.runtime.views import View


def emit_fully_connected(
    builder: PlanBuilder,
    layer: Layer,
    source: View,
    panels: View,
    threads: int,
    pairing: native.Pairing | None = None,
) -> None:
    """A source of bfloat16 needs panels of pairs. Its addend and its result may be bfloat16 too."""
    is_low_source = source.dtype == "bfloat16"
    source = source if source.strides[1] == 1 else builder.dense(source)
    source = _whole_pairs(builder, source) if is_low_source else source

    def can_add(post_op: PostOp) -> bool:
        is_low = post_op.widening is not None and post_op.widening.op == "cast"
        return post_op.is_float32 or (is_low_source and is_low)

    bias, epilogue = layer.bias(builder), Epilogue(builder, layer)
    addend, (low, high) = epilogue.take_addend(layer.as_matrix, can_add), epilogue.take_bounds()
    activation = epilogue.take_activation()
    if is_low_source:
        epilogue.take_rounding("bfloat16")

    def emit(out: View) -> None:
        matrix, added = layer.as_matrix(out), addend and layer.as_matrix(addend)
        assert matrix is not None
        step = native.fully_connected(
            source, panels, bias, added, low, high, matrix, threads, activation, pairing
        )
        builder.emit(step, epilogue.describe(layer.node.op))

    epilogue.write(layer.as_matrix, emit)


def _whole_pairs(builder: PlanBuilder, source: View) -> View:
    """An odd row gets a zero, since a NaN there would spread though its weight is 0."""
    rows, depth = source.shape
    if depth % 2 == 0:
        return builder.dense(source) if source.strides[0] % 2 else source
    even = builder.allocate(source.dtype, (rows, depth + 1))
    pad_into(builder, source, even, (0, 0), builder.constant(np.zeros((), "uint16"), source.dtype))
    return even


def panel_geometry(layout: Layout) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The shape and strides under which oneDNN's weights [N, K] are panels, if they are."""
    columns, depth = layout.shape
    match layout.blocks:
        case ((1, run), (0, width)) if layout.strides[1] == run * width:
            if width % native.vector_lanes() == 0:
                return (-(-columns // width), depth, width), (layout.strides[0], width, 1)
    return None


def own_panels(builder: PlanBuilder, weight: Node, dtype: str = "float32") -> View:
    """A constant [N, K, 1...] in the panels that suit our kernel best, which all plans share."""
    pack, width = _pack if dtype == "float32" else _pack_pairs, native.panel_width()
    # With 32 registers, a tile of four vectors is nearly as good, and may leave no narrow panel.
    columns, wider = builder.shape(weight)[0], 4 * native.vector_lanes()
    if "avx512" in builder.context.features and columns % width and columns % wider == 0:
        width = wider
    return builder.view(builder.context.packed(pack, weight, width=width))


def rows_in_panels(panels: Array, ids: Array, rows: Array, width: int) -> tuple[Array, Any, Array]:
    """Where some rows of a matrix lie in its panels, as `patched_by` wants it."""
    index = ids // width, slice(None), ids % width
    return panels.reshape(len(panels), -1, width), index, rows.reshape(len(rows), -1)


@patched_by(rows_in_panels)
def _pack(weight: Array, width: int) -> Array:
    columns, depth = weight.shape[:2]
    matrix, count = weight.reshape(columns, depth), -(-columns // width)
    panels = native.allocate(4 * count * depth * width).view("float32").reshape(count, depth, width)
    panels[-1] = 0
    for index, panel in enumerate(panels):
        part = matrix[index * width : (index + 1) * width]
        panel[:, : len(part)] = part.T
    return panels


def _pack_pairs(weight: Array, width: int) -> Array:
    matrix = weight.reshape(weight.shape[:2]).astype(dtypes.numbers("bfloat16"), order="C")
    even = np.pad(matrix.view(np.uint16), ((0, 0), (0, matrix.shape[1] % 2)))
    return _pack(even.view(np.float32), width)
