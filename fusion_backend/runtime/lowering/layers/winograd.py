"""3x3 convolutions of stride 1, by our Winograd kernel."""

import math

import numpy as np

from fusion_backend import native
from fusion_backend.graph import Array
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.elementwise import convert
from fusion_backend.runtime.lowering.layers.epilogue import Epilogue
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.views import View, dense_strides

_POINTS, _TILE = 36, 4
# With fewer channels the transforms cost more than the products save.
_MIN_CHANNELS = 32
# The filters are four times the size of the weight, and fewer tiles would only wait for them.
_MIN_TILES = 8
# Further out the transformed filters could overflow.
_MAX_WEIGHT = 1e30


def accepts(builder: PlanBuilder, layer: Layer) -> bool:
    weight, attrs = layer.node.input("weight"), layer.node.attrs
    if builder.context.options.safe_accumulation or not layer.source.size:
        return False
    if not (weight.is_constant and weight.shape[2:] == (3, 3)):
        return False
    if {*attrs["stride"], *attrs["dilation"], attrs["groups"]} != {1}:
        return False
    if min(builder.shape(weight)[:2]) < _MIN_CHANNELS // 2:
        return False
    return builder.context.cached(("bounded", weight), lambda: _is_bounded(weight.value))


def pays(builder: PlanBuilder, layer: Layer) -> bool:
    if layer.weight.shape[2:] != (3, 3):
        return False
    batch, _, height, width = layer.shape
    tiles = -(-height // _TILE) * -(-width // _TILE)
    # A thin image fills too little of its tiles.
    if batch * tiles < _MIN_TILES or 2 * height * width < tiles * _TILE**2:
        return False
    return min(builder.shape(layer.node.input("weight"))[:2]) >= _MIN_CHANNELS


def emit(builder: PlanBuilder, layer: Layer, threads: int) -> None:
    context, source = builder.context, convert(builder, layer.source, "float32")
    weight, bias = builder.view(layer.weight), layer.bias(builder)
    held = context.packed(np.asarray, layer.weight)
    filters = context.packed(_transform, held, width=native.panel_width(), threads=context.threads)
    source = source if _has_dense_channels(source) else builder.dense(source, layer.order)
    operands, epilogue = (source, weight, builder.view(filters), bias), Epilogue(builder, layer)
    addend, (low, high) = epilogue.take_addend(_has_dense_channels), epilogue.take_bounds()
    top, left = layer.node.attrs["before"]

    def write(out: View) -> None:
        step = native.winograd(*operands, addend, low, high, top, left, out, threads)
        builder.emit(step, epilogue.describe("conv"))

    epilogue.write(_has_dense_channels, write)


def _has_dense_channels(view: View) -> bool:
    return view.strides[1] == 1


def _is_bounded(weight: Array) -> bool:
    return bool(np.min(weight) > -_MAX_WEIGHT and np.max(weight) < _MAX_WEIGHT)


def _transform(weight: Array, width: int, threads: int) -> Array:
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
