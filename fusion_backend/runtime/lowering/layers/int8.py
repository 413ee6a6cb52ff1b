"""int8 layers. One kernel runs both kinds: a convolution's rows are windows on its image."""

import math

import numpy as np

from fusion_backend import native
from fusion_backend.graph import Array, Node, int8
from fusion_backend.graph.build import constant
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers.epilogue import Epilogue, PostOp
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.lowering.movement import pad_into
from fusion_backend.runtime.views import View, dense_strides

_ONE = constant(1, "float32")
_CENTER = 128  # the kernel takes an int8, and a row that it rounds itself, as a uint8 around this


def emit_linear(builder: PlanBuilder, layer: Layer, threads: int) -> None:
    source, last = layer.source.permute(layer.order), len(layer.order) - 1
    source = source if source.strides[last] == 1 else builder.dense(source)
    emit_step(builder, layer, source if last else source.unsqueeze(0), max(last, 1), threads)


def emit_conv(builder: PlanBuilder, layer: Layer, threads: int) -> None:
    node, source = layer.node, layer.source
    _, run, *taps = layer.weight_shape
    unit, room = int8.DEPTH_UNIT, 0
    if int8.is_depthwise(node):
        run, (unit, _) = layer.channels, native.int8_panel_widths()
    elif groups := _groups(layer):
        # The last panel reads as far from its first group as any other does.
        width, _ = native.int8_panel_widths()
        starts, reach = _reaches(layer.channels, *groups, width)
        run = starts[-1] + reach
        room = run - source.shape[1]
    elif int8.joins_last_taps(node):
        run *= taps.pop()
    if node.attrs["groups"] > 1 or any(node.attrs["before"]) or any(node.attrs["after"]):
        image = padded(builder, layer, source, room + unit)
        run += -run % unit  # which spares the kernel a copy of each window
    else:
        image = builder.dense(source, layer.order)

    batch, _, *pixels = image.strides
    steps = [pixel * n for pixel, n in zip(pixels, node.attrs["stride"], strict=True)]
    gaps = [pixel * n for pixel, n in zip(pixels, node.attrs["dilation"], strict=True)]
    windows = image.window(
        (layer.shape[0], *layer.shape[2:], *taps, run), (batch, *steps, *gaps[: len(taps)], 1)
    )
    emit_step(builder, layer, windows, 1 + len(steps), threads)


