"""Operators that work along axes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from fusion_backend._util.decline import require
from fusion_backend.graph import Node, dtypes
from fusion_backend.graph.build import apply, cast, expand, reshape
from fusion_backend.importers.torch.aten.table import (
    Type,
    axis_of,
    combine,
    converts,
    count_to,
    in_float32,
    operand,
)
from fusion_backend.ops.dims import maximum, product
from fusion_backend.ops.entry import broadcast


def _axes(x: Node, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    require(x.shape, "it reduces a scalar")
    listed = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return tuple(sorted(axis_of(x, dim) for dim in listed))


def _reduction(op: str) -> Callable[..., Node]:
    def convert(out: Type, x: Node, dims: Any = None, keepdim: bool = False, **_: Any) -> Node:
        is_narrow = out.dtype not in dtypes.FLOATS | {"int64"}
        require(op not in ("sum", "prod") or not is_narrow, f"it sums in {out.dtype}")
        return out.emit(op, cast(x, out.dtype), axes=_axes(x, dims), keepdim=keepdim)

    return convert


converts("sum sum.dim_IntList")(_reduction("sum"))
converts("prod prod.dim_int")(_reduction("prod"))
converts("mean mean.dim")(_reduction("mean"))
converts("amax max")(_reduction("amax"))
converts("amin min")(_reduction("amin"))


def _kept(x: Node, axes: Sequence[int]) -> Type:
    return Type(x.dtype, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))


def _place_of(op: str, out: Type, x: Node, dim: int | None, keepdim: bool = False) -> Node:
    """The first place at which the largest or smallest element stands, or else a NaN."""
    if dim is None:
        x, dim = reshape(x, [product(x.shape)]), 0
    x, axis = operand(x, x.dtype if x.dtype in dtypes.FLOATS else "int64"), axis_of(x, dim)
    is_best = apply("eq", x, _reduction(op)(_kept(x, [axis]), x, axis, True))
    if x.dtype in dtypes.FLOATS:
        is_best = apply("or", is_best, apply("isnan", x))
    size = x.shape[axis]
    places = reshape(count_to(size), (size, *[1] * (len(x.shape) - axis - 1)))
    candidates = apply("where", is_best, places, operand(size, "int64"))
    return reshape(_reduction("amin")(_kept(candidates, [axis]), candidates, axis, True), out.shape)


def _with_place(op: str, outs: Sequence[Type], *args: Any) -> list[Node]:
    return [_reduction(op)(outs[0], *args), _place_of(op, outs[1], *args)]


for _name in ("max", "min"):
    converts(f"arg{_name}")(functools.partial(_place_of, f"a{_name}"))
    converts(f"{_name}.dim")(functools.partial(_with_place, f"a{_name}"))


@converts("count_nonzero count_nonzero.dim_IntList")
def _count(out: Type, x: Node, dims: Any = None, keepdim: bool = False) -> Node:
    return _reduction("sum")(Type("int64", out.shape), operand(x, "bool"), dims, keepdim)


@converts("any any.dim any.dims")
def _any(out: Type, x: Node, dims: Any = None, keepdim: bool = False) -> Node:
    require(dims != [], "it reduces no axis")
    return cast(cast(_count(out, x, dims, keepdim), "bool"), out.dtype)


@converts("all all.dim all.dims")
def _all(out: Type, x: Node, *args: Any) -> Node:
    some_false = _any(Type("bool", out.shape), apply("not", operand(x, "bool")), *args)
    return cast(apply("not", some_false), out.dtype)


@converts("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim")
@converts("norm.ScalarOpt_dtype norm.ScalarOpt_dim_dtype")
def _norm(
    out: Type, x: Node, order: Any, dims: Any = None, keepdim: bool = False, **_: Any
) -> Node:
    require(order is None or isinstance(order, int | float), "its order is a free size")
    require(x.dtype in dtypes.FLOATS, f"we have no norm of {x.dtype}")
    x = cast(x, out.dtype)
    if order in (None, 1, 2):
        return out.emit("norm", x, axes=_axes(x, dims), keepdim=keepdim, order=int(order or 2))
    if order in (math.inf, -math.inf):
        return _reduction("amax" if order > 0 else "amin")(out, apply("abs", x), dims, keepdim)
    if order == 0:
        return cast(_count(out, x, dims, keepdim), out.dtype)
    return _power_norm(out, x, order, dims, keepdim)


@in_float32
def _power_norm(out: Type, x: Node, order: float, dims: Any, keepdim: bool) -> Node:
    total = _reduction("sum")(out, combine("pow", apply("abs", x), order), dims, keepdim)
    return combine("pow", total, 1 / order)


converts("frobenius_norm.dim")(lambda out, x, *args: _norm(out, x, 2, *args))


@converts("linalg_norm linalg_norm.ord_str linalg_matrix_norm.str_ord")
def _vector_or_matrix_norm(
    out: Type, x: Node, order: Any, dims: Any, keepdim: bool, **_: Any
) -> Node:
    """Over two axes, a number names a norm of matrices. Only Frobenius's is one of vectors too."""
    if order in (None, "fro"):
        return _norm(out, x, 2, dims, keepdim)
    require(len(_axes(x, dims)) == 1, f"we have no matrix norm of order {order}")
    return _norm(out, x, order, dims, keepdim)


