"""What a server needs of a model: a call on arrays, a signature, and what a shape will cost."""

import contextlib
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any, TypeAlias

from fusion_backend import api, artifact
from fusion_backend.calling.values import batch_names, made_up
from fusion_backend.errors import FusionError, InputError
from fusion_backend.graph import Array, Shape, dtypes
from fusion_backend.graph.rows import why_rows_interact
from fusion_backend.model import FusedModel
from fusion_backend.ops.dims import dims_in, evaluate
from fusion_backend.serving.files import Snapshot
from fusion_backend.serving.refusal import log
from fusion_backend.serving.settings import Settings
from fusion_backend.serving.tensors import Signature

_WARM_SECONDS = 0.5  # after which larger batches are left to their first request


@dataclass(frozen=True)
class Model:
    run: Callable[[list[Array]], Sequence[Array]]
    signature: Signature
    # Raises InputError for shapes that the model does not take. Gives its largest tensor's bytes.
    check: Callable[[list[Array]], int] = lambda tensors: 0
    why_unbatched: str | None = "nothing is known of its rows"
    most_rows: int = sys.maxsize  # that the model takes in one call
    labels: Mapping[str, str] = field(default_factory=dict)  # for the metrics

    @property
    def summary(self) -> str:
        facts = ", ".join(f"{name} {value}" for name, value in self.labels.items())
        return f"{facts} ({self.why_unbatched})" if self.why_unbatched else facts


Loader: TypeAlias = Callable[[Snapshot], Model]


def load(snapshot: Snapshot, settings: Settings, options: Mapping[str, Any]) -> Model:
    """The model in a file, warm."""
    name = snapshot.name
    fused = api.load_file(snapshot.path, options, snapshot.copy.fileno())
    summary = artifact.summary(fused.symbol)
    model = adapt(fused, name in settings.assume_independent_rows)
    labels = {
        "checksum": summary.checksum,
        "backend": summary.backend,
        "precision": summary.precision,
        "batching": "off" if model.why_unbatched or settings.max_batch == 1 else "on",
    }
    try:
        with fused._blaming_inputs():
            _warm(fused, 1 if model.why_unbatched else min(settings.max_batch, model.most_rows))
    except InputError as error:
        log.warning("model %r starts cold, as it refuses made-up inputs: %s", name, error)
    return replace(model, labels=labels)


def adapt(fused: FusedModel, has_independent_rows: bool = False) -> Model:
    if not fused.inputs:
        raise FusionError("the model takes no tensor, and only one that does can be served")
    interface, graph = fused.symbol._interface, fused.symbol._graph
    places = [output.index for output in interface.output_names.values()]
    free = set(interface.limits.ranges)
    growing = {
        (node.shape, dtypes.storage(node.dtype).itemsize)
        for node in (*graph.inputs, *graph.nodes)
        if node.dtype in dtypes.PLAIN and set() < _names_in(node.shape) <= free
    }

    def run(tensors: list[Array]) -> list[Array]:
        if interface.updates:  # a request's own arrays are read-only
            tensors = [tensor.copy() for tensor in tensors]
        outputs = fused._call_flat(tensors)
        return [outputs[place] for place in places]

    def check(tensors: list[Array]) -> int:
        sizes = interface.limits.check(tensors)
        costs = (math.prod(evaluate(shape, sizes)) * width for shape, width in growing)
        return int(max(costs, default=0))

    if interface.updates:
        why_unbatched: str | None = "a call changes its state or its inputs"
    else:
        why_unbatched = None if has_independent_rows else why_rows_interact(graph)
    highest = (interface.limits.ranges[name].highest for name in batch_names(interface.limits))
    most_rows = min(filter(None, highest), default=sys.maxsize)
    return Model(run, Signature(fused.inputs, fused.outputs), check, why_unbatched, most_rows)


def _names_in(shape: Shape) -> set[str]:
    return {name for dim in dims_in(shape) for name in dim.names}


def _warm(fused: FusedModel, max_batch: int) -> None:
    """Pack the weights, and make the plans of the batches that are likeliest to come."""
    limits, end = fused.symbol._interface.limits, monotonic() + _WARM_SECONDS
    fused._run(made_up(limits))
    for rows in range(2, max_batch + 1):
        if monotonic() > end:
            break
        with contextlib.suppress(InputError):  # a size that the model does not take
            fused._run(made_up(limits, dict.fromkeys(batch_names(limits), rows)))