def _groups(layer: Layer) -> tuple[int, int] | None:
    """The inputs and the outputs of each group."""
    outputs, inputs, *_ = layer.weight_shape
    return (inputs, outputs // layer.node.attrs["groups"]) if int8.is_grouped(layer.node) else None


def _reaches(columns: int, inputs: int, outputs: int, width: int) -> tuple[list[int], int]:
    """The first input that each panel reads, and how many it takes to cover the groups of any."""
    firsts = range(0, columns, width)
    starts = [first // outputs * inputs for first in firsts]
    ends = [-(-min(first + width, columns) // outputs) * inputs for first in firsts]
    reach = max(end - start for start, end in zip(starts, ends, strict=True))
    return starts, reach + -reach % int8.DEPTH_UNIT


def padded(builder: PlanBuilder, layer: Layer, source: View, spare: int) -> View:
    """The image inside a border of its zero point, with room behind it to round a run up."""
    before, after = (0, 0, *layer.node.attrs["before"]), (0, 0, *layer.node.attrs["after"])
    shape = tuple(map(sum, zip(before, source.shape, after, strict=True)))
    room = builder.allocate(source.dtype, (math.prod(shape) + spare,))
    whole = room.window(shape, dense_strides(shape, layer.order))
    zero = builder.constant(np.array(layer.node.attrs["quant_params"][1], source.dtype))
    pad_into(builder, source, whole, before, zero)
    return whole


def emit_step(
    builder: PlanBuilder,
    layer: Layer,
    source: View,
    row_rank: int,
    threads: int,
    row_scales: View | None = None,
) -> None:
    """`source` may be the finished sums, in int32. If their rows were rounded, give the scales."""
    node, epilogue = layer.node, Epilogue(builder, layer)

    def goes_by_channel(step: Node | None) -> bool:
        """Whether a step to or from int8 has no factors, or one constant for each channel."""
        shape = (layer.channels, *[1] * (len(layer.shape) - 1 - layer.order[-1]))
        return not step or all(x.is_constant and x.shape == shape for x in step.inputs[1:])

    def can_add(post_op: PostOp) -> bool:
        is_bytes = post_op.widening is not None and post_op.widening.op == "dequantize"
        return goes_by_channel(post_op.widening) if is_bytes else post_op.is_float32

    addend = epilogue.take_addend(layer.as_matrix, can_add)
    dequantize = epilogue.taken[0].widening if addend else None
    activation, (low, high) = epilogue.take_activation(), epilogue.take_bounds()
    quantize = epilogue.take(
        lambda x: x.node if x.node.op == "quantize" and goes_by_channel(x.node) else None
    )

    packed, (width, strip) = builder.context.packed, native.int8_panel_widths()
    scale, zero_point = node.attrs["quant_params"] or (1, 0)
    zero_point += 0 if layer.source.dtype == "uint8" else _CENTER
    joins, is_depthwise = int8.joins_last_taps(node), int8.is_depthwise(node)
    groups = _groups(layer)
    if has_sums := source.dtype == "int32":
        panels = constant(np.empty((-(-int(layer.channels) // width), 0), np.int8))
    elif is_depthwise:
        panels = packed(_depthwise_panels, layer.weight, width=width)
    elif groups:
        panels = packed(_grouped_panels, layer.weight, outputs=groups[1], width=width, strip=strip)
    else:
        panels = packed(_panels, layer.weight, joins=joins, width=width, strip=strip)

    def for_each_column(values: Node, factor: float = 1) -> View:
        count = layer.channels
        return builder.view(packed(_columns, values, factor=factor, count=count, width=width))

    def scales_of(step: Node | None, power: int) -> View | None:
        if step is None:
            return None
        return for_each_column(step.optional_input("factors") or _ONE, step.attrs["scale"] ** power)

    factors = node.optional_input("factors") if node.op == "int8_linear" else None
    parts = native.Int8Layer(
        source_factors=builder.view(factors) if factors and not has_sums else row_scales,
        panels=builder.view(panels),
        offsets=builder.view(packed(_offsets, layer.weight, zero_point=zero_point, width=width)),
        scales=for_each_column(node.input("weight_scales"), scale),
        bias=for_each_column(node.input("bias")),  # which stays a float, and so cannot overflow
        addend=addend and layer.as_matrix(addend),
        addend_scales=scales_of(dequantize, 1),
        addend_zero_point=dequantize.attrs["zero_point"] if dequantize else 0,
        activation=activation,
        low=low,
        high=high,
        out_factors=scales_of(quantize, -1),
        out_zero_point=quantize.attrs["zero_point"] if quantize else 0,
        is_depthwise=is_depthwise,
        groups=groups or (0, 0),
    )
    kind = "depthwise " * is_depthwise + "grouped " * bool(groups) + node.op.removeprefix("int8_")
    kind += "" if node.attrs["quant_params"] else ", scaled by row"

    def write(out: View) -> None:
        matrix = layer.as_matrix(out)
        assert matrix is not None
        step = native.int8_layer(source, row_rank, parts, matrix, threads)
        builder.emit(step, epilogue.describe(kind))

    epilogue.write(layer.as_matrix, write)


def _panels(weight: Array, joins: bool, width: int, strip: int) -> Array:
    rows = int8.as_rows(weight, joins)
    depth, fours = rows.shape[1], np.pad(rows, ((0, -len(rows) % width), (0, 0))).view(np.int32)
    panels = native.allocate(fours.nbytes)
    strips = panels.view(np.int32).reshape(-1, depth // 4, strip)
    strips[...] = fours.reshape(-1, strip, depth // 4).transpose(0, 2, 1)
    return panels.view(np.int8).reshape(-1, depth * width)


def _grouped_panels(weight: Array, outputs: int, width: int, strip: int) -> Array:
    count, inputs, *taps = weight.shape
    starts, reach = _reaches(count, inputs, outputs, width)
    spread, columns = np.zeros((count, reach, *taps), np.int8), np.arange(count)[:, None]
    firsts = columns // outputs * inputs - np.take(starts, columns // width)
    spread[columns, firsts + np.arange(inputs)] = weight
    return _panels(spread, False, width, strip)


def _depthwise_panels(weight: Array, width: int) -> Array:
    taps = np.pad(weight.reshape(len(weight), -1), ((0, -len(weight) % width), (0, 0)))
    panels = native.allocate(4 * taps.size).view(np.uint32).reshape(-1, taps.shape[1], width)
    panels[...] = taps.astype(np.uint16).reshape(len(panels), width, -1).transpose(0, 2, 1)
    return panels.view(np.int8).reshape(len(panels), -1)


def _offsets(weight: Array, zero_point: int, width: int) -> Array:
    """What takes the source's zero point out of each sum."""
    sums = weight.reshape(len(weight), -1).sum(axis=1, dtype=np.int64)
    return np.pad((-zero_point * sums).astype(np.int32), (0, -len(sums) % width))


def _columns(values: Array, factor: float, count: int, width: int) -> Array:
    scaled = np.broadcast_to(np.multiply(values.ravel(), factor, dtype=np.float64), count)
    return np.pad(scaled.astype(np.float32), (0, -count % width))
