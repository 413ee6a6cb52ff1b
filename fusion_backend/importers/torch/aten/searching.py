"""Operators that order values, or look for them."""

from collections.abc import Sequence
from typing import Any

from fusion_backend._util.decline import require
from fusion_backend.graph import Node, Size, dtypes
from fusion_backend.graph.build import apply, cast, reshape, results_of
from fusion_backend.importers.torch.aten.elementwise import common_dtype
from fusion_backend.importers.torch.aten.table import Type, axis_of, converts, operand, rounded
from fusion_backend.ops.dims import product


def _widened(x: Node) -> Node:
    """The same values, in a dtype that the kernels compare."""
    if x.dtype == "float64":
        return x
    return operand(x, "float32" if x.dtype in dtypes.FLOATS else "int64")


def _ordered(op: str, x: Node, dim: int, **attrs: Any) -> list[Node]:
    values, indices = results_of(apply(op, _widened(x), axis=axis_of(x, dim), **attrs))
    return [cast(values, x.dtype), indices]


@converts("sort sort.stable")
def _sort(outs: Sequence[Type], x: Node, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return _ordered("sort", x, dim, descending=descending)


@converts("argsort argsort.stable")
def _argsort(out: Type, *args: Any, **keywords: Any) -> Any:
    return _sort([], *args, **keywords)[1]


@converts("topk")
def _topk(outs: Sequence[Type], x: Node, k: Size, dim: int, largest: bool, in_order: bool) -> Any:
    return _ordered("topk", x, dim, k=k, largest=largest, sorted=in_order)


def _comparable(first: Any, second: Any) -> list[Node]:
    dtype = common_dtype(first, second)
    return [_widened(rounded(x, dtype)) for x in (first, second)]


@converts("searchsorted.Tensor searchsorted.Scalar")
def _searchsorted(
    out: Type, lines: Node, x: Any, right: bool, side: Any = None, sorter: Any = None, **_: Any
) -> Node:
    lines, x = _comparable(lines, x)
    if sorter:
        lines = apply("gather", lines, sorter, axis=len(lines.shape) - 1)
    return cast(apply("searchsorted", x, lines, right=right or side == "right"), out.dtype)


@converts("bucketize.Tensor bucketize.Scalar")
def _bucketize(out: Type, x: Any, boundaries: Node, **keywords: Any) -> Node:
    return _searchsorted(out, boundaries, x, **keywords)


@converts("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor")
def _isin(out: Type, x: Any, members: Any, assume_unique: bool, invert: bool) -> Node:
    """A member has two different places among the sorted members: before its equals, and after."""
    require(not assume_unique, "its answer is undefined if values repeat")
    x, members = _comparable(x, members)
    # Negation reverses the order, but leaves the NaNs first, where a search passes over them.
    reverse = "neg" if x.dtype in dtypes.FLOATS else "not"
    ordered, _ = _ordered("sort", reshape(members, [product(members.shape)]), 0, descending=True)
    operands = apply(reverse, x), apply(reverse, ordered)
    places = (apply("searchsorted", *operands, right=right) for right in (False, True))
    return out.emit("eq" if invert else "ne", *places)
