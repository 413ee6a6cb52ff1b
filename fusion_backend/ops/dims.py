"""Sizes that are known only at a call, as arithmetic on the names of the free dimensions.

Whole numbers are kept as polynomials, so that most equal sizes are spelt alike: `(d1 - 1) // 2 + 1`
and `(d1 + 1) // 2` are one Dim. Arithmetic whose result is a number gives that number. The
functions here take numbers too, so one formula serves for free and for known sizes.
"""

import ast
import functools
import math
import operator
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

_MAX_BITS = 4096
# A product of longer sums is left as it stands, so that no file can make one grow without bound.
_MAX_TERMS, _MAX_EXPANDED_TEXT = 16, 200


def _power(base: Any, exponent: Any) -> Any:
    """An expression may come from a file, and in Python 9**9**9 takes all the memory there is."""
    if isinstance(base, int) and (abs(base).bit_length() - 1) * exponent > _MAX_BITS:
        raise OverflowError("a power is too large for a size")
    return base**exponent


def _round(number: Any, digits: int | None = None) -> Any:
    if digits is not None and abs(digits) > _MAX_BITS:
        raise OverflowError("a size has too many digits")
    return round(number, digits)


_INFIX: dict[type, tuple[str, Callable[..., Any]]] = {
    ast.Add: ("+", operator.add),
    ast.Sub: ("-", operator.sub),
    ast.Mult: ("*", operator.mul),
    ast.Div: ("/", operator.truediv),
    ast.FloorDiv: ("//", operator.floordiv),
    ast.Mod: ("%", operator.mod),
    ast.Pow: ("**", _power),
    ast.RShift: (">>", operator.rshift),
    ast.BitAnd: ("&", operator.and_),
    ast.BitOr: ("|", operator.or_),
    ast.BitXor: ("^", operator.xor),
    ast.Eq: ("==", operator.eq),
    ast.NotEq: ("!=", operator.ne),
    ast.Lt: ("<", operator.lt),
    ast.LtE: ("<=", operator.le),
    ast.Gt: (">", operator.gt),
    ast.GtE: (">=", operator.ge),
}
_CALLS: dict[str, Callable[..., Any]] = {"pow": _power, "round": _round} | {
    function.__name__: function
    for function in (abs, float, max, min, math.ceil, math.floor, math.sqrt, math.trunc)
}
_FUNCTIONS = _CALLS | dict(_INFIX.values())
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")

# The coefficient of each product of factors. The empty product has the constant term.
_Terms: TypeAlias = Mapping[tuple["Dim", ...], int]


class Dim:
    """A name such as `d0`, or an expression. `==` compares spellings, and so proves equal values.

    `op` is "name", "sum" for a polynomial, "if", an operator or a function.
    """

    __slots__ = ("args", "is_whole", "names", "op", "text")
    op: str
    args: Any
    text: str
    names: tuple[str, ...]
    is_whole: bool

    def __init__(self, name: str) -> None:
        if not name.isidentifier() or name.startswith("_") or name in _CALLS:
            raise ValueError(f"{name!r} is not a valid name for a size")
        self.op, self.args, self.text, self.names, self.is_whole = "name", (), name, (name,), True

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dim) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __reduce__(self) -> tuple[Any, ...]:
        return parse, (self.text,)

    @property
    def is_name(self) -> bool:
        return self.op == "name"

    def evaluate(self, sizes: Mapping[str, Any]) -> Any:
        """A name may stand for a number, or for another Dim."""
        if self.op == "name":
            return sizes[self.text]
        if self.op == "sum":
            terms = self.args.items()
            return sum(math.prod([x.evaluate(sizes) for x in xs], start=n) for xs, n in terms)
        if self.op == "if":
            if isinstance(condition := evaluate(self.args[0], sizes), Dim):
                return choose(condition, *evaluate(self.args[1:], sizes))
            return evaluate(self.args[1 if condition else 2], sizes)
        return call(self.op, *evaluate(self.args, sizes))

    def __add__(self, other: Any) -> Any:
        return call("+", self, other)

    def __sub__(self, other: Any) -> Any:
        return call("-", self, other)

    def __mul__(self, other: Any) -> Any:
        return call("*", self, other)

    def __truediv__(self, other: Any) -> Any:
        return call("/", self, other)

    def __floordiv__(self, other: Any) -> Any:
        return call("//", self, other)

    def __mod__(self, other: Any) -> Any:
        return call("%", self, other)

    def __pow__(self, other: Any) -> Any:
        return call("**", self, other)

    def __neg__(self) -> Any:
        return call("*", self, -1)

    def __rsub__(self, other: Any) -> Any:
        return call("-", other, self)

    def __rtruediv__(self, other: Any) -> Any:
        return call("/", other, self)

    def __rfloordiv__(self, other: Any) -> Any:
        return call("//", other, self)

    def __rmod__(self, other: Any) -> Any:
        return call("%", other, self)

    __radd__, __rmul__ = __add__, __mul__


