"""The table of converters, and what they all need."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from fusion_backend.decline import require
from fusion_backend.graph import Dim, Node, Shape, dtypes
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


def axis_of(x: Node, dim: int, extra: int = 0) -> int:
    require(len(x.shape) + extra, "it names an axis of a scalar")
    return dim % (len(x.shape) + extra)


def operand(value: Any, dtype: str) -> Node:
    """A tensor, a number or a size as an operand of arithmetic in `dtype`."""
    require(dtype in dtypes.PLAIN, f"we have no arithmetic in {dtype}")
    if isinstance(value, Node):
        return cast(value, dtype)
    if dtype in dtypes.LOW_FLOATS:  # beside which torch keeps a number at full precision
        dtype = "float32"
    if isinstance(value, Dim):
        return apply("full", dtype=dtype, shape=(), value=value)
    return constant(value, dtype)
