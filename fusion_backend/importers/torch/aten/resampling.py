"""Operators that move or blend the pixels of an image. Each becomes views and reads by index."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from fusion_backend._util.decline import require
from fusion_backend.graph import Node, Size
from fusion_backend.graph.build import apply, cast, permute, reshape
from fusion_backend.importers.torch.aten.table import (
    Type,
    axis_of,
    combine,
    converts,
    count_to,
    operand,
    take,
)
from fusion_backend.ops.dims import choose, equal, maximum

_CUBIC = -0.75  # torch's parameter of the cubic convolution kernel


@converts("pad")
def _pad(out: Type, x: Node, amounts: Sequence[Size], mode: str, value: Any) -> Node:
    if mode == "constant":
        return _constant_pad(out, x, amounts, value or 0)
    return _pad_from_inside(mode, out, x, amounts)


@converts("constant_pad_nd")
def _constant_pad(out: Type, x: Node, amounts: Sequence[Size], value: Any) -> Node:
    if not any(amounts):
        return x
    full = [*amounts, *[0] * (2 * len(x.shape) - len(amounts))]
    return out.emit("pad", x, before=tuple(full[-2::-2]), after=tuple(full[::-2]), value=value)


def _pad_from_inside(mode: str, out: Type, x: Node, amounts: Sequence[Size]) -> Node:
    require(all(isinstance(n, int) and n >= 0 for n in amounts), "it crops, or by a free amount")
    for axis, before in zip(range(len(x.shape))[::-1], amounts[::2], strict=False):
        size, last = x.shape[axis], x.shape[axis] - 1
        index = count_to(out.shape[axis], start=-before)
        if mode == "reflect":
            beyond = apply("abs", combine("sub", apply("abs", index), last))
            index = combine("add", apply("neg", beyond), last)
        elif mode == "replicate":
            index = combine("minimum", combine("maximum", index, 0), last)
        else:
            index = apply("where", combine("gt", index, last), combine("sub", index, size), index)
        x = take(x, axis, index, wrap=mode == "circular")
    return x


@converts("unfold")
def _unfold(out: Type, x: Node, dim: int, size: Size, step: Size) -> Node:
    axis = axis_of(x, dim)
    starts = reshape(count_to(out.shape[axis], step=step), (out.shape[axis], 1))
    windows = take(x, axis, apply("add", starts, count_to(size)))
    return permute(windows, [*range(axis + 1), *range(axis + 2, len(out.shape)), axis + 1])


@converts("im2col")
def _patches(out: Type, x: Node, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Node:
    *outer, height, width = x.shape
    padded = [height + 2 * padding[0], width + 2 * padding[1]]
    amounts = [padding[1], padding[1], padding[0], padding[0]]
    x = _constant_pad(Type(x.dtype, (*outer, *padded)), x, amounts, 0)
    for side in (1, 0):
        count = (padded[side] - (kernel[side] - 1) * dilation[side] - 1) // stride[side] + 1
        taps = reshape(count_to(kernel[side], step=dilation[side]), (kernel[side], 1))
        x = take(x, len(outer) + side, apply("add", taps, count_to(count, step=stride[side])))
    return reshape(_permute_last(x, 0, 2, 1, 3), out.shape)


def _permute_last(x: Node, *axes: int) -> Node:
    first = len(x.shape) - len(axes)
    return permute(x, [*range(first), *(first + axis for axis in axes)])


@converts("pixel_shuffle")
def _pixel_shuffle(out: Type, x: Node, factor: int) -> Node:
    blocks = reshape(x, (*out.shape[:-2], factor, factor, *x.shape[-2:]))
    return reshape(_permute_last(blocks, 2, 0, 3, 1), out.shape)


@converts("pixel_unshuffle")
def _pixel_unshuffle(out: Type, x: Node, factor: int) -> Node:
    blocks = reshape(x, (*x.shape[:-2], out.shape[-2], factor, out.shape[-1], factor))
    return reshape(_permute_last(blocks, 1, 3, 0, 2), out.shape)


@converts("channel_shuffle")
def _channel_shuffle(out: Type, x: Node, groups: Size) -> Node:
    batch, channels, *spatial = x.shape
    grouped = reshape(x, (batch, groups, channels // groups, *spatial))
    return reshape(permute(grouped, [0, 2, 1, *range(3, len(grouped.shape))]), out.shape)


# From the place in the source of each pixel of the result, the pixels to read and their weights.
_Taps: TypeAlias = Callable[[Node], Sequence[tuple[int, Node]]]


def _step(old: Size, new: Size, factor: float | None, align_corners: bool, cubic: bool) -> Node:
    """The distance between two pixels of the result, in pixels of the source."""
    if align_corners:
        return operand((old - 1) / maximum(new - 1, 1), "float32")
    step = 1 / factor if factor else old / new
    if factor and not cubic:  # the others copy a side that keeps its size, whatever the factor
        step = choose(equal(old, new), 1, step)
    return operand(step, "float32")


def _clamped(x: Node, axis: int, places: Node) -> Node:
    index = combine("maximum", cast(places, "int64"), 0)
    return take(x, axis, combine("minimum", index, x.shape[axis] - 1))


def _nearest(shift: float, out: Type, x: Node, size: Any, factors: Sequence[float] | None) -> Node:
    is_whole = all(float(factor).is_integer() for factor in factors or ())
    require(is_whole, "torch's own kernels differ on a factor that is not whole")
    for axis in range(2, len(x.shape)):
        factor = factors[axis - 2] if factors else None
        step = _step(x.shape[axis], out.shape[axis], factor, align_corners=False, cubic=False)
        centres = combine("add", cast(count_to(out.shape[axis]), "float32"), shift)
        x = _clamped(x, axis, apply("mul", centres, step))
    return x


def _linear_taps(fraction: Node) -> list[tuple[int, Node]]:
    return [(0, combine("add", apply("neg", fraction), 1)), (1, fraction)]


def _cubic_taps(fraction: Node) -> list[tuple[int, Node]]:
    def weight(offset: int) -> Node:
        a, distance = _CUBIC, apply("abs", combine("sub", fraction, offset))
        first, *rest = (a + 2, -a - 3, 0, 1) if offset in (0, 1) else (a, -5 * a, 8 * a, -4 * a)
        total = operand(first, "float32")
        for coefficient in rest:
            total = combine("add", apply("mul", total, distance), coefficient)
        return total

    return [(offset, weight(offset)) for offset in (-1, 0, 1, 2)]


def _blend(taps: _Taps, out: Type, x: Node, size: Any, align_corners: bool, factors: Any) -> Node:
    require(x.dtype == "float32", f"we do not interpolate in {x.dtype}")
    for axis in range(len(x.shape) - 1, 1, -1):
        new, factor = out.shape[axis], factors[axis - 2] if factors else None
        step = _step(x.shape[axis], new, factor, align_corners, cubic=taps is _cubic_taps)
        half = 0 if align_corners else 0.5
        centres = combine("add", cast(count_to(new), "float32"), half)
        places = combine("sub", apply("mul", centres, step), half)
        if taps is _linear_taps:
            places = combine("maximum", places, 0)
        whole, along_axis = apply("floor", places), (new, *[1] * (len(x.shape) - axis - 1))
        # Where a side keeps its size, both linear taps read one pixel, so a NaN does not spread.
        apart = choose(equal(x.shape[axis], new), 0, 1) if taps is _linear_taps else 1
        terms = [
            apply(
                "mul",
                _clamped(x, axis, combine("add", whole, at * apart)),
                reshape(weight, along_axis),
            )
            for at, weight in taps(apply("sub", places, whole))
        ]
        x = functools.reduce(functools.partial(apply, "add"), terms)
    return x


@converts("grid_sampler grid_sampler_2d")
def _grid_sample(out: Type, x: Node, grid: Node, mode: int, padding: int, aligned: bool) -> Node:
    require(len(x.shape) == 4 and mode < 2, "it samples a volume, or by a cubic")
    require(x.dtype == "float32", f"we do not interpolate in {x.dtype}")
    return out.emit(
        "grid_sample",
        x,
        grid,
        mode=("bilinear", "nearest")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=aligned,
    )


for _rank, _kind in ((1, "linear"), (2, "bilinear"), (3, "trilinear")):
    converts(f"reflection_pad{_rank}d")(functools.partial(_pad_from_inside, "reflect"))
    converts(f"replication_pad{_rank}d")(functools.partial(_pad_from_inside, "replicate"))
    converts(f"upsample_nearest{_rank}d.vec")(functools.partial(_nearest, 0))
    converts(f"_upsample_nearest_exact{_rank}d.vec")(functools.partial(_nearest, 0.5))
    converts(f"upsample_{_kind}{_rank}d.vec")(functools.partial(_blend, _linear_taps))
converts("upsample_bicubic2d.vec")(functools.partial(_blend, _cubic_taps))
