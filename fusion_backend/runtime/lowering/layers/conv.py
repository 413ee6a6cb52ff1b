"""Convolutions. Images go in and come out with their channels last."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from fusion_backend import native
from fusion_backend.decline import require
from fusion_backend.graph import Node
from fusion_backend.graph.dims import dims_in
from fusion_backend.onednn import Arg, Implementation, Layout, PostOp, Window
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.elementwise import convert
from fusion_backend.runtime.lowering.layers import sixteen_bit, winograd
from fusion_backend.runtime.lowering.layers.choice import Candidate, emit_best
from fusion_backend.runtime.lowering.layers.depthwise import emit_by_taps
from fusion_backend.runtime.lowering.layers.layer import Layer, bias_of
from fusion_backend.runtime.lowering.layers.panels import emit_fully_connected, own_panels
from fusion_backend.runtime.lowering.layers.primitives import (
    Operation,
    emit_operation,
    emit_primitive,
    library_of,
    packed,
)
from fusion_backend.runtime.lowering.table import lowers
from fusion_backend.runtime.units import Unit
from fusion_backend.runtime.views import View, dense_strides


def check_convolution(node: Node) -> None:
    sixteen_bit.check_layer(node)
    weight = node.input("weight")
    require(0 not in weight.shape, "its weight is empty")
    require(not any(dims_in(node.attrs)), "an attribute of it depends on a free size")
    padding = (*node.attrs.get("before", ()), *node.attrs.get("after", ()))
    require(all(amount >= 0 for amount in padding), "its padding is negative")


@lowers("conv", check_convolution, needs_onednn=True)
def _conv(builder: PlanBuilder, unit: Unit) -> None:
    source = builder.view(unit.lead.input("input"))
    layer = Layer(builder, unit, [0, *range(2, len(source.shape)), 1])
    if not source.size:
        _emit_on_padding_alone(builder, layer, source)
        return
    if source.dtype != "float32":
        low = _Convolution(builder, layer, source := builder.dense(source, layer.order))
        operation = functools.partial(low.operation, builder, builder.machine.threads)
        if sixteen_bit.try_emit(builder, layer, operation):
            return
        source = convert(builder, source, "float32")
    conv = _Convolution(builder, layer, source)

    candidates: dict[str, Candidate] = {"direct": conv.emit_direct}
    prefer = "direct"
    if conv.is_pointwise:
        candidates["own"] = conv.emit_pointwise
        prefer = "own" if native.isa() != "portable" else prefer
    elif winograd.applies(builder, layer):
        candidates["winograd"] = lambda into, n: winograd.emit_winograd(into, layer, source, n)
        prefer = "winograd" if winograd.pays(builder, layer) else prefer
    elif conv.is_depthwise and conv.falls_to_gemm(builder):
        candidates["taps"] = lambda into, _: emit_by_taps(into, layer, source)
        prefer = "taps"

    work = max(layer.rows, 4) * math.prod(conv.weights_shape)
    window = conv.window
    geometry = [conv.weights_shape, window.strides, window.dilations, min(layer.shape[2:]) < 4]
    emit_best(builder, layer, candidates, prefer=prefer, work=work, geometry=geometry)


def _emit_on_padding_alone(builder: PlanBuilder, layer: Layer, source: View) -> None:
    """oneDNN writes nothing for an empty image, so it gets the padding as an image of zeros."""
    attrs = layer.node.attrs
    padded = map(sum, zip(attrs["before"], source.shape[2:], attrs["after"], strict=True))
    zeros = builder.constant(np.zeros((), "float32")).expand((*source.shape[:2], *padded))
    conv = _Convolution(builder, layer, builder.dense(zeros, layer.order), is_padded=True)
    conv.emit_direct(builder, 1)


class _Convolution:
    def __init__(
        self, builder: PlanBuilder, layer: Layer, source: View, is_padded: bool = False
    ) -> None:
        attrs = layer.node.attrs
        self.layer, self.source, self.weight = layer, source, layer.node.input("weight")
        self.groups, none = attrs["groups"], [0] * len(attrs["stride"])
        before, after = (none, none) if is_padded else (attrs["before"], attrs["after"])
        self.window = Window(*map(tuple, (attrs["stride"], attrs["dilation"], before, after)))

        outputs, inputs, *taps = shape = builder.shape(self.weight)
        grouped = (self.groups, outputs // self.groups, inputs, *taps)
        self.weights_shape = grouped if self.groups > 1 else shape
        self.is_pointwise = (
            self.weight.is_constant and not any((*before, *after)) and {self.groups, *taps} == {1}
        )
        self.is_depthwise = inputs == 1 and outputs == self.groups > 1

    def falls_to_gemm(self, builder: PlanBuilder) -> bool:
        best = next(self._implementations(builder, "float32", 1, ()), None)
        return best is None or not best.generates_post_ops

    def emit_pointwise(self, builder: PlanBuilder, threads: int) -> None:
        source, layer = self.source, self.layer
        for axis, stride in enumerate(self.window.strides, 2):
            source = source.slice(axis, 0, None, stride)
        rows = builder.reshape(source.permute(layer.order), (layer.rows, source.shape[1]))
        rows = rows if rows.strides[1] == 1 else builder.dense(rows)
        emit_fully_connected(builder, layer, rows, own_panels(builder, self.weight), threads)

    def emit_direct(self, builder: PlanBuilder, threads: int) -> None:
        emit_operation(builder, self.layer, self.operation(builder, threads, "float32"))

    def operation(self, builder: PlanBuilder, threads: int, writes: str) -> Operation:
        source, bias = builder.dense(self.source, self.layer.order), bias_of(builder, self.layer)
        implementations = functools.partial(self._implementations, builder, writes, threads)

        def operands(chosen: Implementation) -> dict[int, View]:
            weights = self._weights(builder, chosen.layout(Arg.WEIGHTS), threads)
            found: dict[int, View] = {Arg.SRC: source, Arg.WEIGHTS: weights}
            return found | ({Arg.BIAS: bias} if bias else {})

        name = "convolution" if source.dtype == "float32" else f"{source.dtype} convolution"
        return Operation(name, implementations, operands)

    def _implementations(
        self, builder: PlanBuilder, writes: str, threads: int, post_ops: Sequence[PostOp]
    ) -> Iterator[Implementation]:
        library, layer, source = library_of(builder), self.layer, self.source
        found = library.convolution(
            library.strided(source.shape, dense_strides(source.shape, layer.order), source.dtype),
            library.any_layout(self.weights_shape, source.dtype),
            library.strided((layer.channels,)) if layer.node.optional_input("bias") else None,
            library.strided(layer.shape, dense_strides(layer.shape, layer.order), writes),
            post_ops,
            window=self.window,
            threads=threads,
        )
        if source.dtype != "float32" and source.shape[1] // self.groups % 2:
            return filter(sixteen_bit.takes_odd_channels, found)
        return found

    def _weights(self, builder: PlanBuilder, layout: Layout, threads: int) -> View:
        if self.weight.is_constant:
            return packed(builder, self.weight, layout)
        library = library_of(builder)
        plain = builder.dense(builder.reshape(builder.view(self.weight), layout.shape))
        out = builder.allocate("float32", (layout.nbytes // 4,))
        reorder = library.reorder(library.strided(plain.shape), layout, threads)
        emit_primitive(builder, reorder, {Arg.SRC: plain, Arg.DST: out}, "reorder")
        return out