Size: TypeAlias = int | Dim
Shape: TypeAlias = tuple[Size, ...]


def call(op: str, *args: Any) -> Any:
    """An operator or a function of Python's, such as "<=" or "min", on sizes and numbers."""
    if not any(isinstance(x, Dim) for x in args):
        return _FUNCTIONS[op](*args)
    if all(map(_is_whole, args)) and (simpler := _simplified(op, *args)) is not None:
        return simpler
    if op in _CALLS:
        text = f"{op}({', '.join(map(_literal, args))})"
    else:
        text = f" {op} ".join(_operand(x, bare=op in _COMPARISONS) for x in args)
    keeps_whole = op in ("*", "//", "%", "min", "max", "abs") and all(map(_is_whole, args))
    rounds = op in ("floor", "ceil", "trunc", "round") and len(args) == 1
    return _expression(op, args, args, text, keeps_whole or rounds)


# A comparison that depends on a free size gives a Dim, which counts as true: "it may hold".
equal, less, at_most = (functools.partial(call, op) for op in ("==", "<", "<="))
minimum, maximum = (functools.partial(call, op) for op in ("min", "max"))


def choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    if not isinstance(condition, Dim):
        return if_true if condition else if_false
    args = condition, if_true, if_false
    text = f"{_operand(if_true)} if {_operand(condition)} else {_operand(if_false)}"
    if if_true is True or if_false is False:
        word, other = ("or", if_false) if if_true is True else ("and", if_true)
        text = f"{_operand(condition)} {word} {_operand(other)}"
    return _expression("if", args, args, text, _is_whole(if_true) and _is_whole(if_false))


