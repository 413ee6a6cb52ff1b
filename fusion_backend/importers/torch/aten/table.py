"""The table of converters, and what they all need."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from fusion_backend._util.decline import require
from fusion_backend.graph import Dim, Node, Shape, Size, dtypes
from fusion_backend.graph.build import apply, cast, constant

CONVERTERS: dict[str, Callable[..., Any]] = {}

_Converter = TypeVar("_Converter", bound=Callable[..., Any])


class Type(NamedTuple):
    """The type of a result. An operator with several results gets a list of these."""

    dtype: str
    shape: Shape

    def emit(self, op: str, *inputs: Node | None, **attrs: Any) -> Node:
        return apply(op, *inputs, dtype=self.dtype, shape=self.shape, **attrs)


def converts(names: str) -> Callable[[_Converter], _Converter]:
    """Register for each `operator.overload`. A bare `operator` is its default overload."""

    def register(converter: _Converter) -> _Converter:
        for name in names.split():
            CONVERTERS[f"aten.{name}" if "." in name else f"aten.{name}.default"] = converter
        return converter

    return register


def in_float32(converter: Callable[..., Node]) -> Callable[..., Node]:
    """For an operator that becomes several ops: torch rounds a 16-bit result once, at its end."""

    def convert(out: Type, *args: Any, **keywords: Any) -> Node:
        if out.dtype not in dtypes.LOW_FLOATS:
            return converter(out, *args, **keywords)
        wide = (operand(x, "float32") if isinstance(x, Node) else x for x in args)
        return cast(converter(Type("float32", out.shape), *wide, **keywords), out.dtype)

    return convert


def axis_of(x: Node, dim: int, extra: int = 0) -> int:
    require(len(x.shape) + extra, "it names an axis of a scalar")
    return dim % (len(x.shape) + extra)


def operand(value: Any, dtype: str) -> Node:
    """A tensor, a number or a size as an operand of arithmetic in `dtype`."""
    require(dtype in dtypes.PLAIN, f"we have no arithmetic in {dtype}")
    if isinstance(value, Node):
        require(value.dtype in dtypes.PLAIN, f"we have no arithmetic in {value.dtype}")
        return cast(value, dtype)
    if dtype in dtypes.LOW_FLOATS:  # beside which torch may keep a number at full precision
        dtype = "float32"
    if isinstance(value, Dim):
        return apply("full", dtype=dtype, shape=(), value=value)
    return constant(value, dtype)


def rounded(value: Any, dtype: str) -> Node:
    """Like `operand`, for an operator that first rounds a number to the tensor's 16 bits."""
    return cast(operand(value, dtype), dtype)


def nearest(number: Any, dtype: str) -> Any:
    """An attribute, as it comes out of a 16-bit operator. A fused node does not round it later."""
    is_rounded = dtype in dtypes.LOW_FLOATS and isinstance(number, int | float)
    return float(constant(number, dtype).value) if is_rounded else number


def combine(op: str, x: Node, other: Any) -> Node:
    """An elementwise op in the dtype of `x`."""
    return apply(op, x, operand(other, x.dtype))


def count_to(length: Size, start: Size = 0, step: Size = 1) -> Node:
    return apply("arange", dtype="int64", shape=[length], start=start, step=step)


def take(x: Node, axis: int, index: Node, *, wrap: bool = False) -> Node:
    """`x` with the axes of `index` in place of `axis`."""
    return apply("index", x, index, axes=(axis,), wrap=wrap)
