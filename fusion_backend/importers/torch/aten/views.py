"""Views, copies, joins, and tensors that are made from nothing."""

from collections.abc import Sequence
from typing import Any

from fusion_backend._util.decline import require
from fusion_backend.graph import Dim, Node, Size, dtypes
from fusion_backend.graph.build import apply, cast, expand, permute, reshape, transpose
from fusion_backend.importers.torch.aten.table import Type, axis_of, converts, count_to, operand
from fusion_backend.ops.dims import choose, less, maximum, minimum, product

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


@converts("movedim.int moveaxis.int movedim.intlist moveaxis.intlist")
def _move_axes(out: Type, x: Node, sources: Any, places: Any) -> Node:
    pairs = [(places, sources)] if isinstance(sources, int) else zip(places, sources, strict=True)
    moved = {axis_of(x, place): axis_of(x, source) for place, source in pairs}
    others = (axis for axis in range(len(x.shape)) if axis not in moved.values())
    return permute(x, [moved[a] if a in moved else next(others) for a in range(len(x.shape))])


@converts("slice.Tensor")
def _slice(out: Type, x: Node, dim: int, start: Any, stop: Any, step: Size = 1) -> Node:
    start, stop = start or 0, None if stop == _TO_THE_END else stop
    if out.shape == x.shape and (start, step) == (0, 1):
        return x
    return out.emit("slice", x, axis=axis_of(x, dim), start=start, stop=stop, step=step)


@converts("narrow")
def _narrow(out: Type, x: Node, dim: int, start: Size, length: Size) -> Node:
    start = _from_start(start, x.shape[dim])
    return _slice(out, x, dim, start, start + length)


def _from_start(index: Size, size: Size) -> Any:
    """An index that may count from the end, as one that does not."""
    return choose(less(index, 0), index + size, index)


@converts("split.Tensor split.sizes split_with_sizes chunk unsafe_split.Tensor unsafe_chunk")
@converts("tensor_split.sections unsafe_split_with_sizes")
def _split(outs: Sequence[Type], x: Node, sizes: Any, dim: int) -> list[Node]:
    start: Size = 0
    parts = []
    for out in outs:
        stop = start + out.shape[dim]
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


@converts("vstack row_stack")
def _vstack(out: Type, tensors: Sequence[Node]) -> Node:
    rows = [x if len(x.shape) > 1 else reshape(x, (1, *out.shape[1:])) for x in tensors]
    return _concat(out, rows, 0)


@converts("meshgrid meshgrid.indexing")
def _meshgrid(outs: Sequence[Type], tensors: Sequence[Node], indexing: str = "ij") -> list[Node]:
    shape, axes = outs[0].shape, list(range(len(tensors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = [(shape[axis], *[1] * (len(shape) - axis - 1)) for axis in axes]
    return [expand(reshape(x, line), shape) for x, line in zip(tensors, lines, strict=True)]


@converts("stack")
def _stack(out: Type, tensors: Sequence[Node], dim: int) -> Node:
    return out.emit("stack", *(cast(x, out.dtype) for x in tensors), axis=dim % len(out.shape))


def _cut(x: Node, axis: int, start: Size, stop: Size) -> Node:
    shape = (*x.shape[:axis], stop - start, *x.shape[axis + 1 :])
    return _slice(Type(x.dtype, shape), x, axis, start, stop)


def _written(out: Type, x: Node, source: Node, axis: int, start: Size) -> Node:
    """`x` with `source` in place of the part of it that begins at `start`."""
    stop = start + source.shape[axis]
    return _concat(out, [_cut(x, axis, 0, start), source, _cut(x, axis, stop, x.shape[axis])], axis)


@converts("slice_scatter")
def _slice_scatter(
    out: Type, x: Node, source: Node, dim: int, start: Size | None, stop: Any, step: Size
) -> Node:
    require(step == 1, "it writes with a step")
    if source.shape == x.shape:
        return cast(source, out.dtype)
    size = x.shape[dim]
    first = minimum(maximum(_from_start(start, size), 0), size) if start else 0
    return _written(out, x, source, axis_of(x, dim), first)


@converts("select_scatter")
def _select_scatter(out: Type, x: Node, source: Node, dim: int, index: Size) -> Node:
    axis = axis_of(x, dim)
    row = reshape(source, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    return _written(out, x, row, axis, _from_start(index, x.shape[axis]))


@converts("roll")
def _roll(out: Type, x: Node, shifts: Sequence[Size], dims: Sequence[int]) -> Node:
    require(dims, "it rolls the flattened tensor")
    for shift, dim in zip(shifts, dims, strict=True):
        axis, size = axis_of(x, dim), x.shape[dim]
        cut = -shift % maximum(size, 1)
        x = _concat(out, [_cut(x, axis, cut, size), _cut(x, axis, 0, cut)], axis)
    return x


@converts("diff")
def _diff(
    out: Type, x: Node, order: int, dim: int, before: Node | None, after: Node | None
) -> Node:
    require(order == 1, "it takes differences of differences")
    axis, length = axis_of(x, dim), out.shape[dim]
    whole = (*out.shape[:axis], length + 1, *out.shape[axis + 1 :])
    x = _concat(Type(out.dtype, whole), [part for part in (before, x, after) if part], axis)
    x = operand(x, out.dtype)
    later, earlier = _slice(out, x, axis, 1, None), _slice(out, x, axis, 0, length)
    return out.emit("ne" if out.dtype == "bool" else "sub", later, earlier)


@converts("repeat tile")
def _repeat(out: Type, x: Node, repeats: Sequence[Size]) -> Node:
    repeats = [*[1] * (len(x.shape) - len(repeats)), *repeats]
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
    # A number that follows from free sizes may be a fraction, such as 1 / length.
    is_whole = all(
        out.dtype in dtypes.INTEGERS if isinstance(n, Dim) else float(n).is_integer()
        for n in (start, step)
    )
    require(is_whole and out.dtype in dtypes.PLAIN, "its steps may not be whole")
    start, step = (int(n) if isinstance(n, float) else n for n in (start, step))
    return cast(count_to(out.shape[0], start, step), out.dtype)


@converts("eye eye.m")
def _eye(out: Type, *_: Any, **__: Any) -> Node:
    rows, columns = map(count_to, out.shape)
    return cast(apply("eq", reshape(rows, (*rows.shape, 1)), columns), out.dtype)
