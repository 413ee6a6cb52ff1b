"""Our own kernel for a layer that is rows times constant weights."""

from typing import Any

from fusion_backend import native
from fusion_backend.graph import Array, Node
from fusion_backend.graph.recipes import patched_by
from fusion_backend.onednn import Layout
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers.epilogue import Epilogue
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.views import View


def emit_fully_connected(
    builder: PlanBuilder, layer: Layer, source: View, panels: View, threads: int
) -> None:
    source = source if source.strides[1] == 1 else builder.dense(source)
    bias, epilogue = layer.bias(builder), Epilogue(builder, layer)
    addend, (low, high) = epilogue.take_addend(layer.as_matrix), epilogue.take_bounds()
    activation = epilogue.take_activation()

    def emit(out: View) -> None:
        matrix, added = layer.as_matrix(out), addend and layer.as_matrix(addend)
        assert matrix is not None
        step = native.fully_connected(
            source, panels, bias, added, low, high, matrix, threads, activation
        )
        builder.emit(step, epilogue.describe(layer.node.op))

    epilogue.write(layer.as_matrix, emit)


def panel_geometry(layout: Layout) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The shape and strides under which oneDNN's weights [N, K] are panels, if they are."""
    columns, depth = layout.shape
    match layout.blocks:
        case ((1, run), (0, width)) if layout.strides[1] == run * width:
            if width % native.vector_lanes() == 0:
                return (-(-columns // width), depth, width), (layout.strides[0], width, 1)
    return None


def own_panels(builder: PlanBuilder, weight: Node) -> View:
    """A constant [N, K, 1...] in the panels that suit our kernel best, which all plans share."""
    return builder.view(builder.context.packed(_pack, weight, width=native.panel_width()))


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
