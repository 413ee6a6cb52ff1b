"""Operators that work along axes."""

from collections.abc import Callable, Sequence
from typing import Any

from fusion_backend.decline import require
from fusion_backend.frontend.aten.table import Type, axis_of, converts, operand
from fusion_backend.graph import Dim, Node, dtypes
from fusion_backend.graph.build import apply, cast
from fusion_backend.graph.dims import product


def _axes(x: Node, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    require(x.shape, "it reduces a scalar")
    listed = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return tuple(sorted(axis_of(x, dim) for dim in listed))


def _reduction(op: str) -> Callable[..., Node]:
    def convert(out: Type, x: Node, dims: Any = None, keepdim: bool = False, **_: Any) -> Node:
        require(
            op != "sum" or out.dtype not in ("bool", "uint8", "int8", "int16", "int32"), _NARROW
        )
        return out.emit(op, cast(x, out.dtype), axes=_axes(x, dims), keepdim=keepdim)

    return convert


_NARROW = "it sums in a narrow integer type"

converts("sum sum.dim_IntList")(_reduction("sum"))
converts("mean mean.dim")(_reduction("mean"))
converts("amax max")(_reduction("amax"))
converts("amin min")(_reduction("amin"))
converts("max.dim")(lambda outs, *args: [_reduction("amax")(outs[0], *args), None])
converts("min.dim")(lambda outs, *args: [_reduction("amin")(outs[0], *args), None])


@converts("any any.dim")
def _any(out: Type, x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    count = _reduction("sum")(Type("int64", out.shape), operand(x, "bool"), dim, keepdim)
    return cast(cast(count, "bool"), out.dtype)


@converts("all all.dim")
def _all(out: Type, x: Node, *args: Any) -> Node:
    some_false = _any(Type("bool", out.shape), apply("not", operand(x, "bool")), *args)
    return cast(apply("not", some_false), out.dtype)


@converts("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim")
@converts("norm.ScalarOpt_dtype norm.ScalarOpt_dim_dtype")
def _norm(
    out: Type, x: Node, order: Any, dims: Any = None, keepdim: bool = False, **_: Any
) -> Node:
    require(order in (None, 1, 2), f"we have no norm of order {order}")
    require(x.dtype in dtypes.FLOATS, f"we have no norm of {x.dtype}")
    x = cast(x, out.dtype)
    return out.emit("norm", x, axes=_axes(x, dims), keepdim=keepdim, order=int(order or 2))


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


@converts("var.correction var.dim")
def _variance(out: Type, x: Node, dims: Any, correction: Any, keepdim: bool) -> Node:
    x, axes = operand(x, x.dtype), _axes(x, dims)
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    centred = apply("sub", x, apply("mean", x, shape=kept, axes=axes, keepdim=True))
    total = out.emit("sum", apply("square", centred), axes=axes, keepdim=keepdim)
    count = product(x.shape[axis] for axis in axes)
    correction = 1 if correction is None else float(correction)
    freedom = (
        max(0, count - correction)
        if isinstance(count, int)
        else Dim(f"max(0, {count} - {correction})")
    )
    return out.emit("div", total, operand(freedom, out.dtype))


@converts("std.correction std.dim")
def _deviation(out: Type, *args: Any, **keywords: Any) -> Node:
    return out.emit("sqrt", _variance(out, *args, **keywords))


def _along_axis(op: str) -> Callable[..., Node]:
    def convert(out: Type, x: Node, dim: int, *_: Any, **__: Any) -> Node:
        return out.emit(op, cast(x, out.dtype), axis=axis_of(x, dim))

    return convert


converts("softmax.int _softmax")(_along_axis("softmax"))
converts("log_softmax.int _log_softmax")(_along_axis("log_softmax"))
converts("cumsum")(_along_axis("cumsum"))
