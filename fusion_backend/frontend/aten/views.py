"""Views, copies, joins, and tensors that are made from nothing."""

from collections.abc import Sequence
from typing import Any

from fusion_backend.decline import require
from fusion_backend.frontend.aten.table import Type, axis_of, converts
from fusion_backend.graph import Dim, Node, Size, dtypes
from fusion_backend.graph.build import apply, cast, expand, permute, reshape, transpose
from fusion_backend.graph.dims import product

_TO_THE_END = 2**63 - 1


@converts("clone contiguous detach alias lift_fresh_copy positive resolve_conj resolve_neg")
def _same(out: Type, x: Node, *_: Any, **__: Any) -> Node:
    return x


@converts("to.dtype to.device to.dtype_layout to.other _to_copy type_as")
def _cast(out: Type, x: Node, *_: Any, **__: Any) -> Node:
    return cast(x, out.dtype)


@converts("view reshape _unsafe_view view_as reshape_as flatten.using_ints unflatten.int ravel")
@converts("squeeze squeeze.dim squeeze.dims unsqueeze view_copy")
def _reshape(out: Type, x: Node, *_: Any) -> Node:
    return reshape(x, out.shape)


@converts("expand expand_as broadcast_to")
def _expand(out: Type, x: Node, *_: Any, **__: Any) -> Node:
    return expand(x, out.shape)


@converts("broadcast_tensors")
def _expand_each(outs: Sequence[Type], tensors: Sequence[Node]) -> list[Node]:
    return [expand(x, out.shape) for x, out in zip(tensors, outs, strict=True)]


@converts("copy")
def _copy(out: Type, x: Node, source: Node, *_: Any) -> Node:
    return expand(cast(source, out.dtype), out.shape)


@converts("permute")
def _permute(out: Type, x: Node, axes: Sequence[int]) -> Node:
    return permute(x, [axis_of(x, axis) for axis in axes])


@converts("transpose.int swapaxes swapdims mT t")
def _transpose(out: Type, x: Node, *axes: int) -> Node:
    return transpose(x, *axes) if len(x.shape) > 1 else x


@converts("numpy_T")
def _reverse_axes(out: Type, x: Node) -> Node:
    return permute(x, range(len(x.shape))[::-1])


@converts("movedim.int moveaxis.int")
def _move_axis(out: Type, x: Node, source: int, destination: int) -> Node:
    axes = list(range(len(x.shape)))
    axes.insert(axis_of(x, destination), axes.pop(axis_of(x, source)))
    return permute(x, axes)


@converts("slice.Tensor")
def _slice(out: Type, x: Node, dim: int, start: Any, stop: Any, step: Size = 1) -> Node:
    start, stop = start or 0, None if stop == _TO_THE_END else stop
    if out.shape == x.shape and (start, step) == (0, 1):
        return x
    return out.emit("slice", x, axis=axis_of(x, dim), start=start, stop=stop, step=step)


@converts("narrow")
def _narrow(out: Type, x: Node, dim: int, start: Size, length: Size) -> Node:
    if isinstance(start, int) and start < 0:
        start = _plus(x.shape[dim], start)
    return _slice(out, x, dim, start, _plus(start, length))


def _plus(a: Size, b: Size) -> Size:
    return a + b if isinstance(a, int) and isinstance(b, int) else Dim(f"({a}) + ({b})")


@converts("split.Tensor split.sizes split_with_sizes chunk unsafe_split.Tensor unsafe_chunk")
@converts("tensor_split.sections")
def _split(outs: Sequence[Type], x: Node, sizes: Any, dim: int) -> list[Node]:
    start: Size = 0
    parts = []
    for out in outs:
        stop = _plus(start, out.shape[dim])
        parts.append(_slice(out, x, dim, start, stop))
        start = stop
    return parts


@converts("select.int")
def _select(out: Type, x: Node, dim: int, index: Size) -> Node:
    return out.emit("select", x, axis=axis_of(x, dim), index=index)


@converts("unbind.int")
def _unbind(outs: Sequence[Type], x: Node, dim: int) -> list[Node]:
    return [_select(out, x, dim, index) for index, out in enumerate(outs)]


@converts("cat concat concatenate")
def _concat(out: Type, tensors: Sequence[Node], dim: int) -> Node:
    axis = dim % len(out.shape)
    # Torch lets a tensor of shape [0] join any other, whatever their rank.
    parts = [cast(x, out.dtype) for x in tensors if x.shape != (0,) and x.shape[axis] != 0]
    require(parts, "all its parts are empty")
    return parts[0] if len(parts) == 1 else out.emit("concat", *parts, axis=axis)


@converts("hstack")
def _hstack(out: Type, tensors: Sequence[Node]) -> Node:
    require(all(x.shape for x in tensors), "it joins scalars")
    return _concat(out, tensors, min(1, len(out.shape) - 1))


