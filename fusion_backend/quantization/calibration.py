"""Running the float graph on calibration data, and watching the values that will be quantized."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import numpy as np

from fusion_backend.calling.tensors import is_torch
from fusion_backend.errors import InputError
from fusion_backend.graph import Array, Graph, Node
from fusion_backend.native import IdError
from fusion_backend.quantization.batches import Batch
from fusion_backend.quantization.settings import Collector
from fusion_backend.quantization.statistics import Statistics
from fusion_backend.runtime.machine import Machine
from fusion_backend.runtime.notes import explain
from fusion_backend.runtime.program import Program

_T = TypeVar("_T")


def with_progress(items: Iterable[_T], description: str, total: int | None = None) -> Iterable[_T]:
    from rich.console import Console  # a process that only loads and answers does not wait
    from rich.progress import track

    console = Console(stderr=True)
    return track(
        items, description, total, console=console, transient=True, disable=not console.is_terminal
    )


def run(program: Program, batch: Batch) -> list[Array]:
    try:
        as_torch = any(map(is_torch, batch.tensors))
        outputs = program.run(batch.tensors, batch.sizes, as_torch)
    except IdError as error:
        found = explain(error)
        raise type(found)(f"{batch.name}: {found}") from None
    except InputError as error:
        raise type(error)(f"{batch.name}: {error}") from None
    return [x.float().numpy() if is_torch(x) else x for x in outputs]


def observe(
    graph: Graph,
    axes: Mapping[Node, int | None],
    batches: Iterable[Batch],
    machine: Machine,
    collector: Collector | None,
) -> dict[Node, Statistics]:
    """The statistics of each value of `axes`, along the axis of its channels."""
    found = {
        node: Statistics(axis, 1 if axis is None else int(str(node.shape[axis])))
        for node, axis in axes.items()
    }
    program = Program(Graph(graph.inputs, found), machine, native=True)
    for batch in batches:
        for node, values in zip(found, run(program, batch), strict=True):
            with np.errstate(invalid="ignore"):
                found[node].add(values)
            if not np.isfinite([found[node].low, found[node].high]).all():
                raise InputError(f"{batch.name} gives NaN or inf in {node.name}")
            if collector:
                collector.collect(node.name, values)
    if not all(statistics.count for statistics in found.values()):
        raise InputError("the batches of calib_data have no rows")
    return found
