"""Finding out how small a trace's free dimensions may be.

Export takes every free size to be at least 2, and says nothing where a model does something else
for 1 or 0. Only running the model at those sizes shows it.
"""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

import torch

from fusion_backend.calling.shapes import Limits
from fusion_backend.frontend.tracing import Trace, Tracer
from fusion_backend.frontend.trials import Mismatch, check_on, varied
from fusion_backend.graph import Dim, dims


def find_lowest_sizes(trace: Trace, tracer: Tracer) -> Trace:
    """Try 1 for each free dimension and 0 for the leading ones, and record where that fails."""
    limits, example = trace.interface.limits, varied(tracer.example.tensors)
    sizes, ranges = limits.check(example), dict(limits.ranges)
    for (axis, _), names in _families(limits, sizes).items():
        lowest, why = 0 if axis == 0 else 1, ""
        for size in range(1, lowest - 1, -1):
            trial = sizes | dict.fromkeys(names, size)
            try:
                if trial != sizes:
                    trace = check_on(trace, tracer, _resized(example, limits, trial))
            except Mismatch as mismatch:
                lowest, why = size + 1, f"at size {size} {mismatch}; capture again at that size"
                break
        for name in names:
            if ranges[name].lowest < lowest:
                ranges[name] = dataclasses.replace(ranges[name], lowest=lowest, why=why)
    trace = trace.with_interface(limits=dataclasses.replace(limits, ranges=ranges))
    # No trial has shown what happens where a size such as `(d0 + 1) // 2` is 1.
    return trace.requiring(Dim(f"{size} != 1") for size in trace.squeezed if not size.is_name)


def allow_twos(trace: Trace, tracer: Tracer) -> Trace:
    """Export wants 2 or more of a result too, and so 3 of an input that is one longer."""
    example = varied(tracer.example.tensors)
    sizes = trace.interface.limits.check(example)
    for names in _families(trace.interface.limits, sizes).values():
        limits = trace.interface.limits
        if {limits.ranges[name].lowest for name in names} == {3}:
            lower = {name: dataclasses.replace(limits.ranges[name], lowest=2) for name in names}
            wider = dataclasses.replace(limits, ranges={**limits.ranges, **lower})
            tensors = _resized(example, limits, sizes | dict.fromkeys(names, 2))
            with contextlib.suppress(Mismatch):
                trace = check_on(trace.with_interface(limits=wider), tracer, tensors)
    return trace


def _families(limits: Limits, sizes: Mapping[str, int]) -> dict[tuple[int, int], set[str]]:
    """Dimensions of one axis and size shrink together, as those of ids and their mask must."""
    families: dict[tuple[int, int], set[str]] = {}
    seen: set[str] = set()
    for spec in limits.inputs:
        for axis, size in enumerate(spec.shape):
            if isinstance(size, Dim) and size.is_name and size.text not in seen:
                seen.add(size.text)
                families.setdefault((axis, sizes[size.text]), set()).add(size.text)
    return families


def _resized(
    tensors: Sequence[torch.Tensor], limits: Limits, sizes: Mapping[str, int]
) -> list[torch.Tensor]:
    shapes = (dims.evaluate(spec.shape, sizes) for spec in limits.inputs)
    return [x[tuple(map(slice, shape))] for x, shape in zip(tensors, shapes, strict=True)]
