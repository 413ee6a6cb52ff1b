"""The shape that each op gives, on numbers. Capture needs none of this, as export has its own.

A rule takes the shape that the node claims, its inputs' shapes and its attributes. It raises
ValueError where those do not fit together.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from fusion_backend.graph.ops import OPS

_Shape: TypeAlias = tuple[int, ...]
_Rule: TypeAlias = Callable[..., Sequence[int]]


def _is_whole(value: Any) -> bool:
    is_integer = type(value) is not bool and isinstance(value, Integral)
    return is_integer and -(1 << 63) <= int(value) < 1 << 63


def _is_real(value: Any) -> bool:
    return isinstance(value, bool | float | np.floating) or _is_whole(value)


def _are_whole(lowest: int) -> Callable[[Any], bool]:
    return lambda x: (
        type(x) in (tuple, list) and all(_is_whole(n) and lowest <= n < 1 << 31 for n in x)
    )


_ATTRS: dict[str, Callable[[Any], bool]] = {
    name: check
    for names, check in {
        "axis rank groups index zero_point order": _is_whole,
        "stop": lambda x: x is None or _is_whole(x),
        "skip": lambda x: x is None or (_is_whole(x) and x >= 0),
        "start step slope alpha scale input_scale beta threshold eps fill": _is_real,
        "min max": lambda x: x is None or _is_real(x),
        "value": lambda x: _is_real(x) or isinstance(x, complex),
        "keepdim wrap closed ceil_mode count_padding causal masked_rows_zero": (
            lambda x: type(x) is bool
        ),
        "axes padding output_padding": _are_whole(0),
        "kernel stride dilation": _are_whole(1),
        "before after": _are_whole(-(1 << 31)),
        "approximate": lambda x: x in ("none", "tanh"),
        "mode": lambda x: x in ("sum", "mean", "max"),
    }.items()
    for name in names.split()
}
_RULES: dict[str, _Rule] = {}


def result_shape(
    op: str, claimed: _Shape, inputs: Sequence[_Shape], attrs: Mapping[str, Any]
) -> _Shape:
    for name, value in attrs.items():
        _need(_ATTRS[name](value), f"its {name} cannot be {value!r}")
    if OPS[op].kind == "elementwise":
        return _broadcast(*inputs)
    return tuple(_RULES[op](claimed, *inputs, **attrs))


def _rule(ops: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(ops.split(), rule))
        return rule

    return register


def _need(condition: object, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def _fit(condition: object, *shapes: _Shape) -> None:
    if not condition:
        raise ValueError(f"it cannot take the shapes {', '.join(str(list(x)) for x in shapes)}")


def _broadcast(*shapes: _Shape) -> _Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    wide = [set(column) - {1} or {1} for column in columns]
    _fit(all(len(sizes) == 1 for sizes in wide), *shapes)
    return tuple(sizes.pop() for sizes in wide)


def _check_axes(x: _Shape, *axes: int) -> None:
    are_sorted = list(axes) == sorted(set(axes))
    _need(are_sorted and all(0 <= a < len(x) for a in axes), f"{list(x)} has no axes {list(axes)}")


def _with(x: _Shape, axis: int, *sizes: int) -> _Shape:
    _check_axes(x, axis)
    return (*x[:axis], *sizes, *x[axis + 1 :])


@_rule("amp_cast")
def _same(out: _Shape, x: _Shape) -> _Shape:
    return x


@_rule("round_rows")
def _round_rows(out: _Shape, x: _Shape, *factors: _Shape) -> _Shape:
    _fit(x and {*factors} <= {x[-1:]}, x, *factors)
    return x


@_rule("full")
def _full(out: _Shape, value: Any) -> _Shape:
    return out


@_rule("arange")
def _arange(out: _Shape, start: int, step: int) -> _Shape:
    _need(abs(start) < 1 << 63 and abs(step) < 1 << 63, f"it cannot count from {start} by {step}")
    return (math.prod(out),)


@_rule("reshape")
def _reshape(out: _Shape, x: _Shape) -> _Shape:
    _need(math.prod(x) == math.prod(out), f"{list(x)} cannot be reshaped to {list(out)}")
    return out


@_rule("expand")
def _expand(out: _Shape, x: _Shape) -> _Shape:
    return _broadcast(out, x)


@_rule("permute")
def _permute(out: _Shape, x: _Shape, axes: Sequence[int]) -> _Shape:
    _need(sorted(axes) == list(range(len(x))), f"{list(axes)} is no order of the axes of {list(x)}")
    return tuple(x[axis] for axis in axes)


@_rule("slice")
def _slice(out: _Shape, x: _Shape, axis: int, start: int, stop: int | None, step: int) -> _Shape:
    _check_axes(x, axis)
    _need(step > 0, f"its step cannot be {step}")
    return _with(x, axis, len(range(x[axis])[start:stop:step]))


@_rule("select")
def _select(out: _Shape, x: _Shape, axis: int, index: int) -> _Shape:
    rest = _with(x, axis)
    _need(-x[axis] <= index < x[axis] or 0 in rest, f"{list(x)} has no {index} on axis {axis}")
    return rest


@_rule("sum mean amax amin norm")
def _reduce(out: _Shape, x: _Shape, axes: Sequence[int], keepdim: bool, order: int = 2) -> _Shape:
    _check_axes(x, *axes)
    _need(order in (1, 2), f"its order cannot be {order}")
    return tuple(1 if a in axes else n for a, n in enumerate(x) if keepdim or a not in axes)


@_rule("softmax log_softmax cumsum")
def _along(out: _Shape, x: _Shape, axis: int) -> _Shape:
    _check_axes(x, axis)
    return x


@_rule("concat")
def _concat(out: _Shape, *parts: _Shape, axis: int) -> _Shape:
    _fit(len({_with(x, axis) for x in parts}) == 1, *parts)
    return _with(parts[0], axis, sum(x[axis] for x in parts))


@_rule("stack")
def _stack(out: _Shape, *parts: _Shape, axis: int) -> _Shape:
    _fit(len(set(parts)) == 1 and 0 <= axis <= len(parts[0]), *parts)
    return (*parts[0][:axis], len(parts), *parts[0][axis:])


@_rule("pad")
def _pad(out: _Shape, x: _Shape, before: _Shape, after: _Shape, value: Any) -> _Shape:
    _need(len(x) == len(before) == len(after), f"it does not pad each axis of {list(x)}")
    return tuple(map(sum, zip(x, before, after, strict=True)))


@_rule("gather")
def _gather(out: _Shape, x: _Shape, index: _Shape, axis: int) -> _Shape:
    _fit(len(x) == len(index), x, index)
    pairs = zip(_with(x, axis), _with(index, axis), strict=True)
    _fit(0 in index or all(size >= taken for size, taken in pairs), x, index)
    return index


@_rule("index")
def _index(out: _Shape, x: _Shape, *indices: _Shape, axes: Sequence[int], wrap: bool) -> _Shape:
    _check_axes(x, *axes)
    _need(len(axes) == len(indices) > 0, "it lacks an index for each of its axes")
    rest = [size for axis, size in enumerate(x) if axis not in axes]
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return (*rest[:first], *_broadcast(*indices), *rest[first:])


@_rule("embedding")
def _embedding(out: _Shape, table: _Shape, ids: _Shape) -> _Shape:
    _fit(len(table) == 2, table, ids)
    return (*ids, table[1])


@_rule("embedding_bag")
def _bag(out: _Shape, table: _Shape, ids: _Shape, *scales: _Shape, **_: Any) -> _Shape:
    _fit(len(table) == 2 and ids and _broadcast(ids, *scales) == ids, table, ids, *scales)
    return (*ids[:-1], table[1])


@_rule("ragged_embedding_bag")
def _ragged_bag(
    out: _Shape, table: _Shape, ids: _Shape, starts: _Shape, *scales: _Shape, closed: bool, **_: Any
) -> _Shape:
    ranks = len(table), len(ids), len(starts)
    _fit(ranks == (2, 1, 1) and {*scales} <= {ids}, table, ids, starts, *scales)
    return starts[0] - closed, table[1]


@_rule("dequantize_rows")
def _dequantize_rows(out: _Shape, x: _Shape, scales: _Shape) -> _Shape:
    _fit(x and scales == x[:1], x, scales)
    return x


@_rule("linear")
def _linear(out: _Shape, x: _Shape, weight: _Shape, *bias: _Shape) -> _Shape:
    _fit(len(weight) == 2 and x[-1:] == weight[1:] and {*bias} <= {weight[:1]}, x, weight, *bias)
    return (*x[:-1], weight[0])


@_rule("matmul")
def _matmul(out: _Shape, x: _Shape, y: _Shape) -> _Shape:
    _fit(min(len(x), len(y)) >= 2 and x[-1] == y[-2], x, y)
    return (*_broadcast(x[:-2], y[:-2]), x[-2], y[-1])


@_rule("attention")
def _attention(out: _Shape, q: _Shape, k: _Shape, v: _Shape, *masks: _Shape, **_: Any) -> _Shape:
    _fit(min(map(len, (q, k, v))) >= 2 and q[-1] == k[-1] and k[-2] == v[-2], q, k, v)
    scores = (*_broadcast(q[:-2], k[:-2], v[:-2]), q[-2], k[-2])
    _fit(_broadcast(scores, *masks) == scores, scores, *masks)
    return (*scores[:-1], v[-1])


def _per_axis(x: _Shape, *amounts: _Shape) -> list[tuple[int, ...]]:
    """For each axis of an image, its size and its own of each of the amounts."""
    _need(3 <= len(x) <= 5, f"{list(x)} is no batch of images")
    _need({*map(len, amounts)} == {len(x) - 2}, f"its window does not fit the axes of {list(x)}")
    return list(zip(x[2:], *amounts, strict=True))


@_rule("conv")
def _conv(
    out: _Shape, x: _Shape, weight: _Shape, *bias: _Shape, groups: int, **attrs: Any
) -> _Shape:
    axes = _per_axis(x, weight[2:], *(attrs[k] for k in ("stride", "dilation", "before", "after")))
    fits = groups > 0 and x[1] == weight[1] * groups and weight[0] % groups == 0
    _fit(fits and {*bias} <= {weight[:1]} and all(weight[2:]), x, weight, *bias)
    _need(min(*attrs["before"], *attrs["after"]) >= 0, "its padding is negative")
    return (x[0], weight[0], *((n + a + b - d * (k - 1) - 1) // s + 1 for n, k, s, d, a, b in axes))


@_rule("conv_transpose")
def _conv_transpose(
    out: _Shape, x: _Shape, weight: _Shape, *bias: _Shape, groups: int, **attrs: Any
) -> _Shape:
    names = ("stride", "dilation", "padding", "output_padding")
    axes = _per_axis(x, weight[2:], *(attrs[name] for name in names))
    fits = groups > 0 and x[1] == weight[0] and weight[0] % groups == 0
    _fit(fits and {*bias} <= {(weight[1] * groups,)} and all(weight[2:]), x, weight, *bias)
    sizes = ((n - 1) * s + d * (k - 1) - 2 * p + extra + 1 for n, k, s, d, p, extra in axes)
    return (x[0], weight[1] * groups, *sizes)


@_rule("max_pool avg_pool")
def _pool(out: _Shape, x: _Shape, kernel: _Shape, ceil_mode: bool, **attrs: Any) -> _Shape:
    dilation = attrs.get("dilation", (1,) * len(kernel))
    sizes = []
    for n, k, stride, padding, d in _per_axis(
        x, kernel, attrs["stride"], attrs["padding"], dilation
    ):
        count = (n + 2 * padding - d * (k - 1) - 1 + ceil_mode * (stride - 1)) // stride + 1
        sizes.append(count - (ceil_mode and (count - 1) * stride >= n + padding))
    return (*x[:2], *sizes)


@_rule("adaptive_max_pool adaptive_avg_pool")
def _adaptive_pool(out: _Shape, x: _Shape, rank: int) -> _Shape:
    _fit(len(_per_axis(x, out[2:])) == rank, x)
    return (*x[:2], *out[2:])


@_rule("batch_norm group_norm")
def _channel_norm(out: _Shape, x: _Shape, *each: _Shape, eps: float, groups: int = 1) -> _Shape:
    _fit(len(x) >= 2 and {*each} <= {x[1:2]}, x, *each)
    _need(x[1] % groups == 0 if groups > 0 else not x[1], f"{list(x)} has no {groups} groups")
    return x


@_rule("layer_norm rms_norm")
def _row_norm(out: _Shape, x: _Shape, *affine: _Shape, rank: int, eps: float) -> _Shape:
    _fit(0 < rank <= len(x) and {*affine} <= {x[-rank:]}, x, *affine)
    return x
