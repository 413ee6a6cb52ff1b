"""Sizes that a plan leaves open.

A lowering runs once, at the sizes of one call, and computes with an `OpenSize` as with an int. The
arithmetic is recorded, and so is the outcome of each comparison, as a guard. The plan then serves
all sizes that pass the guards. Any other use of an open size, as in `range`, in NumPy or as a key,
fixes it to its present value, which is always right and at worst costs more plans.
"""

import operator
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any

from fusion_backend import native

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")},
    "min": min,
    "max": max,
    "less": operator.lt,
    "equal": operator.eq,
}
_COMMUTATIVE = {"add", "mul", "min", "max", "equal"}
_NEUTRAL = {("add", 0), ("sub", 0), ("mul", 1), ("floordiv", 1)}  # as the second operand
_LARGEST = (1 << 63) - 1


class Trace:
    """What has been computed from the free sizes while one plan was made, and assumed of them."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.program, self.traced = native.SizeProgram(len(sizes)), tuple(sizes.values())
        self.fixed: set[str] = set()  # the names that a lowering needed as plain numbers
        self.is_closed = False
        self._values: dict[tuple[str, int, int], OpenSize] = {}
        self._guarded: set[int] = set()
        self.sizes: dict[str, int] = {}
        for number, (name, value) in enumerate(sizes.items()):
            size = OpenSize(self, number, value, frozenset([name]))
            # Nearly every lowering treats these two apart, so they have plans of their own.
            self.sizes[name] = self.assume(size) if value in (0, 1) else as_int(size)

    def close(self) -> None:
        """Nothing more may be assumed, as the plan has been made."""
        self.is_closed = True
        self._values.clear()  # which refer to the trace, and would wait for the garbage collector
        self.sizes.clear()

    def apply(self, op: str, a: Any, b: Any) -> Any:
        if op in _COMMUTATIVE and (type(a) is int or (type(b) is not int and b.number < a.number)):
            a, b = b, a
        if type(b) is int:
            if (op, b) in _NEUTRAL:
                return a
            if (op, b) in (("mul", 0), ("mod", 1)):
                return 0
            b = self._constant(b)
        elif type(a) is int:
            a = self._constant(a)
        if (found := self._values.get(key := (op, a.number, b.number))) is None:
            value = _OPERATIONS[op](a.traced, b.traced)
            if abs(value) > _LARGEST:  # which only Python can hold
                return _OPERATIONS[op](int(a), int(b))
            found = self._values[key] = self._append(key, value, a.names | b.names)
        return found

    def assume(self, size: Any) -> int:
        """The present value, which is from now on a condition of the plan."""
        if isinstance(size, OpenSize) and size.number not in self._guarded:
            self._append(("guard", size.number, self._constant(size.traced).number), 0, frozenset())
            self._guarded.add(size.number)
        return int(traced(size))

    def _constant(self, value: int) -> "OpenSize":
        if (found := self._values.get(key := ("constant", value, 0))) is None:
            found = self._values[key] = self._append(key, value, frozenset())
        return found

    def _append(self, key: tuple[str, int, int], value: int, names: frozenset[str]) -> "OpenSize":
        assert not self.is_closed, "an open size has outlived the making of its plan"
        return OpenSize(self, self.program.append(*key), int(value), names)


def _arithmetic(op: str, *, is_reflected: bool = False) -> Callable[["OpenSize", Any], Any]:
    def method(self: "OpenSize", other: Any) -> Any:
        if not _is_size(other):
            return _as_number(f"__{'r' * is_reflected}{op}__")(self, other)
        return self.trace.apply(op, *((other, self) if is_reflected else (self, other)))

    return method


def _comparison(name: str, op: str, *, swaps: bool, negates: bool) -> Callable[..., Any]:
    def method(self: "OpenSize", other: Any) -> Any:
        if not _is_size(other):
            return _as_number(name)(self, other)
        outcome = self.trace.apply(op, *((other, self) if swaps else (self, other)))
        return self.trace.assume(outcome) != negates

    return method


def _as_number(method: str) -> Callable[..., Any]:
    """For what is no arithmetic on whole numbers."""
    function = getattr(operator, method, None)
    reflected = getattr(operator, method.replace("__r", "__", 1), None)

    def fixing(self: "OpenSize", other: Any) -> Any:
        if other is None or isinstance(other, str | tuple | list):
            return NotImplemented
        return function(int(self), other) if function else reflected(other, int(self))  # type: ignore[misc]

    return fixing


def _is_size(value: Any) -> bool:
    return type(value) is OpenSize or (type(value) is int and abs(value) <= _LARGEST)


class OpenSize(native.Size):
    """An int to the lowerings. `names` has the free sizes that it depends on."""

    __slots__ = ("names", "trace")

    def __init__(self, trace: Trace, number: int, value: int, names: frozenset[str]) -> None:
        super().__init__(number, value)
        self.trace, self.names = trace, names

    def __index__(self) -> int:
        self.trace.fixed |= self.names
        return self.trace.assume(self)

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        return hash(int(self))

    def __format__(self, specification: str) -> str:
        return format(int(self), specification)

    def __str__(self) -> str:
        return str(int(self))

    def __repr__(self) -> str:
        """For the message of an error, which ends the trace."""
        return repr(self.traced)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return maximum(self, -self)

    def bit_length(self) -> int:
        bits = self.traced.bit_length()
        return bits if (1 << bits) // 2 <= self < 1 << bits else int(self).bit_length()

    __int__ = __floor__ = __ceil__ = __trunc__ = __round__ = __index__
    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", is_reflected=True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", is_reflected=True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", is_reflected=True)
    __mod__, __rmod__ = _arithmetic("mod"), _arithmetic("mod", is_reflected=True)
    __floordiv__ = _arithmetic("floordiv")
    __rfloordiv__ = _arithmetic("floordiv", is_reflected=True)
    __eq__ = _comparison("__eq__", "equal", swaps=False, negates=False)
    __ne__ = _comparison("__ne__", "equal", swaps=False, negates=True)
    __lt__ = _comparison("__lt__", "less", swaps=False, negates=False)
    __ge__ = _comparison("__ge__", "less", swaps=False, negates=True)
    __gt__ = _comparison("__gt__", "less", swaps=True, negates=False)
    __le__ = _comparison("__le__", "less", swaps=True, negates=True)


for _name in ("truediv", "pow", "lshift", "rshift", "and", "or", "xor"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(OpenSize, _method, _as_number(_method))
if not TYPE_CHECKING:
    Integral.register(OpenSize)


def as_int(size: Any) -> int:
    """The same, under the type that the lowerings know it by."""
    whole: int = size
    return whole


def is_open(size: object) -> bool:
    return isinstance(size, OpenSize)


def traced(size: Any) -> int:
    """The present value, with nothing assumed: for what may change speed, but no answer."""
    return as_int(size.traced if isinstance(size, OpenSize) else size)


def minimum(a: Any, b: Any) -> int:
    """Unlike `min`, it leaves open which of the two is smaller."""
    return _apply("min", a, b)


def maximum(a: Any, b: Any) -> int:
    return _apply("max", a, b)


def if_at_least(size: int, threshold: int, then: int, otherwise: int) -> int:
    """A choice that stays open too. Fixing the result fixes only the side of the threshold."""
    result = then + (otherwise - then) * _apply("less", size, threshold)
    if isinstance(result, OpenSize):
        return as_int(OpenSize(result.trace, result.number, result.traced, frozenset()))
    return result


def _apply(op: str, a: Any, b: Any) -> int:
    if not (_is_size(a) and _is_size(b) and (is_open(a) or is_open(b))):
        return int(_OPERATIONS[op](a, b))
    return as_int((a if is_open(a) else b).trace.apply(op, a, b))
