"""The dtypes and shapes that a model's inputs may have."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fusion_backend._util.locks import cached_property
from fusion_backend.calling.tensors import dtype_name
from fusion_backend.errors import InputError
from fusion_backend.graph import Dim, Shape
from fusion_backend.ops.dims import dims_in, evaluate

_SEARCH = 4096  # how far from a refused size an error looks for one that is allowed
_PERIOD = 256  # the longest run of refused sizes that is still taken for a gap in a range
_HUGE = 2**24


@dataclass(frozen=True, repr=False)
class Range:
    """The sizes that a free dimension may have."""

    lowest: int = 0
    highest: int | None = None
    why: str = ""  # the cause of the bounds, where the model's code does not make it plain
    traced: int | None = None  # its size in the trace, for made-up inputs
    conditions: tuple[Dim, ...] = ()  # which rule out some sizes between the bounds

    def __contains__(self, size: int) -> bool:
        return self.lowest <= size and (self.highest is None or size <= self.highest)

    def __repr__(self) -> str:
        bounds = f"from {self.lowest} to {self.highest}"
        if self.highest is None:
            bounds = f"at least {self.lowest}"
        return " and ".join([bounds, *map(str, self.conditions)])


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output. A size is a number, or an expression in the free dimensions."""

    name: str
    dtype: str
    shape: Shape
    also: str | None = field(default=None, repr=False)  # another dtype that an input may come in
    ranges: Mapping[str, Range] = field(default_factory=dict, compare=False)  # by dimension
    shared: bool = field(default=False, repr=False)  # whether one row may stand for all its rows

    @property
    def least_shape(self) -> Shape:
        """With one row, if it is shared."""
        return (1, *self.shape[1:]) if self.shared else self.shape


@dataclass(frozen=True)
class Limits:
    inputs: tuple[TensorSpec, ...]
    ranges: Mapping[str, Range]  # for each free dimension
    conditions: tuple[Dim, ...] = ()  # what else the traced path through the model depends on
    why_fixed: str = ""  # the cause, where the batch could not be left free

    def check(self, tensors: Sequence[Any]) -> dict[str, int]:
        """The size of each free dimension in a call, whose inputs must be right."""
        sizes: dict[str, int] = {}
        places: dict[str, str] = {}
        derived: list[tuple[str, Dim, int]] = []
        shared: list[tuple[TensorSpec, int]] = []
        for spec, tensor in zip(self.inputs, tensors, strict=True):
            _check_type(spec, tensor)
            for axis, (expected, size) in enumerate(zip(spec.shape, tensor.shape, strict=True)):
                place = f"input {spec.name!r}, dimension {axis}"
                if spec.shared and axis == 0:
                    shared.append((spec, size))
                elif isinstance(expected, int):
                    if size != expected:
                        why = self.why_fixed if axis == 0 else ""
                        raise _refusal(place, size, f"{expected}, as in {list(spec.shape)}", why)
                elif expected.is_name and expected.text not in sizes:
                    sizes[expected.text], places[expected.text] = size, place
                else:
                    derived.append((place, expected, size))

        for name, size in sizes.items():
            if size not in (allowed := self.ranges[name]):
                raise _refusal(places[name], size, str(allowed), allowed.why)
        for place, expected, size in derived:
            if size != (value := expected.evaluate(sizes)):
                raise _refusal(place, size, f"{value}, to match {_explain(expected, places)}")
        for spec, size in shared:
            if size not in (1, rows := evaluate(spec.shape[0], sizes)):
                expected_rows = "1" if rows == 1 else f"1, or the other inputs' {rows}"
                raise InputError(
                    f"shared input {spec.name!r} has {size} rows; expected {expected_rows}"
                )
        for condition in self.conditions:
            if not _holds(condition, sizes):
                name = condition.names[-1]
                why = f"the captured path needs {_explain(condition, places)}"
                raise _refusal(places[name], sizes[name], self._nearest(name, sizes), why)
        return sizes

    def allows(self, sizes: Mapping[str, int]) -> bool:
        within = all(size in self.ranges.get(name, [size]) for name, size in sizes.items())
        return within and all(_holds(condition, sizes) for condition in self.conditions)

    def allowed(self, name: str) -> Range:
        """The range of a dimension as its conditions narrow it, with those that it cannot show."""
        bounds = self.ranges[name]
        typical = {key: x.traced or max(x.lowest, 2) for key, x in self.ranges.items()}
        related = [condition for condition in self.conditions if name in condition.names]
        own = [condition for condition in related if condition.names == (name,)]

        def sizes_from(start: int, count: int) -> Iterator[int]:
            sizes = (n for n in range(start, start + count) if n in bounds)
            return (n for n in sizes if all(_holds(condition, {name: n}) for condition in own))

        lowest, highest = next(sizes_from(bounds.lowest, _SEARCH), bounds.lowest), bounds.highest
        top = highest or _HUGE
        if not any(sizes_from(max(top - _PERIOD, lowest), _PERIOD + 1)):
            starts = range(max(lowest, 1), top + 1)
            count = bisect.bisect(starts, False, key=lambda n: not any(sizes_from(n, _PERIOD)))
            highest = starts.start + count - 1
        narrowed = replace(bounds, lowest=lowest, highest=highest)
        samples = [n for n in (*range(max(lowest, 1), lowest + 33), top) if n in narrowed]
        rest = (x for x in related if not all(_holds(x, typical | {name: n}) for n in samples))
        return replace(narrowed, conditions=tuple(rest))

    @cached_property
    def described_inputs(self) -> tuple[TensorSpec, ...]:
        """The inputs, each with the ranges of its free dimensions."""
        allowed = {name: self.allowed(name) for name in self.ranges}
        return tuple(
            replace(spec, ranges={n: allowed[n] for x in dims_in(spec.shape) for n in x.names})
            for spec in self.inputs
        )

    def _nearest(self, name: str, sizes: Mapping[str, int]) -> str:
        conditions = [condition for condition in self.conditions if name in condition.names]

        def is_allowed(size: int) -> bool:
            trial = {**sizes, name: size}
            return size in self.ranges[name] and all(_holds(c, trial) for c in conditions)

        size = sizes[name]
        sides = (range(size, max(size - _SEARCH, -1), -1), range(size, size + _SEARCH))
        found = [
            str(n) for side in sides if (n := next(filter(is_allowed, side), None)) is not None
        ]
        return f"another size, such as {' or '.join(found)}" if found else "another size"


def _check_type(spec: TensorSpec, tensor: Any) -> None:
    dtype = dtype_name(tensor)
    if dtype not in (spec.dtype, spec.also) and (dtype, spec.dtype) != ("int32", "int64"):
        raise InputError(f"input {spec.name!r} has dtype {dtype}; expected {spec.dtype}")
    if len(tensor.shape) != len(spec.shape):
        raise InputError(
            f"input {spec.name!r} has rank {len(tensor.shape)}, with shape {list(tensor.shape)}; "
            f"expected rank {len(spec.shape)}, with shape {list(spec.shape)}"
        )


def _holds(condition: Dim, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(condition.evaluate(sizes))
    except (ArithmeticError, ValueError):
        return False


def _explain(dim: Dim, places: Mapping[str, str]) -> str:
    if dim.is_name:
        return places[dim.text]
    return f"{dim}, where " + " and ".join(f"{name} is {places[name]}" for name in dim.names)


def _refusal(place: str, size: int, allowed: str, why: str = "") -> InputError:
    return InputError(f"{place} has size {size}; expected {allowed}" + (f" ({why})" if why else ""))
