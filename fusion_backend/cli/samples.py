"""The inputs on which `bench` and `explain` time a model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import typer

from fusion_backend.calling.shapes import Limits
from fusion_backend.calling.values import as_call, batch_names, made_up
from fusion_backend.cli.models import Source
from fusion_backend.cli.reading import read_inputs
from fusion_backend.errors import InputError, suggest
from fusion_backend.graph import Array, dims
from fusion_backend.model import FusedModel

_MOST_VALUES = 1 << 40  # in one input: past any memory, and short of what NumPy cannot count


@dataclass(frozen=True)
class Sample:
    tensors: Mapping[str, Array]
    origin: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {name: list(tensor.shape) for name, tensor in self.tensors.items()}

    def __str__(self) -> str:
        shapes = [f"{name}{shape}" for name, shape in self.shapes.items()]
        more = f" and {len(shapes) - 3} more" if len(shapes) > 3 else ""
        return ", ".join(shapes[:3]) + more


def choose_sizes(limits: Limits, batch: int | None, settings: Sequence[str]) -> dict[str, int]:
    """The free dimensions that `--batch` and `--size` give."""
    sizes = {}
    if batch is not None:
        if not (names := batch_names(limits)):
            raise typer.BadParameter("this model's batch is fixed", param_hint="--batch")
        sizes = dict.fromkeys(names, batch)
    for setting in settings:
        name, _, size = setting.partition("=")
        if not size.isdecimal() or len(size) > 9:
            raise typer.BadParameter(f"{setting!r}: expected such as d1=128", param_hint="--size")
        if name not in limits.ranges:
            hint = suggest(name, limits.ranges) if limits.ranges else "The model has none."
            raise typer.BadParameter(f"{name!r} is no free dimension. {hint}", param_hint="--size")
        sizes[name] = int(size)
    for spec in limits.inputs:
        shape = [size if isinstance(size, int) else sizes.get(size.text, 1) for size in spec.shape]
        if math.prod(shape) > _MOST_VALUES:
            raise typer.BadParameter(f"at these sizes, no memory holds input {spec.name!r}")
    return sizes


def find_inputs(
    fast: FusedModel, source: Source | None, files: Sequence[str]
) -> tuple[list[Array] | None, str]:
    """Those of the files, else those of the model's example, and where they are from."""
    if files:
        return read_inputs(fast._interface, files), ", ".join(files)
    return source.example(fast.symbol) if source else None, "the model's example"


def warm_sample(
    fast: FusedModel, tensors: list[Array] | None, origin: str, sizes: Mapping[str, int]
) -> Sample:
    """A call that the model has taken once: `tensors` at these sizes, or else made-up ones."""
    limits = fast._interface.limits
    if tensors is not None:
        return _tried(fast, _resized(limits, tensors, sizes), origin)
    try:  # Ones come first, as a mask of zeros would leave an encoder nothing to attend to.
        return _tried(fast, made_up(limits, sizes, fill=1), "made-up ones")
    except InputError:
        return _tried(fast, made_up(limits, sizes, fill=0), "made-up zeros")


def _tried(fast: FusedModel, tensors: Sequence[Array], origin: str) -> Sample:
    args, kwargs = as_call(fast._interface.arguments, tensors)
    with fast._blaming_inputs():
        fast._run(fast._read(args, kwargs))
    named = {spec.name: tensor for spec, tensor in zip(fast.inputs, tensors, strict=True)}
    return Sample(named, origin, args, kwargs)


def _resized(limits: Limits, tensors: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
    """Copies, cut short or repeated along each axis."""
    sizes = limits.check(tensors) | dict(sizes)
    resized = []
    for spec, tensor in zip(limits.inputs, tensors, strict=True):
        shape = spec.least_shape if tensor.shape[:1] == (1,) else spec.shape
        for axis, size in enumerate(dims.evaluate(shape, sizes)):
            if size and not tensor.shape[axis]:
                raise InputError(f"input {spec.name!r} is empty, so it cannot be repeated")
            tensor = tensor.take(np.arange(size), axis, mode="wrap")
        resized.append(tensor.copy())
    return resized
