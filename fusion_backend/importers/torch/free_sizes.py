"""Which dimensions to leave free, and keeping them free where the example's size is 1.

Export fixes every size of 1. So such an example is doubled for the trace, and the trace is then
checked against eager at the true size.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import AdditionalInputs, ShapesCollection

from fusion_backend.calling.shapes import Limits
from fusion_backend.errors import CaptureError, InputError
from fusion_backend.graph import Dim
from fusion_backend.importers.torch import trials
from fusion_backend.importers.torch.example import Example
from fusion_backend.importers.torch.tracing import Trace, Tracer


@dataclass(frozen=True)
class FreeAxes:
    dims: Sequence[Mapping[int, Any]]  # for each tensor, export's Dim for each axis that has one
    are_chosen: bool  # by the caller


def free_axes(example: Example, dynamic_shapes: Any) -> FreeAxes:
    """Read a specification in any of torch.export's forms. None leaves everything free."""
    if dynamic_shapes is None:
        auto = torch.export.Dim.AUTO
        return FreeAxes([dict.fromkeys(range(x.dim()), auto) for x in example.tensors], False)
    by_argument = _by_argument(example, dynamic_shapes)
    dims = []
    for name, path, tensor in zip(example.names, example.paths, example.tensors, strict=True):
        try:
            dims.append(_axes(_follow(by_argument, path), tensor))
        except (TypeError, IndexError):
            raise InputError(
                f"dynamic_shapes does not fit the input {name!r}, of shape {list(tensor.shape)}"
            ) from None
    return FreeAxes(dims, True)


def _by_argument(example: Example, dynamic_shapes: Any) -> dict[str, Any]:
    given = example.call
    if isinstance(dynamic_shapes, ShapesCollection | AdditionalInputs):

        def model() -> None:
            """Torch reads nothing of the model here but its signature."""

        vars(model)["__signature__"] = given.signature
        collection: Any = dynamic_shapes
        dynamic_shapes = collection.dynamic_shapes(model, given.args, given.kwargs)

    extra = [p.name for p in given.signature.parameters.values() if p.kind is p.VAR_KEYWORD]
    names = list(dict.fromkeys(name.partition(".")[0] for name in example.arguments.given))
    if isinstance(dynamic_shapes, tuple | list):
        if len(dynamic_shapes) != len(names):
            count = len(dynamic_shapes)
            raise InputError(f"dynamic_shapes has {count} entries; the example has {names}")
        dynamic_shapes = dict(zip(names, dynamic_shapes, strict=True))
    if not isinstance(dynamic_shapes, Mapping):
        raise InputError("dynamic_shapes must be a dict by argument name, or a tuple")

    specs = {}
    for name, spec in dynamic_shapes.items():
        if name in example.arguments.given:
            specs[name] = spec
        elif name in extra:
            specs.update(spec or {})
        elif name in names:  # that of `*args`
            specs.update({f"{name}.{index}": item for index, item in enumerate(spec or ())})
        else:
            raise InputError(f"dynamic_shapes names {name!r}; the example has {names}")
    return specs


def _follow(spec: Any, path: Sequence[tuple[Any, int]]) -> Any:
    """The part of `spec` for one tensor. A record's fields may be given by name or in order."""
    for key, position in path:
        if spec is not None:
            spec = spec.get(key) if isinstance(spec, Mapping) else spec[position]
    return spec


def _axes(spec: Any, tensor: torch.Tensor) -> dict[int, Any]:
    pairs = spec.items() if isinstance(spec, Mapping) else enumerate(spec or ())
    dims = {range(tensor.dim())[axis]: dim for axis, dim in pairs}
    fixed = (None, torch.export.Dim.STATIC)
    return {
        axis: dim
        for axis, dim in dims.items()
        if dim not in fixed and not (isinstance(dim, int) and dim == tensor.shape[axis])
    }


def trace_with_free_sizes(tracer: Tracer, free: FreeAxes, expected: Any) -> Trace:
    """A trace that gives `expected` on the example, with as much left free as the model allows."""
    try:
        return _trace_checked(tracer, free, expected)
    except CaptureError:
        if free.are_chosen or not any(free.dims):
            raise
    # Some code works on plain sizes alone. If this fails too, the sizes were not the cause.
    fixed = _trace_checked(tracer, FreeAxes([{} for _ in free.dims], True), expected)
    batches = [{axis: dim for axis, dim in dims.items() if axis == 0} for dims in free.dims]
    try:
        return _trace_checked(tracer, FreeAxes(batches, False), expected)
    except CaptureError:
        return _explained(fixed, "the model cannot be traced with it free")


