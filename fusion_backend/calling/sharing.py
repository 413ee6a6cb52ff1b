"""Shared inputs: those that a call may give one row, beside the other inputs' N."""

import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fusion_backend.calling.interface import Interface
from fusion_backend.calling.shapes import TensorSpec
from fusion_backend.calling.tensors import is_torch
from fusion_backend.errors import OptionError, suggest
from fusion_backend.ops.dims import evaluate

SINCE = 2  # the first version of the file format that has them


def read_names(given: Any) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else given or ()
    if not isinstance(names, list | tuple | set) or not all(isinstance(x, str) for x in names):
        raise OptionError(f"shared_inputs={given!r} is not valid: expected names of inputs")
    return tuple(names)


def with_shared_inputs(interface: Interface, patterns: Sequence[str]) -> Interface:
    """Mark the inputs that these names or globs stand for."""
    known, chosen = [spec.name for spec in interface.limits.inputs], set[str]()
    for pattern in patterns:
        matches = [pattern] if pattern in known else fnmatch.filter(known, pattern)
        if not matches:
            raise OptionError(
                f"shared_inputs: {pattern!r} names no input. {suggest(pattern, known)}"
            )
        chosen.update(matches)
    specs = tuple(replace(x, shared=x.name in chosen) for x in interface.limits.inputs)
    interface = replace(interface, limits=replace(interface.limits, inputs=specs))
    if why := why_not_shareable(interface):
        raise OptionError(f"shared_inputs: {why}")
    return interface


def why_not_shareable(interface: Interface) -> str | None:
    specs = interface.limits.inputs
    counts = {spec.shape[0] for spec in specs if spec.shape and not spec.shared}
    for index, spec in enumerate(specs):
        if not spec.shared:
            continue
        if not spec.shape:
            return f"input {spec.name!r} has no rows"
        if index in interface.updates:
            return f"the model writes to input {spec.name!r}"
        if spec.shape[0] not in counts:
            return (
                f"input {spec.name!r} has the shape {list(spec.shape)}, and no input that is not "
                "shared must have as many rows. In the example, repeat its row for each of theirs"
            )
    return None


def repeated(
    specs: Sequence[TensorSpec], tensors: Sequence[Any], sizes: Mapping[str, int]
) -> list[Any]:
    """The inputs of a call that was checked, as eager takes them. Any state stays behind them."""
    result = list(tensors)
    for index, spec in enumerate(specs):
        if spec.shared and len(x := tensors[index]) != (rows := evaluate(spec.shape[0], sizes)):
            result[index] = x.repeat_interleave(rows, 0) if is_torch(x) else x.repeat(rows, 0)
    return result
