"""Convolutions. Images go in and come out with their channels last."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from fusion_backend import onednn
from fusion_backend.onednn import Arg, Implementation, Layout, Window
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.elementwise import convert
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.lowering.layers.panels import emit_fully_connected, own_panels
from fusion_backend.runtime.lowering.layers.primitives import (
    Operation,
    emit_operation,
    emit_primitive,
    first_fast,
    library_of,
    packed,
)
from fusion_backend.runtime.views import View, dense_strides


def is_pointwise(builder: PlanBuilder, layer: Layer) -> bool:
    attrs = layer.node.attrs
    is_padded = any((*attrs["before"], *attrs["after"]))
    is_one_tap = {attrs["groups"], *layer.weight.shape[2:]} == {1}
    return layer.weight.is_constant and is_one_tap and not is_padded


def pointwise_pays(builder: PlanBuilder, layer: Layer) -> bool:
    return "avx2" in builder.context.features


def emit_pointwise(builder: PlanBuilder, layer: Layer, threads: int) -> None:
    source = layer.source
    for axis, stride in enumerate(layer.node.attrs["stride"], 2):
        source = source.slice(axis, 0, None, stride)
    source = convert(builder, source, "float32")
    rows = builder.reshape(source.permute(layer.order), (layer.rows, layer.depth))
    emit_fully_connected(builder, layer, rows, own_panels(builder, layer.weight), threads)


def has_direct(builder: PlanBuilder, layer: Layer, dtype: str) -> bool:
    if layer.source.dtype != dtype or not layer.weight.is_constant:
        return False
    found = implementations(builder, layer, builder.context.threads, dtype, "float32", ())
    return first_fast(found) is not None


def emit_direct(builder: PlanBuilder, layer: Layer, threads: int, dtype: str = "float32") -> None:
    def operands(chosen: Implementation) -> dict[int, View | None]:
        zeros = builder.constant(np.zeros((), "float32")).expand(_image(layer)[0])
        source = convert(builder, layer.source if layer.source.size else zeros, dtype)
        return {
            Arg.SRC: builder.dense(source, layer.order),
            Arg.WEIGHTS: _weights(builder, layer, chosen.layout(Arg.WEIGHTS), threads),
            Arg.BIAS: layer.bias(builder),
        }

    found = functools.partial(implementations, builder, layer, threads, dtype)
    emit_operation(builder, layer, Operation("convolution", dtype, found, operands))


def _image(layer: Layer) -> tuple[tuple[int, ...], Window]:
    """oneDNN writes nothing for an empty image, so it gets the padding as an image of zeros."""
    attrs, shape = layer.node.attrs, layer.source.shape
    before, after = attrs["before"], attrs["after"]
    if not layer.source.size:
        shape = (*shape[:2], *map(sum, zip(before, shape[2:], after, strict=True)))
        before = after = [0] * len(before)
    return shape, Window(*map(tuple, (attrs["stride"], attrs["dilation"], before, after)))


def implementations(
    builder: PlanBuilder,
    layer: Layer,
    threads: int,
    reads: str,
    writes: str,
    post_ops: Sequence[onednn.PostOp],
) -> Iterator[Implementation]:
    library, (image, window), groups = (
        library_of(builder),
        _image(layer),
        layer.node.attrs["groups"],
    )
    outputs, inputs, *taps = layer.weight_shape
    weights = (groups, outputs // groups, inputs, *taps) if groups > 1 else layer.weight_shape
    found = library.convolution(
        library.strided(image, dense_strides(image, layer.order), reads),
        library.any_layout(weights, reads),
        library.strided((layer.channels,)) if layer.node.optional_input("bias") else None,
        library.strided(layer.shape, dense_strides(layer.shape, layer.order), writes),
        post_ops,
        window=window,
        threads=threads,
    )
    return filter(_takes_odd_channels, found) if reads != "float32" and inputs % 2 else found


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
    reorder = library.reorder(library.strided(plain.shape), layout, threads)
    emit_primitive(builder, reorder, {Arg.SRC: plain, Arg.DST: out}, "reorder")
    return out
