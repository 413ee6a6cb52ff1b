"""Inputs that are read from a file or a request, or are made up, rather than passed by code."""

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from fusion_backend.calling.arguments import (
    Argument,
    Arguments,
    Entries,
    Frozen,
    Items,
    Jagged,
    Tensor,
)
from fusion_backend.calling.shapes import Limits, TensorSpec
from fusion_backend.errors import InputError
from fusion_backend.graph import Array, dims, dtypes

# Every free size is tried at one of these, for a model that needs an image or a multiple.
_LIKELY_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 224, 256, 512, 1024)


def conform(spec: TensorSpec, array: Array) -> Array:
    """`array` in the input's dtype. A float may be rounded, and no other value may change."""
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        kind = "text" if array.dtype.kind in "SU" else f"{array.dtype} values"
        raise InputError(f"input {spec.name!r} holds {kind}; expected numbers in {spec.dtype}")
    if spec.dtype not in dtypes.PLAIN:
        return array
    target = dtypes.numbers(array.dtype.name if array.dtype.name == spec.also else spec.dtype)
    with np.errstate(all="ignore"):
        converted = array.astype(target, order="C", copy=False)
        if converted is array:
            return array
        is_float = spec.dtype in dtypes.FLOATS
        lost = np.isinf(converted) & ~np.isinf(array) if is_float else converted != array
    if lost.any():
        place = [int(index) for index in np.unravel_index(lost.argmax(), lost.shape)]
        raise InputError(
            f"input {spec.name!r} has {array[tuple(place)]} at {place}, "
            f"which {spec.dtype} cannot hold"
        )
    return converted


def made_up(limits: Limits, sizes: Mapping[str, int] | None = None, fill: int = 0) -> list[Array]:
    """Inputs that fit the signature, full of one number: 0 is an id that every table has.

    Unless `sizes` says otherwise, the batch is 1 and the other free dimensions are as they were
    traced. Raises InputError if neither these nor some other likely sizes are allowed.
    """
    refusals = []
    for likely, first in itertools.product((None, *_LIKELY_SIZES), (1, None)):
        chosen = {name: likely or x.traced or 1 for name, x in limits.ranges.items()}
        chosen |= {name: first for name in batch_names(limits) if first}
        for name, allowed in limits.ranges.items():
            chosen[name] = max(min(chosen[name], allowed.highest or chosen[name]), allowed.lowest)
        chosen |= sizes or {}
        tensors = [
            np.broadcast_to(
                np.array(fill, dtypes.numbers(spec.dtype)),
                [max(size, 0) for size in dims.evaluate(spec.least_shape, chosen)],
            )
            for spec in limits.inputs
        ]
        try:
            limits.check(tensors)
        except InputError as refusal:
            refusals.append(refusal)
        else:
            return [tensor.copy() for tensor in tensors]
    raise refusals[0]


def batch_names(limits: Limits) -> list[str]:
    """The free dimensions that lead an input's shape."""
    leading = (spec.shape[0] for spec in limits.inputs if spec.shape)
    return list(dict.fromkeys(x.text for x in leading if isinstance(x, dims.Dim) and x.is_name))


def as_call(arguments: Arguments, tensors: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The call whose tensors, in the order of the model's inputs, are `tensors`."""
    supply = iter(tensors)
    named = {name: _filled(argument, supply) for name, argument in arguments.given.items()}
    args: list[Any] = []
    for name, parameter in arguments.parameters.parameters.items():
        if parameter.kind is inspect.Parameter.VAR_POSITIONAL:
            args += [named.pop(key) for key in list(named) if key.startswith(f"{name}.")]
        elif name in named and parameter.kind < inspect.Parameter.KEYWORD_ONLY:
            args.append(named.pop(name))
        else:
            break
    return tuple(args), named


def _filled(argument: Argument, supply: Iterator[Any]) -> Any:
    if isinstance(argument, Tensor):
        return next(supply)
    if isinstance(argument, Frozen):
        return argument.value
    if isinstance(argument, Items):
        return [_filled(item, supply) for item in argument.items]
    if isinstance(argument, Entries):
        return {key: _filled(entry, supply) for key, entry in argument.entries.items()}
    fields = {key: _filled(x, supply) for key, x in argument.fields.items()}
    return fields if isinstance(argument, Jagged) else SimpleNamespace(**fields)
