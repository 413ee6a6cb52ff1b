"""Operators that reshape, cut and join."""

from collections.abc import Sequence
from typing import Literal

from fusion_backend._util.decline import Decline, require
from fusion_backend.graph import Node, Shape, Size, dims
from fusion_backend.graph.build import apply, expand, permute, reshape, transpose
from fusion_backend.importers.mxnet.attributes import Bounds, Ints
from fusion_backend.importers.mxnet.guards import Guards
from fusion_backend.importers.mxnet.operators.table import ANY_DTYPE, axis_of, converts
from fusion_backend.ops.entry import with_axis

_KEEP, _INFER, _KEEP_THE_REST, _MERGE_TWO, _SPLIT_IN_TWO = 0, -1, -2, -3, -4
_MAX_PARTS = 1 << 16


def _divided(guards: Guards, size: Size, divisor: Size) -> Size:
    if (whole := dims.quotient(size, divisor)) is not None:
        return whole
    number = guards.fixed(divisor)
    guards.require(dims.equal(size % number, 0), f"{size} cannot be divided by {number}")
    return size // number


def _decoded(guards: Guards, old: Shape, codes: Sequence[int]) -> list[Size]:
    """The shape that `Reshape`'s codes stand for. Each uses up some of the old sizes."""
    sizes, remaining, new = iter(old), iter(codes), list[Size]()
    try:
        for code in remaining:
            if code == _KEEP:
                new.append(next(sizes))
            elif code == _KEEP_THE_REST:
                new += sizes
            elif code == _MERGE_TWO:
                new.append(next(sizes) * next(sizes))
            elif code == _SPLIT_IN_TWO:
                new += _inferred(guards, next(sizes), [next(remaining), next(remaining)])
            else:
                new.append(code)
                next(sizes, None)
    except StopIteration:
        raise Decline(f"its shape {list(codes)} does not fit an input of {list(old)}") from None
    return _inferred(guards, dims.product(old), new)


def _inferred(guards: Guards, total: Size, sizes: Sequence[Size]) -> list[Size]:
    """`sizes`, with any -1 replaced so that their product is `total`."""
    known = [size for size in sizes if size != _INFER]
    why = f"{total} elements cannot take the shape {list(sizes)}"
    require(len(sizes) - len(known) <= 1 and all(guards.value(size) > 0 for size in known), why)
    if len(known) == len(sizes):
        guards.require(dims.equal(total, dims.product(known)), why)
        return known
    for size in sorted(known, key=lambda size: isinstance(size, int)):  # free sizes cancel first
        total = _divided(guards, total, size)
    return [total if size == _INFER else size for size in sizes]


@converts("Reshape reshape", takes=ANY_DTYPE)
def _reshape(
    guards: Guards,
    x: Node,
    *,
    shape: Ints = (),
    reverse: bool = False,
    target_shape: Ints = (),
    keep_highest: bool = False,
) -> Node:
    if not shape:  # the older spelling, in which 0 is the size to infer
        require(target_shape, "it has no shape")
        codes = [size or _INFER for size in target_shape]
        return reshape(x, _decoded(guards, x.shape, [_KEEP, *codes[1:]] if keep_highest else codes))
    step = -1 if reverse else 1
    return reshape(x, _decoded(guards, x.shape[::step], shape[::step])[::step])


@converts("reshape_like", takes=ANY_DTYPE)
def _reshape_like(guards: Guards, x: Node, like: Node) -> Node:
    return reshape(x, _inferred(guards, dims.product(x.shape), like.shape))


@converts("Flatten flatten", takes=ANY_DTYPE)
def flatten(guards: Guards, x: Node) -> Node:
    return reshape(x, (x.shape[axis_of(x, 0)], dims.product(x.shape[1:])))