@converts("stack")
def _stack(out: Type, tensors: Sequence[Node], dim: int) -> Node:
    return out.emit("stack", *(cast(x, out.dtype) for x in tensors), axis=dim % len(out.shape))


def _cut(x: Node, axis: int, start: int, stop: int) -> Node:
    shape = (*x.shape[:axis], stop - start, *x.shape[axis + 1 :])
    return _slice(Type(x.dtype, shape), x, axis, start, stop)


def _fixed_size(x: Node, axis: int, *others: Any) -> int:
    size = x.shape[axis]
    require(not any(isinstance(n, Dim) for n in (size, *others)), "its extent is not fixed")
    assert isinstance(size, int)
    return size


@converts("slice_scatter")
def _slice_scatter(out: Type, x: Node, source: Node, dim: int, *bounds: Any) -> Node:
    axis = axis_of(x, dim)
    require(bounds[2] == 1, "it writes with a step")
    if source.shape == x.shape:
        return cast(source, out.dtype)
    size = _fixed_size(x, axis, *bounds)
    start, stop, _ = slice(*bounds).indices(size)
    return _concat(
        out, [_cut(x, axis, 0, start), source, _cut(x, axis, max(start, stop), size)], dim
    )


@converts("select_scatter")
def _select_scatter(out: Type, x: Node, source: Node, dim: int, index: int) -> Node:
    axis = axis_of(x, dim)
    size = _fixed_size(x, axis, index)
    row = reshape(source, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    return _slice_scatter(out, x, row, axis, index % size, index % size + 1, 1)


@converts("roll")
def _roll(out: Type, x: Node, shifts: Sequence[int], dims: Sequence[int]) -> Node:
    require(dims, "it rolls the flattened tensor")
    for shift, dim in zip(shifts, dims, strict=True):
        axis = axis_of(x, dim)
        size = _fixed_size(x, axis, shift)
        cut = -shift % max(size, 1)
        x = _concat(out, [_cut(x, axis, cut, size), _cut(x, axis, 0, cut)], axis)
    return x


@converts("repeat")
def _repeat(out: Type, x: Node, repeats: Sequence[Size]) -> Node:
    sizes = (1,) * (len(repeats) - len(x.shape)) + x.shape
    if all(1 in pair for pair in zip(repeats, sizes, strict=True)):
        return expand(x, out.shape)
    spaced = reshape(x, [n for size in sizes for n in (1, size)])
    tiled = expand(spaced, [n for pair in zip(repeats, sizes, strict=True) for n in pair])
    return reshape(tiled, out.shape)


@converts("repeat_interleave.self_int")
def repeat_each(out: Type, x: Node, repeats: Size, dim: int | None, **_: Any) -> Node:
    if dim is None:
        x, dim = reshape(x, [product(x.shape)]), 0
    head, tail = x.shape[: axis_of(x, dim) + 1], x.shape[axis_of(x, dim) + 1 :]
    return reshape(expand(reshape(x, (*head, 1, *tail)), (*head, repeats, *tail)), out.shape)


@converts("pad")
def _pad(out: Type, x: Node, amounts: Sequence[Size], mode: str, value: Any) -> Node:
    require(mode == "constant", f"we have no {mode} padding")
    return _constant_pad(out, x, amounts, value or 0)


@converts("constant_pad_nd")
def _constant_pad(out: Type, x: Node, amounts: Sequence[Size], value: Any) -> Node:
    if not any(amounts):
        return x
    full = [*amounts, *[0] * (2 * len(x.shape) - len(amounts))]
    return out.emit("pad", x, before=tuple(full[-2::-2]), after=tuple(full[::-2]), value=value)


def _filled(out: Type, value: Any) -> Node:
    require(out.dtype in dtypes.PLAIN, f"we make no {out.dtype} tensors")
    return out.emit("full", value=value)


@converts("zeros zeros_like new_zeros zero empty.memory_format empty_like new_empty")
def _zeros(out: Type, *_: Any, **__: Any) -> Node:
    return _filled(out, 0)


@converts("ones ones_like new_ones")
def _ones(out: Type, *_: Any, **__: Any) -> Node:
    return _filled(out, 1)


@converts("full full_like new_full scalar_tensor fill.Scalar")
def _full(out: Type, *args: Any, **_: Any) -> Node:
    return _filled(out, args[-1])


@converts("fill.Tensor")
def _fill(out: Type, x: Node, value: Node) -> Node:
    return _copy(out, x, value)


@converts("arange arange.start arange.start_step")
def _arange(out: Type, *bounds: Any, **_: Any) -> Node:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    whole = not any(isinstance(n, float) and not n.is_integer() for n in (start, step))
    require(whole and out.dtype in dtypes.PLAIN, "its steps are not whole")
    start, step = (int(n) if isinstance(n, float) else n for n in (start, step))
    return cast(apply("arange", dtype="int64", shape=out.shape, start=start, step=step), out.dtype)
