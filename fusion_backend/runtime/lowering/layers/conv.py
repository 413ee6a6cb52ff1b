"""Convolutions. Images go in and come out with their channels last."""

from collections.abc import Iterator

import numpy as np

from fusion_backend.graph import Array
from fusion_backend.graph.build import derived
from fusion_backend.onednn import Arg, Implementation, Layout, Window
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.elementwise import convert
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.lowering.layers.panels import emit_fully_connected, own_panels
from fusion_backend.runtime.lowering.layers.primitives import (
    Operation,
    Request,
    emit_operation,
    first_fast,
    library_of,
    packed,
    primitive_step,
)
from fusion_backend.runtime.lowering.movement import pad_into
from fusion_backend.runtime.sizes import is_open
from fusion_backend.runtime.views import View, dense_strides

UNITS = (32, 4, 1)  # of the pieces in which an open batch runs


def is_pointwise(builder: PlanBuilder, layer: Layer) -> bool:
    attrs = layer.node.attrs
    is_padded = any((*attrs["before"], *attrs["after"]))
    is_one_tap = {attrs["groups"], *layer.weight.shape[2:]} == {1}
    return layer.weight.is_constant and is_one_tap and not is_padded


def has_own_bfloat16(builder: PlanBuilder, layer: Layer) -> bool:
    return layer.source.dtype == "bfloat16" and is_pointwise(builder, layer)


def emit_pointwise(
    builder: PlanBuilder, layer: Layer, threads: int, dtype: str = "float32"
) -> None:
    source = layer.source
    for axis, stride in enumerate(layer.node.attrs["stride"], 2):
        source = source.slice(axis, 0, None, stride)
    source = convert(builder, source, dtype)
    rows = builder.reshape(source.permute(layer.order), (layer.rows, layer.depth))
    panels = own_panels(builder, layer.weight, dtype)
    emit_fully_connected(builder, layer, rows, panels, threads)


def has_windows(builder: PlanBuilder, layer: Layer) -> bool:
    is_dense = layer.node.attrs["groups"] == 1 and layer.weight.is_constant
    return is_dense and len(layer.shape) == 3 and bool(layer.source.size)


def has_open_length(builder: PlanBuilder, layer: Layer) -> bool:
    """A primitive would then need a plan for each length."""
    return len(layer.shape) == 3 and is_open(layer.source.shape[2])


def emit_windows(builder: PlanBuilder, layer: Layer, threads: int) -> None:
    """Along one axis, as a fully connected layer over a copy of each window."""
    attrs, image = layer.node.attrs, convert(builder, layer.source, "float32")
    (before,), (after,), (batch, channels, length) = attrs["before"], attrs["after"], image.shape
    if before or after:
        padded = builder.allocate(
            "float32", (batch, channels, before + length + after), layer.order
        )
        pad_into(builder, image, padded, (0, 0, before), builder.constant(np.zeros((), "float32")))
        image = padded
    by_text, by_channel, by_position = image.strides
    windows = image.window(
        (batch, layer.shape[2], layer.weight_shape[2], channels),
        (by_text, by_position * attrs["stride"][0], by_position * attrs["dilation"][0], by_channel),
    )
    rows = builder.reshape(windows, (layer.rows, layer.depth))
    shape = (layer.channels, layer.depth)
    weight = builder.context.cached(
        (_by_tap, layer.weight), lambda: derived(_by_tap, layer.weight, shape=shape)
    )
    emit_fully_connected(builder, layer, rows, own_panels(builder, weight), threads)


def _by_tap(weight: Array) -> Array:
    return weight.swapaxes(1, 2).reshape(len(weight), -1)


def has_direct(builder: PlanBuilder, layer: Layer, dtype: str) -> bool:
    if layer.source.dtype != dtype or not layer.weight.is_constant:
        return False
    return first_fast(operation(builder, layer, dtype).sample(builder.max_threads)) is not None


def emit_direct(builder: PlanBuilder, layer: Layer, threads: int, dtype: str = "float32") -> None:
    def operands(chosen: Implementation) -> dict[int, View | None]:
        zeros = builder.constant(np.zeros((), "float32")).expand(_image(layer)[0])
        source = convert(builder, layer.source if layer.source.size else zeros, dtype)
        return {
            Arg.SRC: builder.dense(source, layer.order),
            Arg.WEIGHTS: _weights(builder, layer, chosen.layout(Arg.WEIGHTS), threads),
            Arg.BIAS: layer.bias(builder),
        }

    emit_operation(builder, layer, operation(builder, layer, dtype), threads, operands)


def _image(layer: Layer) -> tuple[tuple[int, ...], Window]:
    """oneDNN writes nothing for an empty image, so it gets the padding as an image of zeros."""
    attrs, shape = layer.node.attrs, layer.source.shape
    before, after = attrs["before"], attrs["after"]
    if not layer.source.size:
        shape = (*shape[:2], *map(sum, zip(before, shape[2:], after, strict=True)))
        before = after = [0] * len(before)
    return shape, Window(*map(tuple, (attrs["stride"], attrs["dilation"], before, after)))


def filters_of(layer: Layer) -> tuple[int, ...]:
    """The weight's shape for oneDNN, which gives any groups an axis."""
    (outputs, *rest), groups = map(int, layer.weight_shape), layer.node.attrs["groups"]
    return (groups, outputs // groups, *rest) if groups > 1 else (outputs, *rest)


def operation(builder: PlanBuilder, layer: Layer, dtype: str) -> Operation:
    """It fixes all sizes but the batch."""
    library, (image, window), order = library_of(builder), _image(layer), layer.order
    source_shape, out_shape = [*map(int, image[1:])], [*map(int, layer.shape[1:])]
    (outputs, inputs, *_), filters = map(int, layer.weight_shape), filters_of(layer)
    bias = library.strided((outputs,)) if layer.node.optional_input("bias") else None

    def implementations(request: Request) -> Iterator[Implementation]:
        source, out = (request.rows, *source_shape), (request.rows, *out_shape)
        found = library.convolution(
            library.strided(source, dense_strides(source, order), dtype),
            request.weights or library.any_layout(filters, dtype),
            bias,
            library.strided(out, dense_strides(out, order), request.writes),
            request.post_ops,
            window=window,
            threads=request.threads,
        )
        return filter(_takes_odd_channels, found) if dtype != "float32" and inputs % 2 else found

    return Operation("convolution", dtype, layer.shape[0], UNITS, implementations)


def _takes_odd_channels(convolution: Implementation) -> bool:
    """Whether it is known to be right in 16 bits where a group has an odd number of channels.

    Those built on brgemm read channels in pairs, and multiply whatever follows the last by 0. A NaN
    there spreads, even to another sample.
    """
    return any(kind in convolution.name for kind in ("jit_bf16:", "_dw:"))


def _weights(builder: PlanBuilder, layer: Layer, layout: Layout, threads: int) -> View:
    if layer.weight.is_constant:
        return packed(builder, layer.weight, layout)
    library = library_of(builder)
    plain = builder.dense(builder.reshape(builder.view(layer.weight), layout.shape))
    out = builder.allocate("float32", (layout.nbytes // 4,))
    reorder = library.reorder(library.strided(plain.shape), layout, int(threads))
    builder.emit(primitive_step(reorder.create(), {Arg.SRC: plain, Arg.DST: out}), "reorder")
    return out
