"""A depthwise convolution as elementwise passes, for where oneDNN has only a GEMM per channel."""

import functools
import itertools

import numpy as np

from fusion_backend import native
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.elementwise import convert
from fusion_backend.runtime.lowering.layers import conv
from fusion_backend.runtime.lowering.layers.epilogue import Epilogue
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.lowering.movement import pad_into
from fusion_backend.runtime.views import View

_TAPS_IN_A_PASS = 8  # each takes four blocks of the first-level cache


def accepts(builder: PlanBuilder, layer: Layer) -> bool:
    if not (layer.weight.shape[1] == 1 and layer.channels == layer.node.attrs["groups"] > 1):
        return False
    if conv.has_open_length(builder, layer):
        return True
    best = next(conv.operation(builder, layer, "float32").sample(1), None)
    return best is None or not best.generates_post_ops


def emit(builder: PlanBuilder, layer: Layer, threads: int) -> None:
    """Each tap adds a shifted window of the padded image, times its weight for each channel."""
    attrs, weight = layer.node.attrs, builder.view(layer.node.input("weight"))
    source = convert(builder, layer.source, "float32")
    zero = builder.constant(np.zeros((), "float32"))
    sizes = map(sum, zip(attrs["before"], source.shape[2:], attrs["after"], strict=True))
    image = builder.allocate("float32", (*source.shape[:2], *sizes), layer.order)
    pad_into(builder, source, image, (0, 0, *attrs["before"]), zero)

    def for_each_channel(values: View) -> View:
        return builder.reshape(values, (values.size, *[1] * (len(image.shape) - 2)))

    taps = list(itertools.product(*map(range, weight.shape[2:])))
    weights = builder.dense(builder.reshape(weight, (layer.channels, len(taps))), (1, 0))
    factors = []
    for index, tap in enumerate(taps):
        window = image
        for axis, (k, gap, stride) in enumerate(
            zip(tap, attrs["dilation"], attrs["stride"], strict=True), 2
        ):
            window = window.slice(axis, k * gap, None, stride).slice(axis, 0, layer.shape[axis])
        factors += [window, for_each_channel(weights.select(1, index))]

    def write(out: View) -> None:
        total = for_each_channel(layer.bias(builder) or zero)
        for first in range(0, len(factors), 2 * _TAPS_IN_A_PASS):
            inputs = [x.expand(out.shape) for x in (total, *factors[first:][: 2 * _TAPS_IN_A_PASS])]
            step = native.elementwise(_sum_of_products(len(inputs)), inputs, out, threads)
            builder.emit(step, "depthwise conv")
            total = out

    Epilogue(builder, layer).write(layer.is_dense, write)


@functools.cache
def _sum_of_products(inputs: int) -> native.Formula:
    """x0 + x1 * x2 + x3 * x4 and so on."""
    instructions: list[native.Instruction] = []
    for first in range(1, inputs, 2):
        product = inputs + len(instructions)
        instructions.append(("mul", "float32", (first, first + 1), ()))
        instructions.append(("add", "float32", (product - 1 if first > 1 else 0, product), ()))
    return native.Formula(["float32"] * inputs, instructions)
