"""The dtypes and shapes that a model's inputs may have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusion_backend.calling.tensors import dtype_name
from fusion_backend.errors import InputError
from fusion_backend.graph import Dim, Shape

_SEARCH = 4096  # how far from a refused size an error looks for one that is allowed


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output. A size is a number, or an expression in the free dimensions."""

    name: str
    dtype: str
    shape: Shape
    also: str | None = field(default=None, repr=False)  # another dtype that an input may come in


@dataclass(frozen=True)
class Range:
    lowest: int = 0
    highest: int | None = None
    why: str = ""  # the cause of `lowest`, where the model's code does not make it plain
    traced: int | None = None  # its size in the trace, for made-up inputs

    def __contains__(self, size: int) -> bool:
        return self.lowest <= size and (self.highest is None or size <= self.highest)

    def __str__(self) -> str:
        if self.highest is None:
            return f"at least {self.lowest}"
        return f"from {self.lowest} to {self.highest}"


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
        for spec, tensor in zip(self.inputs, tensors, strict=True):
            _check_type(spec, tensor)
            for axis, (expected, size) in enumerate(zip(spec.shape, tensor.shape, strict=True)):
                place = f"input {spec.name!r}, dimension {axis}"
                if isinstance(expected, int):
                    if size != expected:
                        why = self.why_fixed if axis == 0 else ""
                        raise _refusal(place, size, f"{expected}, as in {list(spec.shape)}", why)
                elif expected.is_name and expected.text not in sizes:
                    sizes[expected.text], places[expected.text] = size, place
                else:
                    derived.append((place, expected, size))

        for name, size in sizes.items():
            if size not in (allowed := self.ranges[name]):
                why = allowed.why if size < allowed.lowest else ""
                raise _refusal(places[name], size, str(allowed), why)
        for place, expected, size in derived:
            if size != (value := expected.evaluate(sizes)):
                raise _refusal(place, size, f"{value}, to match {_explain(expected, places)}")
        for condition in self.conditions:
            if not _holds(condition, sizes):
                name = condition.names[-1]
                why = f"the captured path needs {_explain(condition, places)}"
                raise _refusal(places[name], sizes[name], self._nearest(name, sizes), why)
        return sizes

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