def quotient(size: Size, divisor: Size) -> Size | None:
    """The polynomial that gives `size` when multiplied by `divisor`, if there is one."""
    found: Any = 0
    while size != 0 and divisor != 0:
        (ours, n), (theirs, m) = (min(_terms(x).items(), key=_rank) for x in (size, divisor))
        if n % m or Counter(theirs) - Counter(ours):
            return None
        term = _polynomial({tuple((Counter(ours) - Counter(theirs)).elements()): n // m})
        found, rest = found + term, size - term * divisor
        if ours in _terms(rest):  # the product was too long to be multiplied out
            return None
        size = rest
    return found if divisor != 0 else None


def _simplified(op: str, *args: Any) -> Any:
    """Simplify an operation on whole numbers. None where there is no simpler form."""
    a, b = args[0], args[-1]
    if op in ("+", "-"):
        terms, sign = dict(_terms(a)), 1 if op == "+" else -1
        for factors, n in _terms(b).items():
            terms[factors] = terms.get(factors, 0) + sign * n
        return _polynomial(terms)
    if op == "*":
        return _product(a, b)
    if op == "**" and b in (1, 2, 3):
        return math.prod([a] * b)
    if op in ("//", "%") and isinstance(b, int) and b > 0:
        return _divided(op, a, b)
    if op in (*_COMPARISONS, "min", "max") and len(args) == 2 and isinstance(gap := a - b, int):
        result = _FUNCTIONS[op](gap, 0)
        return result if op in _COMPARISONS else b + result
    return None


def _product(a: Size, b: Size) -> Any:
    left, right = _terms(a), _terms(b)
    is_long = len(left) * len(right) > _MAX_TERMS or len(f"{a}{b}") > _MAX_EXPANDED_TEXT
    if is_long and isinstance(a, Dim) and isinstance(b, Dim):
        return None
    terms: Counter[tuple[Dim, ...]] = Counter()
    for xs, n in left.items():
        for ys, m in right.items():
            terms[tuple(sorted(xs + ys, key=repr))] += n * m
    return _polynomial(terms)


def _divided(op: str, size: Size, divisor: int) -> Any:
    """What the divisor divides is taken out, and two divisions in a row become one."""
    terms = _terms(size).items()
    whole = _polynomial({xs: n // divisor for xs, n in terms if not xs or n % divisor == 0})
    rest = size - whole * divisor
    if whole != 0 or isinstance(rest, int):
        return whole + rest // divisor if op == "//" else rest % divisor
    shift = _terms(rest).get((), 0)
    inner = rest - shift
    if op == inner.op == "//" and isinstance(first := inner.args[1], int) and first > 0:
        return (inner.args[0] + shift * first) // (first * divisor)
    return None


def _terms(size: Size) -> _Terms:
    if not isinstance(size, Dim):
        return {(): size} if size else {}
    return dict(size.args) if size.op == "sum" else {(size,): 1}


def _rank(term: tuple[tuple[Dim, ...], int]) -> tuple[int, list[str]]:
    return -len(term[0]), [factor.text for factor in term[0]]


def _polynomial(terms: _Terms) -> Any:
    kept = dict(sorted(((xs, n) for xs, n in terms.items() if n), key=_rank))
    if not any(kept):
        return kept.get((), 0)
    if list(kept.values()) == [1] and len(only := next(iter(kept))) == 1:
        return only[0]
    text = ""
    for factors, n in kept.items():
        is_alone = len(factors) == n == 1 and factors[0].op in ("//", "%")
        words = [x.text if is_alone else _operand(x) for x in factors]
        text += " - " if n < 0 else " + "
        text += "*".join(words if words and abs(n) == 1 else [str(abs(n)), *words])
    text = text[3:] if text[1] == "+" else f"-{text[3:]}"
    return _expression("sum", kept, [x for xs in kept for x in xs], text, True)


def _expression(op: str, args: Any, parts: Iterable[Any], text: str, is_whole: bool) -> Dim:
    dim = object.__new__(Dim)
    dim.op, dim.args, dim.text, dim.is_whole = op, args, text, is_whole
    dim.names = tuple(dict.fromkeys(n for x in parts if isinstance(x, Dim) for n in x.names))
    return dim


def _is_whole(value: Any) -> bool:
    return value.is_whole if isinstance(value, Dim) else type(value) is int


def _literal(value: Any) -> str:
    return str(value).replace("inf", "1e999") if isinstance(value, float) else str(value)


def _operand(value: Any, bare: bool = False) -> str:
    """With `bare`, for a place where arithmetic needs no brackets."""
    if not isinstance(value, Dim):
        return _literal(value) if bare or value >= 0 else f"({_literal(value)})"
    is_atom = value.is_name or value.op in _CALLS or (bare and value.op in ("sum", "//", "%"))
    return value.text if is_atom else f"({value})"


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Any:
    """A Dim or a number, from Python's notation. Raises ValueError for anything else."""
    try:
        return _from_syntax(ast.parse(text, mode="eval").body)
    except OverflowError as error:
        raise ValueError(f"{reprlib.repr(text)} is not arithmetic on sizes: {error}") from None
    # A MemoryError is the parser's limit on nesting.
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError):
        raise ValueError(f"{reprlib.repr(text)} is not arithmetic on sizes") from None


def _from_syntax(tree: ast.expr) -> Any:
    match tree:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name):
            return Dim(name)
        case ast.UnaryOp(ast.USub(), operand):
            return -_from_syntax(operand)
        case ast.UnaryOp(ast.Not(), operand):
            return choose(_from_syntax(operand), False, True)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _INFIX:
            return call(_INFIX[type(op)][0], _from_syntax(left), _from_syntax(right))
        case ast.Compare(left, [op, *ops], [middle, *rest]) if ops:
            halves = [ast.Compare(left, [op], [middle]), ast.Compare(middle, ops, rest)]
            return _from_syntax(ast.BoolOp(ast.And(), [*halves]))
        case ast.BoolOp(op, [first, *others]):
            head = _from_syntax(first)
            tail = _from_syntax(ast.BoolOp(op, others) if others[1:] else others[0])
            return choose(head, True, tail) if isinstance(op, ast.Or) else choose(head, tail, False)
        case ast.IfExp(test, body, orelse):
            return choose(*map(_from_syntax, (test, body, orelse)))
        case ast.Call(ast.Name(name), [_, *_] as args, []) if name in _CALLS:
            return call(name, *map(_from_syntax, args))
    raise ValueError


def evaluate(value: Any, sizes: Mapping[str, Any]) -> Any:
    """`value` with a number for each Dim in it, through tuples, lists and dicts."""
    if isinstance(value, Dim):
        return value.evaluate(sizes)
    if type(value) in (tuple, list):
        return type(value)([evaluate(item, sizes) for item in value])
    if isinstance(value, dict):
        return {key: evaluate(item, sizes) for key, item in value.items()}
    return value


def is_from_data(size: Any) -> bool:
    """Whether it names a size that a call finds as it runs, such as the count of a mask."""
    return isinstance(size, Dim) and re.fullmatch(r"u\d+", size.text) is not None


def dims_in(value: Any) -> Iterator[Dim]:
    if isinstance(value, Dim):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from dims_in(item)


def names_in(value: Any) -> set[str]:
    return {name for dim in dims_in(value) for name in dim.names}


def product(sizes: Iterable[Size]) -> Size:
    result: Size = math.prod(sizes)
    return result
