"""Running the float graph on calibration data, and observing the values that will be quantized."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from fusion_backend._util.progress import progress_bar
from fusion_backend.calling.interface import Interface
from fusion_backend.calling.tensors import is_torch
from fusion_backend.errors import InputError
from fusion_backend.graph import Array, Graph, Node
from fusion_backend.native import IdError
from fusion_backend.quantization.batches import Batch
from fusion_backend.quantization.settings import Collector
from fusion_backend.quantization.statistics import Statistics
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.notes import explain
from fusion_backend.runtime.program import Program

_T = TypeVar("_T")

_MOST_MAGNITUDE = 1e37  # nearer to float32's largest, a rounded value could overflow


def with_progress(items: Iterable[_T], description: str, total: int | None = None) -> Iterable[_T]:
    with progress_bar() as bar:
        yield from bar.track(items, total, description=description)


def values_of(
    graph: Graph,
    interface: Interface,
    values: Sequence[Node],
    batches: Iterable[Batch],
    context: Context,
) -> Iterator[tuple[Batch, list[Array]]]:
    """Some values of a model, for each batch. Its state goes from one to the next, as in calls.

    Each batch comes back as a copy, which has the sizes that depend on data too.
    """
    first = len(graph.inputs) - len(interface.state)
    next_state = [
        graph.outputs[interface.updates[index]] if index in interface.updates else old
        for index, old in enumerate(graph.inputs[first:], first)
    ]
    program = Program(Graph(graph.inputs, [*values, *next_state]), context, native=True)
    state = list(interface.state)
    for given in batches:
        batch = dataclasses.replace(given, sizes=dict(given.sizes))
        outputs = _run(program, batch, state)
        found, state = outputs[: len(values)], outputs[len(values) :]
        yield batch, [x.float().numpy() if is_torch(x) else x for x in found]


def _run(program: Program, batch: Batch, state: Sequence[Any]) -> list[Any]:
    tensors = [*batch.tensors, *state]
    try:
        return program.run(tensors, batch.sizes, any(map(is_torch, tensors)))
    except IdError as error:
        found = explain(error)
        raise type(found)(f"{batch.name}: {found}") from None
    except InputError as error:
        raise type(error)(f"{batch.name}: {error}") from None


def observe(
    found: Mapping[Node, Statistics],
    results: Iterable[tuple[Batch, list[Array]]],
    collector: Collector | None,
) -> None:
    """Add what `values_of` gives for each value to its statistics."""
    for batch, arrays in results:
        for node, values in zip(found, arrays, strict=True):
            with np.errstate(invalid="ignore"):
                found[node].add(values)
            if not np.isfinite([found[node].low, found[node].high]).all():
                raise InputError(f"{batch.name} gives NaN or inf in {node.name}")
            if (peak := max(-found[node].low.min(), found[node].high.max())) > _MOST_MAGNITUDE:
                raise InputError(
                    f"{batch.name} gives {peak:.2g} in {node.name}, which is too large for int8. "
                    "Exclude the layers that read it"
                )
            if collector:
                collector.collect(node.name, values)
    for node, statistics in found.items():
        if not statistics.count:
            raise InputError(f"the batches of calib_data have no rows for {node.name}")
