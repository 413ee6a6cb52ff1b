"""Trying a trace against the model at other sizes than the example's.

Export takes every free size to be at least 2, and says nothing where a model does something else
for 1 or 0. Nor can it see a path that Python takes for a plain int alone. Only running the model
at other sizes shows those.
"""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import torch

from fusion_backend.calling.shapes import Limits
from fusion_backend.graph import Dim, dims
from fusion_backend.importers.torch.tracing import Trace, Tracer
from fusion_backend.importers.torch.trials import Mismatch, check_on, runs, varied

# A trial's cost is counted in the elements that the graph computes, so that capture is repeatable.
_LARGER_TRIAL_COST = 2**22
_NARROW_TRIAL_COST = 2**27
_LARGER_SIZES = (4099, 2053, 1031, 521, 257, 131, 67, 37, 17)  # just past the usual thresholds
_MAX_SCANNED = 64  # sizes on each side of the example's
_SMALL_SIZES = (2, 8)  # of the leading axis, and of any other


class _Trials:
    def __init__(self, trace: Trace, tracer: Tracer) -> None:
        self.trace, self._tracer = trace, tracer
        self._example = varied(tracer.example.tensors)
        self.sizes = self.limits.check(self._example)
        # Dimensions of one axis and size change together, as those of ids and their mask must.
        self.families: dict[tuple[int, int], list[str]] = {}
        axes = {
            size.text: axis
            for spec in reversed(self.limits.inputs)
            for axis, size in reversed(list(enumerate(spec.shape)))
            if isinstance(size, Dim) and size.is_name
        }
        for name, size in self.sizes.items():
            self.families.setdefault((axes[name], size), []).append(name)

    @property
    def limits(self) -> Limits:
        return self.trace.interface.limits

    def tensors(self, sizes: Mapping[str, int], first_row: int = 0) -> list[torch.Tensor]:
        shapes = (dims.evaluate(spec.shape, sizes) for spec in self.limits.inputs)
        example = [x.roll(-first_row, 0) if first_row and x.dim() else x for x in self._example]
        resized = [_resized(x, shape) for x, shape in zip(example, shapes, strict=True)]
        return self._tracer.example.consistent(resized)

    def small_sizes(self, kept: Collection[str] = ()) -> dict[str, int]:
        """Sizes at which a trial is cheap, where the model allows those."""
        sizes = self.sizes
        for (axis, size), names in self.families.items():
            smaller = sizes | dict.fromkeys(names, min(size, _SMALL_SIZES[axis > 0]))
            if names[0] not in kept and self.limits.allows(smaller):
                sizes = smaller
        return sizes

    def _shapes(self, sizes: Mapping[str, int]) -> Iterator[tuple[int, ...]]:
        for node in self.trace.graph.nodes:
            if node.kind != "view" and dims.names_in(node.shape) <= sizes.keys():
                yield dims.evaluate(node.shape, sizes)

    def cost(self, sizes: Mapping[str, int]) -> int:
        return sum(map(math.prod, self._shapes(sizes)))

    def ones(self, sizes: Mapping[str, int]) -> int:
        return sum(shape.count(1) for shape in self._shapes(sizes))

    def mismatch(
        self, names: Sequence[str], size: int, rest: Mapping[str, int], first_row: int = 0
    ) -> Mismatch | None:
        sizes = {**rest, **dict.fromkeys(names, size)}
        if sizes == self.sizes or not self.limits.allows(sizes):
            return None
        try:
            self.trace = check_on(self.trace, self._tracer, self.tensors(sizes, first_row))
        except Mismatch as mismatch:
            if not (mismatch.model_raised and size == 1 and first_row == 0):
                return mismatch
            # The row may be the cause, as where a batch needs one sequence without padding.
            rows = range(1, min(self.sizes[names[0]], _MAX_SCANNED))
            row = next((n for n in rows if runs(self._tracer, self.tensors(sizes, n))), 0)
            return self.mismatch(names, size, rest, row) if row else mismatch
        return None

    def bound(self, names: Iterable[str], lowest: int, highest: int | None, why: str) -> None:
        ranges = dict(self.limits.ranges)
        for name in names:
            if lowest > ranges[name].lowest:
                ranges[name] = dataclasses.replace(ranges[name], lowest=lowest, why=why)
            if highest is not None and highest in ranges[name]:
                ranges[name] = dataclasses.replace(ranges[name], highest=highest, why=why)
        limits = dataclasses.replace(self.limits, ranges=ranges)
        self.trace = self.trace.with_interface(limits=limits)

    def try_smallest(self, axis: int, names: Sequence[str]) -> None:
        """Try 1, and 0 on the leading axis."""
        for size in (1, 0) if axis == 0 else (1,):
            if mismatch := self.mismatch(names, size, self.sizes):
                self.bound(names, size + 1, None, _advice(size, mismatch))
                if size == 1 and _is_wrong(self.mismatch(names, 2, self.sizes)):
                    lowest, why = self.last_agreeing(names, -1)
                    self.bound(names, lowest, None, why)
                return
        self.bound(names, min(axis, 1), None, "")

    def try_larger(self, names: Sequence[str]) -> None:
        """Try the next size that is allowed, and the largest that is cheap."""
        rest, size = self.small_sizes(kept=names), self.sizes[names[0]]

        def allowed_from(start: int) -> Iterable[int]:
            sizes = range(start, start + _MAX_SCANNED)
            return (n for n in sizes if self.limits.allows(rest | dict.fromkeys(names, n)))

        tops = [self.limits.ranges[name].highest or 0 for name in names]
        starts = sorted((n for n in (*_LARGER_SIZES, *tops) if n > size), reverse=True)
        large = (n for start in starts for n in [*allowed_from(start)][:1])
        cheap = (n for n in large if self.cost(rest | dict.fromkeys(names, n)) < _LARGER_TRIAL_COST)
        for larger in {next(iter(allowed_from(size + 1)), size), next(cheap, size)} - {size}:
            if _is_wrong(self.mismatch(names, larger, rest)):
                self.bound(names, 0, *self.last_agreeing(names, 1))
                lowest, why = self.last_agreeing(names, -1)
                self.bound(names, lowest if lowest > 2 else 0, None, why)
                return

    def last_agreeing(self, names: Sequence[str], step: int) -> tuple[int, str]:
        """How far from the example's size the graph is seen to be right, and why no farther."""
        edge = self.sizes[names[0]]
        for size in range(edge + step, max(edge + step * _MAX_SCANNED, 1), step):
            if mismatch := self.mismatch(names, size, self.sizes):
                return edge, _advice(size, mismatch)
            edge = size
        return edge, "beyond that the model takes another path; capture again at that size"

    def allow_two(self, names: Sequence[str]) -> None:
        """Export wants 2 or more of a result too, and so 3 of an input that is one longer."""
        narrower, ranges = self.trace, self.limits.ranges
        if {ranges[name].lowest for name in names} == {3}:
            lower = {name: dataclasses.replace(ranges[name], lowest=2) for name in names}
            limits = dataclasses.replace(self.limits, ranges={**ranges, **lower})
            self.trace = self.trace.with_interface(limits=limits)
            if self.mismatch(names, 2, self.sizes):
                self.trace = narrower


