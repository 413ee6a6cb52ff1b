"""Export's symbolic sizes, and the guards on them, in our own form."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.export import ExportedProgram

from fusion_backend._util import torch_internals
from fusion_backend._util.torch_internals import (
    FloorDiv,
    PythonPrinter,
    expression_of,
    hint_of,
    replace_symbols,
)
from fusion_backend.calling.shapes import Range
from fusion_backend.calling.tensors import dtype_name
from fusion_backend.errors import CaptureError
from fusion_backend.graph import Dim, Shape, Size, dims, dtypes
from fusion_backend.importers.torch.aten import Type
from fusion_backend.importers.torch.guards import is_about_layout

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_SPELLINGS = {"torch.sym_float": "float", torch_internals.SIZE_FUNCTION_PREFIX: "", "math.": ""}


def _floor_divide(total: Any, step: Any) -> Any:
    """Export leaves the length of `arange(0, n * step, step)` unsimplified. It is n."""
    count = sympy.expand((total - step + 1) / step) if step.is_Symbol else None
    return count if count is not None and count.is_integer else FloorDiv(total, step)


class Sizes:
    """Names the inputs' free dimensions d0, d1..., and sizes that depend on data u0, u1..."""

    def __init__(self, program: ExportedProgram, inputs: Sequence[Any]) -> None:
        self._program = program
        self._values: dict[Any, Any] = {}  # each of export's symbols, in terms of ours
        self._renamed: dict[Any, Dim] = {}
        self._from_data: dict[Any, Dim] = {}
        self.ranges: dict[str, Range] = {}
        self._conditions: list[Any] = []

        free = [size for x in inputs for size in x.shape if isinstance(size, torch.SymInt)]
        self._environment = torch_internals.shape_env_of(free[0]) if free else None
        for size in sorted(free, key=lambda size: not expression_of(size).is_Symbol):
            if not self._is_known(expression_of(size)):
                self._name(expression_of(size), hint_of(size))

    def _name(self, expression: Any, traced: Any) -> None:
        """Name an input's size. Mostly that is a symbol, but it may be one such as 2 * s + 1."""
        name = sympy.Symbol(f"d{len(self.ranges)}", integer=True)
        unknown, *others = expression.free_symbols - self._values.keys()
        factor = expression.coeff(unknown)
        rest = expression - factor * unknown
        if others or not factor.is_Integer or not factor or rest.has(unknown):
            raise CaptureError(f"an input has the size {expression}, which we cannot solve")
        multiple = name - rest.xreplace(self._values)
        self._values[unknown] = multiple if factor == 1 else sympy.floor(multiple / factor)
        self._renamed[expression] = Dim(name.name)
        if factor != 1:
            self._conditions.append(dims.parse(f"({multiple}) % {factor} == 0"))

        bounds = self._program.range_constraints.get(expression)
        bounds = bounds or torch_internals.bound_sympy(self._environment, expression)
        highest = int(bounds.upper) if bounds.upper < 2**62 else None
        # Export takes every size to be at least 2. Capture finds out by trying whether it must be.
        lowest = int(bounds.lower) if bounds.lower > 2 else 0
        self.ranges[name.name] = Range(lowest, highest, traced=traced and int(traced))

    def _is_known(self, expression: Any) -> bool:
        return bool(expression.free_symbols <= self._values.keys())

    def is_known(self, value: Any) -> bool:
        """Whether a number follows from the inputs' shapes."""
        return not isinstance(value, SYMBOLIC) or self._is_known(expression_of(value))

    def number(self, value: Any) -> Any:
        """A Python number or a Dim."""
        if not isinstance(value, SYMBOLIC):
            return value
        expression = expression_of(value).replace(FloorDiv, _floor_divide)
        if not expression.free_symbols:
            return torch_internals.python_type_of(value)(expression)
        if not self._is_known(expression):
            return self._from_data.setdefault(expression, Dim(f"u{len(self._from_data)}"))
        return self._dim(expression)

    def type_of(self, value: Any) -> Type:
        """The dtype and shape of a value that export noted."""
        if isinstance(value, torch.Tensor):
            return Type(dtype_name(value), tuple(map(self.number, value.shape)))
        return Type(dtypes.TUPLE if isinstance(value, list | tuple) else dtypes.SCALAR, ())

    def from_data(self, shape: Shape) -> set[Dim]:
        return {dim for dim in self._from_data.values() if dim in shape}

    def is_true_of_any_mask(self, condition: Any, limits: Mapping[Size, Size]) -> bool:
        """Whether it says that a count is at least 0, or at most the size of its mask."""
        expression = expression_of(condition)
        if not isinstance(expression, sympy.Ge | sympy.Le):
            return False
        if (count := self._from_data.get(expression.lhs)) is None or count not in limits:
            return False
        bound = 0 if expression.rel_op == ">=" else limits[count]
        return isinstance(bound, int) and bool(expression.rhs == bound)

    def _dim(self, expression: Any) -> Dim:
        if expression not in self._renamed:
            text = PythonPrinter().doprint(expression.xreplace(self._values))
            for theirs, ours in _SPELLINGS.items():
                text = text.replace(theirs, ours)
            try:
                self._renamed[expression] = dims.parse(text)
            except ValueError as error:
                raise CaptureError(f"{error}: fix the sizes with dynamic_shapes={{}}") from None
        return self._renamed[expression]

    def conditions(self) -> tuple[Dim, ...]:
        """What the trace took to be true."""
        found = [*self._conditions, *self._guards()]
        return tuple(dict.fromkeys(condition for condition in found if isinstance(condition, Dim)))

    def _guards(self) -> Iterator[Dim]:
        for guard in torch_internals.guards_of(self._environment) if self._environment else ():
            expression = replace_symbols(self._environment, guard.expr)
            # A program that was exported before it reached us has all its guards.
            asker = torch_internals.origin_of(guard)
            if hasattr(asker, "name") and is_about_layout(expression, asker.filename, asker.name):
                continue
            if expression.free_symbols and self._is_known(expression):
                yield self._dim(expression)
