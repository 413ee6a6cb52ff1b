"""int8 layers. One kernel runs both kinds: a convolution's rows are windows on its image."""

import math

import numpy as np

from fusion_backend import native
from fusion_backend.graph import Array, Node, int8
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.elementwise import run_elementwise
from fusion_backend.runtime.lowering.layers.choice import threads_for
from fusion_backend.runtime.lowering.layers.int8_epilogue import Int8Epilogue
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.lowering.movement import pad_into
from fusion_backend.runtime.lowering.table import any_dtype, lowers
from fusion_backend.runtime.units import Unit
from fusion_backend.runtime.views import View, dense_strides

_MEMORY_BOUND_ROWS = 2
_CENTER = 128  # the kernel takes an int8, and a row that it rounds itself, as a uint8 around this


@lowers("int8_linear", any_dtype)
def _linear(builder: PlanBuilder, unit: Unit) -> None:
    source = builder.view(unit.lead.inputs[0])
    last = len(source.shape) - 1
    if source.strides[last] != 1:
        source = builder.dense(source)
    # Rows are taken in the order in which they lie, which need not be that of the axes.
    order = [*(axis for axis in source.order if axis != last), last]
    rows = source.permute(order) if last else source.unsqueeze(0)
    _emit(builder, Layer(builder, unit, order), rows, max(last, 1))


@lowers("int8_conv", any_dtype)
def _conv(builder: PlanBuilder, unit: Unit) -> None:
    node, source = unit.lead, builder.view(unit.lead.inputs[0])
    layer = Layer(builder, unit, [0, *range(2, len(source.shape)), 1])
    _, run, *taps = builder.shape(node.inputs[1])
    if int8.joins_last_taps(node):
        run *= taps.pop()
    if any(node.attrs["before"]) or any(node.attrs["after"]):
        image = _padded(builder, layer, source)
        run += -run % int8.DEPTH_UNIT  # which spares the kernel a copy of each window
    else:
        image = builder.dense(source, layer.order)

    batch, _, *pixels = image.strides
    steps = [pixel * n for pixel, n in zip(pixels, node.attrs["stride"], strict=True)]
    gaps = [pixel * n for pixel, n in zip(pixels, node.attrs["dilation"], strict=True)]
    windows = image.window(
        (layer.shape[0], *layer.shape[2:], *taps, run), (batch, *steps, *gaps[: len(taps)], 1)
    )
    _emit(builder, layer, windows, 1 + len(steps))


def _padded(builder: PlanBuilder, layer: Layer, source: View) -> View:
    """The image inside a border of its zero point, with room behind it to round a run up."""
    before, after = (0, 0, *layer.node.attrs["before"]), (0, 0, *layer.node.attrs["after"])
    shape = tuple(map(sum, zip(before, source.shape, after, strict=True)))
    room = builder.allocate(source.dtype, (math.prod(shape) + int8.DEPTH_UNIT,))
    whole = room.window(shape, dense_strides(shape, layer.order))
    zero = builder.constant(np.array(layer.node.attrs["code"][1], source.dtype))
    pad_into(builder, source, whole, before, zero)
    return whole


def _emit(builder: PlanBuilder, layer: Layer, source: View, row_rank: int) -> None:
    node, result = layer.node, layer.unit.result
    epilogue = Int8Epilogue(builder, layer)
    out = epilogue.dead_addend() or builder.destination(result, layer.order)
    first = out
    if epilogue.rest or not layer.as_matrix(out):
        first = builder.allocate(epilogue.last.dtype, layer.shape, layer.order)
    matrix = layer.as_matrix(first)
    assert matrix is not None

    widths = native.int8_panel_widths()
    panels, sums = builder.machine.shared(
        ("int8 panels", node.inputs[1], int8.joins_last_taps(node), widths),
        lambda: _pack(node, *widths),
    )
    numbers = builder.machine.shared(
        ("int8 numbers", node, epilogue.taken), lambda: _numbers(node, sums, epilogue, widths[0])
    )
    offsets, scales, bias, addend_scales, factors = (
        None if x is None else builder.constant(x) for x in numbers
    )
    assert offsets and scales and bias  # noqa: PT018
    parts: native.Int8Layer = (
        node.attrs["factors"] and builder.view(node.attrs["factors"]),
        builder.constant(panels),
        offsets,
        scales,
        bias,
        epilogue.as_matrix(epilogue.addend) if epilogue.addend else None,
        addend_scales,
        epilogue.dequantize.attrs["zero_point"] if epilogue.dequantize else 0,
        epilogue.activation,
        *epilogue.bounds,
        factors,
        epilogue.quantize.attrs["zero_point"] if epilogue.quantize else 0,
    )
    work = max(layer.rows, _MEMORY_BOUND_ROWS) * panels.size // 2
    step = native.int8_layer(source, row_rank, parts, matrix, threads_for(builder, work))
    kind = node.op.removeprefix("int8_") + ("" if node.attrs["code"] else ", scaled by row")
    builder.emit(step, " + ".join([kind, *(x.op for x in epilogue.taken)]))
    if epilogue.rest:
        run_elementwise(builder, epilogue.rest, out, {epilogue.last: first})
    builder.bind(result, out if epilogue.rest else first)


def _pack(layer: Node, width: int, strip: int) -> tuple[Array, Array]:
    """The weight's panels, and the sum of each of its rows."""
    rows = int8.as_rows(layer.inputs[1].value, layer)
    sums, depth = rows.sum(axis=1, dtype=np.int64), rows.shape[1]
    fours = np.pad(rows, ((0, -len(rows) % width), (0, 0))).view(np.int32)
    panels = native.allocate(fours.nbytes)
    strips = panels.view(np.int32).reshape(-1, depth // 4, strip)
    strips[...] = fours.reshape(-1, strip, depth // 4).transpose(0, 2, 1)
    return panels.view(np.int8).reshape(-1, depth * width), sums


def _numbers(layer: Node, sums: Array, epilogue: Int8Epilogue, width: int) -> list[Array | None]:
    """What the kernel has for each column. The bias stays a float, and so cannot overflow."""
    source, _, scales, bias = layer.inputs
    scale, zero_point = layer.attrs["code"] or (1, 0)
    zero_point += 0 if source.dtype == "uint8" else _CENTER

    def columns(values: Array, dtype: type = np.float32) -> Array:
        return np.pad(np.broadcast_to(values, len(sums)).astype(dtype), (0, -len(sums) % width))

    def coded(node: Node | None, power: int) -> Array | None:
        if node is None:
            return None
        factors = node.inputs[1].value.ravel() if node.inputs[1:] else 1
        return columns(np.multiply(factors, node.attrs["scale"] ** power, dtype=np.float64))

    return [
        columns(-zero_point * sums, np.int32),
        columns(scales.value.astype(np.float64) * scale),
        columns(bias.value),
        coded(epilogue.dequantize, 1),
        coded(epilogue.quantize, -1),
    ]