def _trace_checked(tracer: Tracer, free: FreeAxes, expected: Any) -> Trace:
    tensors = tracer.example.tensors
    why_fixed = "" if free.are_chosen else "the model fixes it, as a loop over rows does"
    for doubled, left_free in _doubled_examples(tracer, free):
        try:
            trace = trials.check(_trace(tracer, doubled, left_free), tensors, expected)
            return trials.check_on_other_values(trace, tracer)
        except (CaptureError, trials.Mismatch) as error:
            if isinstance(error, trials.Mismatch) and not isinstance(error.__cause__, InputError):
                why_fixed = "the model does not compute the same for 1 row as for more"

    try:
        trace = trials.check(_trace(tracer, tensors, free), tensors, expected)
    except trials.Mismatch as mismatch:
        raise CaptureError(
            f"the traced graph does not give the model's answer on the example ({mismatch}). "
            "Does the model depend on state or randomness outside torch?"
        ) from mismatch
    return _explained(trace, why_fixed)


def _explained(trace: Trace, why_fixed: str) -> Trace:
    limits = dataclasses.replace(trace.interface.limits, why_fixed=why_fixed)
    return trace.with_interface(limits=limits)


def _doubled_examples(
    tracer: Tracer, free: FreeAxes
) -> Iterator[tuple[list[torch.Tensor], FreeAxes]]:
    """The examples to trace, best first. A free batch is worth more than other free sizes."""
    tensors = tracer.example.tensors
    for axes in _ways_to_double(tracer.example, free):
        doubled = [_double(x, chosen) for x, chosen in zip(tensors, axes, strict=True)]
        if trials.runs(tracer, doubled := tracer.example.consistent(doubled)):
            yield doubled, free
            pairs = zip(free.dims, axes, strict=True)
            batches = [{axis: dims[axis] for axis in chosen} for dims, chosen in pairs]
            if not free.are_chosen and batches != free.dims:
                yield doubled, FreeAxes(batches, False)


def _ways_to_double(example: Example, free: FreeAxes) -> Iterator[list[set[int]]]:
    """Guesses at where the batch is, the likeliest first: the axes to double in each tensor."""
    tensors = example.tensors
    pairs = zip(tensors, free.dims, strict=True)
    ones = [{axis for axis in dims if x.shape[axis] == 1} for x, dims in pairs]
    # Unless the caller says otherwise, a 1 on a later axis is taken for a column or a channel.
    leading = [axes & {0} for axes in ones]
    for part in example.jagged:  # whose lengths have a row for each key
        leading[part.start] = ones[part.start] & {1}
    # A sequence-first input, and the state of a recurrent layer, have their batch second.
    second = [
        {1} if 1 in axes and x.dim() == 3 else axes & {0}
        for x, axes in zip(tensors, ones, strict=True)
    ]
    first_alone = [*leading[:1], *(set[int]() for _ in leading[1:])]
    guesses = [ones] if free.are_chosen else [leading, second, first_alone]
    return (guess for n, guess in enumerate(guesses) if any(guess) and guess not in guesses[:n])


def _double(tensor: torch.Tensor, axes: set[int]) -> torch.Tensor:
    return tensor.repeat([1 + (axis in axes) for axis in range(tensor.dim())]) if axes else tensor


def _trace(tracer: Tracer, tensors: Sequence[torch.Tensor], free: FreeAxes) -> Trace:
    pairs = zip(tensors, free.dims, strict=True)
    dims = [{axis: dim for axis, dim in dims.items() if x.shape[axis] > 1} for x, dims in pairs]
    trace = tracer.trace(tensors, dims)
    limits = trace.interface.limits
    if free.are_chosen or not (implied := set(_implied_sizes(limits))):
        return trace
    for axes, spec in zip(dims, limits.inputs, strict=True):
        for axis in [axis for axis in axes if spec.shape[axis] in implied]:
            del axes[axis]
    return tracer.trace(tensors, dims)


def _implied_sizes(limits: Limits) -> Iterator[Dim]:
    """Sizes that the conditions fix, as `x.view(-1, 8).view(batch, length, 8)` fixes the last."""
    traced = {name: bounds.traced or 0 for name, bounds in limits.ranges.items()}
    for name, size in traced.items():
        others = {other for x in limits.conditions if name in x.names for other in x.names} - {name}
        if others and all(limits.allows(traced | {x: 2 * traced[x]}) for x in others):
            near = (size - 1, size + 1, size // 2, *(n * size for n in range(2, 5)))
            if not any(limits.allows(traced | {name: n}) for n in near):
                yield Dim(name)