@converts("expand_dims", takes=ANY_DTYPE)
def _expand_dims(guards: Guards, x: Node, *, axis: int) -> Node:
    axis = axis_of(x, axis, extra=1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@converts("squeeze", takes=ANY_DTYPE)
def _squeeze(guards: Guards, x: Node, *, axis: Ints | None = None) -> Node:
    axes = range(len(x.shape)) if axis is None else {axis_of(x, a) for a in axis}
    ones = [a for a in axes if guards.holds(dims.equal(x.shape[a], 1))]
    require(axis is None or len(ones) == len(axes), f"it cannot squeeze {list(x.shape)} at {axis}")
    return reshape(x, [size for a, size in enumerate(x.shape) if a not in ones] or [1])


@converts("transpose", takes=ANY_DTYPE)
def _transpose(guards: Guards, x: Node, *, axes: Ints = ()) -> Node:
    order = [axis_of(x, axis) for axis in axes] or range(len(x.shape))[::-1]
    require(sorted(order) == [*range(len(x.shape))], f"{axes} are not the axes of {list(x.shape)}")
    return permute(x, order)


@converts("SwapAxis swapaxes", takes=ANY_DTYPE)
def _swap_axes(guards: Guards, x: Node, *, dim1: int = 0, dim2: int = 0) -> Node:
    return transpose(x, axis_of(x, dim1), axis_of(x, dim2))


@converts("broadcast_like", takes=ANY_DTYPE)
def _broadcast_like(guards: Guards, x: Node, like: Node) -> Node:
    pairs = zip(x.shape, like.shape, strict=False)
    expected = [1 if guards.value(old) == 1 and old != new else new for old, new in pairs]
    require(len(x.shape) == len(like.shape), "its inputs differ in rank")
    guards.match("its input", x.shape, tuple(expected))
    return expand(x, like.shape)


@converts("Concat concat _rnn_param_concat", takes=ANY_DTYPE)
def concat(guards: Guards, first: Node, *others: Node, dim: int = 1) -> Node:
    axis = axis_of(first, dim)
    for part in others:
        expected = with_axis(first.shape, axis, *part.shape[axis : axis + 1] or [1])
        guards.match("one of its inputs", part.shape, expected)
    return apply("concat", first, *others, axis=axis) if others else first


@converts("stack", takes=ANY_DTYPE)
def _stack(guards: Guards, first: Node, *others: Node, axis: int = 0) -> Node:
    for part in others:
        guards.match("one of its inputs", part.shape, first.shape)
    return apply("stack", first, *others, axis=axis_of(first, axis, extra=1))


def cut(guards: Guards, x: Node, axis: int, start: Size, length: Size, step: int = 1) -> Node:
    """`length` elements from `start`, all of which must be there."""
    size, stop = x.shape[axis], start + (length - 1) * step + 1
    for condition in (dims.at_most(0, start), dims.at_most(stop, size)):
        guards.require(condition, f"{start}:{stop} is outside axis {axis} of {list(x.shape)}")
    if (start, length) == (0, size):
        return x
    shape = with_axis(x.shape, axis, length)
    return apply("slice", x, shape=shape, axis=axis, start=start, stop=stop, step=step)


@converts("slice_axis", takes=ANY_DTYPE)
def _slice_axis(guards: Guards, x: Node, *, axis: int, begin: int, end: int | None = None) -> Node:
    skipped = (None,) * axis_of(x, axis)
    return slice_(guards, x, begin=(*skipped, begin), end=(*skipped, end))


@converts("slice crop", takes=ANY_DTYPE)
def slice_(guards: Guards, x: Node, *, begin: Bounds, end: Bounds, step: Bounds = ()) -> Node:
    steps = [1 if n is None else n for n in step or (1,) * len(begin)]
    fits = len(begin) == len(end) == len(steps) <= len(x.shape)
    require(fits, f"its bounds do not fit the axes of {list(x.shape)}")
    require(min(steps, default=1) > 0, "we do not slice backwards")
    for axis, (first, last, stride) in enumerate(zip(begin, end, steps, strict=True)):
        size = x.shape[axis]
        start = size + first if first and first < 0 else first or 0
        stop = size if last is None else size + last if last < 0 else last
        stop = stop if guards.holds(dims.at_most(stop, size)) else size
        x = cut(guards, x, axis, start, (stop - start + stride - 1) // stride, stride)
    return x


@converts("slice_like", takes=ANY_DTYPE)
def _slice_like(guards: Guards, x: Node, like: Node, *, axes: Ints = ()) -> Node:
    for axis in [axis_of(x, a) for a in axes] or range(len(x.shape)):
        x = cut(guards, x, axis, 0, like.shape[axis_of(like, axis)])
    return x


@converts("Crop")
def _crop(
    guards: Guards,
    x: Node,
    like: Node | None = None,
    *,
    offset: Ints = (0, 0),
    h_w: Ints = (0, 0),
    center_crop: bool = False,
) -> Node:
    sides = h_w if like is None else like.shape[2:]
    require(len(x.shape) - 2 == len(sides) == len(offset) == 2, "it crops only images of two sides")
    for axis, start, side in zip((2, 3), offset, sides, strict=True):
        x = cut(guards, x, axis, (x.shape[axis] - side) // 2 if center_crop else start, side)
    return x


@converts("SliceChannel split", takes=ANY_DTYPE)
def split(
    guards: Guards, x: Node, *, num_outputs: int, axis: int = 1, squeeze_axis: bool = False
) -> list[Node]:
    require(0 < num_outputs <= _MAX_PARTS, f"it cannot have {num_outputs} outputs")
    axis = axis_of(x, axis)
    if squeeze_axis:
        guards.match("its input", x.shape, with_axis(x.shape, axis, num_outputs))
        if len(x.shape) > 1:
            return [apply("select", x, axis=axis, index=n) for n in range(num_outputs)]
    length = _divided(guards, x.shape[axis], num_outputs)
    return [cut(guards, x, axis, n * length, length) for n in range(num_outputs)]


@converts("Pad pad")
def _pad(
    guards: Guards,
    x: Node,
    *,
    mode: Literal["constant"],
    pad_width: Ints,
    constant_value: float = 0.0,
) -> Node:
    return apply("pad", x, before=pad_width[::2], after=pad_width[1::2], value=constant_value)


@converts("UpSampling", ignoring="num_filter multi_input_mode")
def _upsample(guards: Guards, x: Node, *, scale: int, sample_type: Literal["nearest"]) -> Node:
    """The copy is made channels last, as the layers around it are."""
    require(len(x.shape) == 4, f"{list(x.shape)} is not a batch of images")
    batch, channels, height, width = x.shape
    pixels = reshape(permute(x, (0, 2, 3, 1)), (batch, height, 1, width, 1, channels))
    repeated = expand(pixels, (batch, height, scale, width, scale, channels))
    larger = reshape(repeated, (batch, height * scale, width * scale, channels))
    return permute(larger, (0, 3, 1, 2))