def _is_wrong(mismatch: Mismatch | None) -> bool:
    """Where the model raises, the made-up values may be the cause."""
    return mismatch is not None and not mismatch.model_raised


def _advice(size: int, mismatch: Mismatch) -> str:
    return f"at size {size} {mismatch}; capture again at that size"


def _resized(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """An axis grows by repeating each entry in its place, so that offsets stay in order."""
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        if new <= old:
            x = x.narrow(axis, 0, max(new, 0))
        else:
            # Unlike `index_select`, indexing takes the wide unsigned dtypes too.
            x = x[(slice(None),) * axis + (torch.arange(new) * old // new,)].contiguous()
    return x


def try_other_sizes(trace: Trace, tracer: Tracer, *, keep_bounds: bool) -> Trace:
    """`trace`, for the sizes at which it can be trusted. Bounds may be the caller's own."""
    trials = _Trials(trace, tracer)
    for (axis, _), names in trials.families.items():
        trials.try_smallest(axis, names)
    # No trial has shown what happens where a size such as `(d0 + 1) // 2` is 1.
    squeezed = (dims.call("!=", size, 1) for size in trace.squeezed if not size.is_name)
    trials.trace = trials.trace.requiring(squeezed)
    for names in trials.families.values():
        if not keep_bounds:
            trials.allow_two(names)
        trials.try_larger(names)
    return trials.trace


def small_example(trace: Trace, tracer: Tracer) -> list[torch.Tensor]:
    trials = _Trials(trace, tracer)
    small = trials.tensors(trials.small_sizes())
    return small if runs(tracer, small) else tracer.example.tensors


def warn_of_narrow_ranges(trace: Trace, tracer: Tracer) -> None:
    """A limit is a surprise if the model itself runs beyond it, unlike a table of positions."""
    trials = _Trials(trace, tracer)
    limits = trials.limits
    weights = {x for node in trace.graph.nodes for x in node.inputs if x.is_constant}
    budget = _NARROW_TRIAL_COST + 2 * sum(math.prod(dims.evaluate(x.shape, {})) for x in weights)
    for (axis, size), names in trials.families.items():
        allowed, rest = limits.allowed(names[0]), trials.small_sizes(kept=names)
        own = tuple(x for x in allowed.conditions if len(x.names) == 1)
        near = range(size + 1, size + 3) if own else ()
        for refused in (allowed.lowest - 1, *near, allowed.highest + 1 if allowed.highest else 0):
            sizes = rest | dict.fromkeys(names, refused)
            if refused < 3 or limits.allows(sizes):
                continue
            with contextlib.suppress(ArithmeticError):
                # Many a model is special where a size is 1, as for a single token.
                is_ordinary = trials.ones(sizes) <= trials.ones(rest)
                if (
                    is_ordinary
                    and trials.cost(sizes) < budget
                    and runs(tracer, trials.tensors(sizes))
                ):
                    spec = next(x for x in limits.inputs if Dim(names[0]) in x.shape)
                    _warn(
                        spec.name, axis, str(dataclasses.replace(allowed, conditions=own)), refused
                    )
                    break

    batched = [spec for spec in limits.inputs if spec.shape]
    if batched and all(isinstance(spec.shape[0], int) for spec in batched):
        size = int(batched[0].shape[0])  # type: ignore[arg-type]
        larger = [
            _resized(x, (size + 1, *x.shape[1:])) if size and x.shape[:1] == (size,) else x
            for x in tracer.example.tensors
        ]
        if size and runs(tracer, larger):
            _warn(batched[0].name, 0, str(size), size + 1)


def _warn(name: str, axis: int, allowed: str, refused: int) -> None:
    logging.getLogger("fusion_backend").warning(
        "the size of input %r, dimension %d must be %s, though the model also runs at %d. A graph "
        "holds one path through the model: for other sizes, capture again with such an example",
        *(name, axis, allowed, refused),
    )
