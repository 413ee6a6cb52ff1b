"""Sizes that are known only at a call, as arithmetic on the names of the free dimensions."""

import ast
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any, TypeAlias

_MAX_BITS = 4096


# An expression may come from a file, and in Python 9**9**9 takes all the memory there is.
def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and (abs(base).bit_length() - 1) * exponent > _MAX_BITS:
        raise OverflowError("a power is too large for a size")
    return base**exponent


def _round(number: Any, digits: int | None = None) -> Any:
    if digits is not None and abs(digits) > _MAX_BITS:
        raise OverflowError("a size has too many digits")
    return round(number, digits)


class _BoundedPowers(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Pow):
            return node
        return ast.Call(ast.Name("pow", ast.Load()), [node.left, node.right], [])


_FUNCTIONS: dict[str, Any] = {"pow": _power, "round": _round} | {
    function.__name__: function
    for function in (abs, float, max, min, math.ceil, math.floor, math.sqrt, math.trunc)
}
_SYNTAX = (
    *(ast.Expression, ast.Name, ast.Load, ast.Constant, ast.Call, ast.IfExp),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)


@functools.lru_cache(maxsize=4096)
def _compile(text: str) -> CodeType:
    tree = ast.parse(text, mode="eval")
    for part in ast.walk(tree):
        if (
            not isinstance(part, _SYNTAX)
            or isinstance(part, ast.LShift)
            or (isinstance(part, ast.Name) and part.id.startswith("_"))
            or (isinstance(part, ast.Constant) and not isinstance(part.value, int | float))
            or (isinstance(part, ast.Call) and getattr(part.func, "id", "") not in _FUNCTIONS)
        ):
            raise ValueError(f"{text} is not arithmetic on sizes")
    return compile(ast.fix_missing_locations(_BoundedPowers().visit(tree)), "<size>", "eval")


@dataclass(frozen=True, slots=True)
class Dim:
    """An expression such as `d0` or `(d1 - 1) // 2 + 1`. Equal texts mean equal values."""

    text: str

    def __post_init__(self) -> None:
        _compile(self.text)

    def __repr__(self) -> str:
        return self.text

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in _compile(self.text).co_names if name not in _FUNCTIONS)

    @property
    def is_name(self) -> bool:
        return self.text.isidentifier()

    def evaluate(self, sizes: Mapping[str, int]) -> Any:
        if self.text in sizes:
            return sizes[self.text]
        return eval(_compile(self.text), {"__builtins__": _FUNCTIONS}, sizes)


Size: TypeAlias = int | Dim
Shape: TypeAlias = tuple[Size, ...]


def evaluate(value: Any, sizes: Mapping[str, int]) -> Any:
    """`value` with a number for each Dim in it, through tuples, lists and dicts."""
    if isinstance(value, Dim):
        return value.evaluate(sizes)
    if type(value) in (tuple, list):
        return type(value)([evaluate(item, sizes) for item in value])
    if isinstance(value, dict):
        return {key: evaluate(item, sizes) for key, item in value.items()}
    return value


def dims_in(value: Any) -> Iterator[Dim]:
    if isinstance(value, Dim):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from dims_in(item)


def broadcast(*shapes: Shape) -> Shape:
    """The shape that `shapes` broadcast to, given that they do."""
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(next((s for s in sizes if s != 1), 1) for sizes in zip(*padded, strict=True))


def product(sizes: Iterable[Size]) -> Size:
    number, factors = 1, []
    for size in sizes:
        if isinstance(size, int):
            number *= size
        else:
            factors.append(size.text if size.is_name else f"({size})")
    if not factors or not number:
        return number
    return Dim("*".join(([] if number == 1 else [str(number)]) + sorted(factors)))
