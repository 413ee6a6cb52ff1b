"""Transposed convolutions, as plain ones of stride 1. oneDNN 3.2's own are wrong at real sizes.

On one axis, tap `k` adds input `i` to output `i * stride + k * dilation - padding`. The taps that
reach the same outputs form a phase, and a phase is a convolution with those taps reversed. Phases
with equally many taps run as one convolution, each in output channels of its own, and a copy then
interleaves them. No filter is padded with zeros, which would waste work and spread a NaN.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fusion_backend import native
from fusion_backend.graph import Array, Node
from fusion_backend.graph.build import apply, derived, placeholder
from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers.epilogue import Epilogue
from fusion_backend.runtime.lowering.layers.layer import Layer
from fusion_backend.runtime.lowering.table import lower_alone
from fusion_backend.runtime.views import ShapeError, View

# A phase with so many channels fills the registers alone. On so small an image it then runs apart
# from those that are cropped differently, as the border would be a large share of the work.
_WIDE_LAYER, _SMALL_IMAGE = 32, 32


class _Phases(NamedTuple):
    """On one axis, the phases that have equally many taps. A phase is known by its first tap."""

    firsts: range
    taps: int
    period: int  # from one tap of a phase to its next, in the filter
    dilation: int  # the same, in the input


class _Run(NamedTuple):
    """Neighbouring phases that keep the same positions of their whole convolution."""

    taps: int
    firsts: range
    positions: range


class _Axis(NamedTuple):
    """The phases and positions that one convolution computes on one axis."""

    phases: _Phases
    positions: range
    runs: list[_Run]
    stride: int
    dilation: int
    padding: int


def emit(builder: PlanBuilder, layer: Layer, threads: int) -> None:
    node, source = layer.node, layer.source
    if not source.size:
        raise ShapeError("its input is empty")
    source = builder.dense(source, layer.order)
    geometry = zip(
        map(int, source.shape[2:]),
        map(int, layer.shape[2:]),
        map(int, builder.shape(node.input("weight"))[2:]),
        *(node.attrs[name] for name in ("stride", "dilation", "padding")),
        strict=True,
    )
    is_wide = layer.channels // node.attrs["groups"] >= _WIDE_LAYER
    parts = [
        (axes, _convolve(builder, layer, source, axes))
        for axes in itertools.product(*(_split_axis(is_wide, *axis) for axis in geometry))
    ]

    def write(out: View) -> None:
        pairs = [pair for axes, result in parts for pair in _interleaving(result, axes, out)]
        if sum(window.size for _, window in pairs) < out.size:  # no tap reaches some outputs
            bias = layer.bias(builder) or builder.constant(np.zeros(1, "float32"))
            bias = builder.reshape(bias, (bias.size, *[1] * (len(out.shape) - 2)))
            builder.copy([(bias.expand(out.shape), out)], "bias")
        builder.copy(pairs, "interleave")

    Epilogue(builder, layer).write(lambda view: view.strides[1] == 1 or layer.channels == 1, write)


def _split_axis(
    is_wide: bool, size: int, out_size: int, kernel: int, stride: int, dilation: int, padding: int
) -> Iterator[_Axis]:
    if size == 1:  # any stride gives the same result, and this one makes each tap a phase
        stride = kernel * dilation
    period, gap = (n // math.gcd(stride, dilation) for n in (stride, dilation))

    def run_of(first: int) -> tuple[int, range]:
        """A phase's number of taps, and the positions of its convolution that outlast the crop."""
        taps, shift = len(range(first, kernel, period)), first * dilation - padding
        stop = min(size + (taps - 1) * gap, -((shift - out_size) // stride))
        return taps, range(max(0, -(shift // stride)), stop)

    runs = []
    for (taps, positions), group in itertools.groupby(range(min(kernel, period)), run_of):
        neighbours = list(group)
        runs.append(_Run(taps, range(neighbours[0], neighbours[-1] + 1), positions))

    # Runs that share a convolution each compute the others' positions too.
    apart = is_wide and size < _SMALL_IMAGE
    for _, together in itertools.groupby(runs, lambda run: run if apart else run.taps):
        members = list(together)
        if kept := [run for run in members if run.positions]:
            taps, firsts = kept[0].taps, range(members[0].firsts.start, members[-1].firsts.stop)
            # Padding is never negative, so what is cropped beyond it is computed and dropped.
            start = min((taps - 1) * gap, *(run.positions.start for run in kept))
            stop = max(size, *(run.positions.stop for run in kept))
            phases = _Phases(firsts, taps, period, gap if taps > 1 else 1)
            yield _Axis(phases, range(start, stop), kept, stride, dilation, padding)


def _convolve(builder: PlanBuilder, layer: Layer, source: View, axes: Sequence[_Axis]) -> View:
    """The results of these phases, as [batch, block, channel, *phase, *position]."""
    node, phases = layer.node, tuple(axis.phases for axis in axes)
    (batch, _, *image), groups = source.shape, node.attrs["groups"]
    channels = int(source.shape[1])
    counts, sizes = [len(x.firsts) for x in phases], [len(axis.positions) for axis in axes]
    copies, outputs = math.prod(counts), layer.channels * math.prod(counts)

    # oneDNN's depthwise kernel has one output for each input, so the inputs are repeated for it.
    is_depthwise = channels == groups > 1
    if is_depthwise:
        repeated = (batch, copies, groups, layer.channels // groups, *image)
        spread = source.unsqueeze(1).unsqueeze(3).expand(repeated)
        spread = builder.dense(spread, [0, *range(4, len(repeated)), 1, 2, 3])
        source = builder.reshape(spread, (batch, outputs, *image))
    # The output channels lie by block, then by phase, and then as within the layer's own block.
    blocks = 1 if is_depthwise else groups

    shape = (outputs, channels // groups, *(x.taps for x in phases))
    weight = _rearranged(builder, node.input("weight"), shape, _filters, groups, blocks, phases)
    if bias := node.optional_input("bias"):
        bias = _rearranged(builder, bias, (outputs,), _biases, blocks, copies)
    conv = apply(
        "conv",
        _bound(builder, source),
        weight,
        bias,
        dtype="float32",
        shape=(batch, outputs, *sizes),
        stride=(1,) * len(axes),
        before=tuple((x.phases.taps - 1) * x.phases.dilation - x.positions.start for x in axes),
        after=tuple(x.positions.stop - size for x, size in zip(axes, map(int, image), strict=True)),
        dilation=tuple(x.dilation for x in phases),
        groups=outputs if is_depthwise else groups,
    ).replace(name=node.name, module_path=node.module_path)
    lower_alone(builder, conv)

    rank, shape = len(axes), (batch, blocks, *counts, layer.channels // blocks, *sizes)
    result = builder.reshape(builder.view(conv), shape)
    return result.permute([0, 1, 2 + rank, *range(2, 2 + rank), *range(3 + rank, 3 + 2 * rank)])


def _filters(groups: int, blocks: int, phases: Sequence[_Phases], weight: Array) -> Array:
    """From torch's [input, output of its group, *tap] to [output, input of its group, *tap]."""
    filters = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    filters = filters.reshape(blocks, -1, *filters.shape[2:])
    slices = [[slice(first, None, x.period) for first in x.firsts] for x in phases]
    by_phase = np.stack([filters[:, :, :, *taps] for taps in itertools.product(*slices)], 1)
    return np.flip(by_phase.reshape(-1, *by_phase.shape[3:]), tuple(range(2, weight.ndim)))


def _biases(blocks: int, copies: int, bias: Array) -> Array:
    return bias.reshape(blocks, 1, -1).repeat(copies, 1).ravel()


def _rearranged(
    builder: PlanBuilder,
    node: Node,
    shape: tuple[int, ...],
    move: Callable[..., Array],
    *how: object,
) -> Node:
    """`move(*how, node's value)`, where `move` only moves elements."""
    move, key = functools.partial(move, *how), (move, node, how)
    if node.is_constant:
        return builder.context.cached(key, lambda: derived(move, node, shape=shape))
    source, out = builder.dense(builder.view(node)), builder.allocate(node.dtype, shape)
    places = np.ascontiguousarray(move(np.arange(source.size).reshape(source.shape)))
    start, index = source.window(shape, [0] * len(shape)), builder.constant(places)
    threads = builder.threads(4 * out.size)
    builder.emit(native.take(start, [(index, source.size, 1)], False, out, threads), "reorder")
    return _bound(builder, out)


def _bound(builder: PlanBuilder, view: View) -> Node:
    builder.bind(node := placeholder("", view.dtype, view.shape), view)
    return node


def _interleaving(result: View, axes: Sequence[_Axis], out: View) -> Iterator[tuple[View, View]]:
    """Each part of a result of `_convolve`, and the window of `out` where it belongs."""
    for runs in itertools.product(*(axis.runs for axis in axes)):
        part, shift, by_phase, by_position = result, 0, [], []
        for i, (axis, run, step) in enumerate(zip(axes, runs, out.strides[2:], strict=True)):
            part = _select(part, 3 + i, run.firsts, axis.phases.firsts)
            part = _select(part, 3 + len(axes) + i, run.positions, axis.positions)
            first = run.positions[0] * axis.stride + run.firsts[0] * axis.dilation - axis.padding
            shift += first * step
            by_phase.append(axis.dilation * step)
            by_position.append(axis.stride * step)
        batch, channel = out.strides[:2]
        strides = [batch, part.shape[2] * channel, channel, *by_phase, *by_position]
        yield part, out.window(part.shape, strides, shift)


def _select(view: View, axis: int, wanted: range, held: range) -> View:
    return view.slice(axis, wanted.start - held.start, wanted.stop - held.start)
