"""3x3 convolutions of stride 1, by our Winograd kernel."""

import math

import numpy as np

from fusion_backend import native
from fusion_backend.graph import Array
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers.epilogue import find_epilogue
from fusion_backend.runtime.lowering.layers.layer import Layer, bias_of
from fusion_backend.runtime.views import View, dense_strides

_POINTS, _TILE = 36, 4
# With fewer channels the transforms cost more than the products save.
_MIN_CHANNELS = 32
# The filters are four times the size of the weight, and fewer tiles would only wait for them.
_MIN_TILES = 8
# Further out the transformed filters could overflow.
_MAX_WEIGHT = 1e30


def applies(builder: PlanBuilder, layer: Layer) -> bool:
    weight, attrs = layer.node.input("weight"), layer.node.attrs
    if builder.machine.options.safe_accumulation:
        return False
    if not (weight.is_constant and weight.shape[2:] == (3, 3)):
        return False
    if {*attrs["stride"], *attrs["dilation"], attrs["groups"]} != {1}:
        return False
    if min(builder.shape(weight)[:2]) < _MIN_CHANNELS // 2:
        return False
    return builder.machine.shared(("bounded", weight), lambda: _is_bounded(weight.value))


def pays(builder: PlanBuilder, layer: Layer) -> bool:
    batch, _, height, width = layer.shape
    tiles = batch * math.ceil(height / _TILE) * math.ceil(width / _TILE)
    # A thin image fills too little of its tiles.
    if tiles < _MIN_TILES or 2 * layer.rows < tiles * _TILE**2:
        return False
    return min(builder.shape(layer.node.input("weight"))[:2]) >= _MIN_CHANNELS


def emit_winograd(builder: PlanBuilder, layer: Layer, source: View, threads: int) -> None:
    node, machine = layer.node.input("weight"), builder.machine
    weight, bias = builder.view(node), bias_of(builder, layer)
    filters = machine.shared(
        ("winograd", node, native.panel_width()),
        lambda: _transform(machine.shared(node, lambda: node.value), machine.threads),
    )
    source = source if _has_dense_channels(source) else builder.dense(source, layer.order)
    operands = source, weight, builder.constant(filters), bias
    epilogue = find_epilogue(builder, layer, _has_dense_channels)
    (low, high), (top, left) = epilogue.bounds, builder.attrs(layer.node)["before"]

    def emit(out: View) -> None:
        step = native.winograd(*operands, epilogue.addend, low, high, top, left, out, threads)
        builder.emit(step, layer.describe("conv", epilogue.taken))

    layer.write(builder, epilogue.taken, _has_dense_channels, emit, layer.dead_addend(builder))


def _has_dense_channels(view: View) -> bool:
    return view.strides[1] == 1


def _is_bounded(weight: Array) -> bool:
    return bool(np.min(weight) > -_MAX_WEIGHT and np.max(weight) < _MAX_WEIGHT)


def _transform(weight: Array, threads: int) -> Array:
    width = native.panel_width()
    shape = _POINTS, math.ceil(weight.shape[0] / width), weight.shape[1], width
    arrays = weight, native.allocate(4 * math.prod(shape)).view("float32").reshape(shape)
    source, out = (
        View(slot, 0, "float32", array.shape, dense_strides(array.shape))
        for slot, array in enumerate(arrays)
    )
    step = native.winograd_filters(source, out, threads)
    native.Plan([step], [], [], dict(enumerate(arrays)), {}, native.Arenas()).run([], False)
    return arrays[1]