@converts("cosine_similarity")
@in_float32
def _cosine_similarity(out: Type, x: Node, y: Node, dim: int, eps: float) -> Node:
    def unit(vectors: Node) -> Node:
        length = _norm(_kept(vectors, [axis_of(vectors, dim)]), vectors, 2, dim, True)
        return apply("div", vectors, apply("clamp", length, min=eps, max=None))

    shape = broadcast(x.shape, y.shape)
    units = [unit(expand(operand(vectors, out.dtype), shape)) for vectors in (x, y)]
    return _reduction("sum")(out, apply("mul", *units), dim)


def _never_empty(x: Node, axes: Sequence[int]) -> Node:
    """With -inf added on those axes that are or may be empty, and so have no largest element."""
    may_be_empty = [not isinstance(size, int) or size == 0 for size in x.shape]
    after = tuple(int(axis in axes and flag) for axis, flag in enumerate(may_be_empty))
    if not any(after):
        return x
    shape = [n + 1 if more else n for n, more in zip(x.shape, after, strict=True)]
    return apply("pad", x, shape=shape, before=(0,) * len(after), after=after, value=-math.inf)


@converts("logsumexp special_logsumexp")
@in_float32
def _logsumexp(out: Type, x: Node, dims: Any, keepdim: bool) -> Node:
    x, axes = operand(x, out.dtype), _axes(x, dims)
    peak = _reduction("amax")(_kept(x, axes), _never_empty(x, axes), axes, True)
    is_infinite = combine("eq", apply("abs", peak), math.inf)
    peak = apply("where", is_infinite, operand(0, x.dtype), peak)
    total = _reduction("sum")(_kept(x, axes), apply("exp", apply("sub", x, peak)), axes, True)
    return reshape(apply("add", apply("log", total), peak), out.shape)


@converts("var.correction var.dim")
@in_float32
def _variance(out: Type, x: Node, dims: Any, correction: Any, keepdim: bool) -> Node:
    x, axes = operand(x, x.dtype), _axes(x, dims)
    squares = apply("square", apply("sub", x, _reduction("mean")(_kept(x, axes), x, axes, True)))
    if correction == 0:
        return out.emit("mean", squares, axes=axes, keepdim=keepdim)
    count = product(x.shape[axis] for axis in axes)
    freedom = maximum(0, count - (1 if correction is None else correction))
    return combine("div", out.emit("sum", squares, axes=axes, keepdim=keepdim), freedom)


@converts("std.correction std.dim")
@in_float32
def _deviation(out: Type, *args: Any, **keywords: Any) -> Node:
    return out.emit("sqrt", _variance(out, *args, **keywords))


converts("var")(lambda out, x, unbiased: _variance(out, x, None, unbiased, False))
converts("std")(lambda out, x, unbiased: _deviation(out, x, None, unbiased, False))


@converts("var_mean.correction var_mean.dim")
def _variance_and_mean(
    outs: Sequence[Type], x: Node, dims: Any, correction: Any, keepdim: bool
) -> list[Node]:
    mean = _reduction("mean")(outs[1], x, dims, keepdim)
    return [_variance(outs[0], x, dims, correction, keepdim), mean]


def _along_axis(op: str) -> Callable[..., Node]:
    def convert(out: Type, x: Node, dim: int, *_: Any, **__: Any) -> Node:
        return out.emit(op, cast(x, out.dtype), axis=axis_of(x, dim))

    return convert


converts("softmax.int _softmax special_softmax")(_along_axis("softmax"))
converts("log_softmax.int _log_softmax")(_along_axis("log_softmax"))
converts("cumsum")(_along_axis("cumsum"))
