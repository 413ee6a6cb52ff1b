"""What a server needs of a model: a call on arrays, a signature, and what a shape will cost."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any, TypeAlias

from fusion_backend import api, artifact
from fusion_backend.calling.shapes import Limits
from fusion_backend.calling.text import TOKEN_INPUTS
from fusion_backend.calling.values import batch_names, made_up
from fusion_backend.errors import FusionError, InputError
from fusion_backend.graph import Array, Dim
from fusion_backend.graph.bags import Bags, without_bags
from fusion_backend.graph.rows import why_rows_interact
from fusion_backend.model import FusedModel
from fusion_backend.runtime.hosted import size_check
from fusion_backend.serving import texts
from fusion_backend.serving.costs import AS_JSON, LEAST_CALL_WORK, Cost, Costs
from fusion_backend.serving.deltas import Deltas
from fusion_backend.serving.files import Snapshot
from fusion_backend.serving.layout import Layout
from fusion_backend.serving.refusal import log, too_much_memory
from fusion_backend.serving.settings import Settings
from fusion_backend.serving.tensors import Signature
from fusion_backend.text.model import TextModel
from fusion_backend.text.tokens import Tokenizer

# Other sizes are left to their first request. Nearly all of those find an open plan.
_WARM_SIZE, _WARM_SECONDS = 1024, 3.0


@dataclass(frozen=True)
class Model:
    run: Callable[[list[Array]], Sequence[Array]]
    signature: Signature
    # Raises InputError for shapes that the model does not take.
    check: Callable[[list[Array]], Cost] = lambda tensors: Cost(sum(x.nbytes for x in tensors))
    why_unbatched: str | None = "nothing is known of its rows"
    most_rows: int = sys.maxsize  # that the model takes in one call
    labels: Mapping[str, str] = field(default_factory=dict)  # for the metrics
    deltas: Deltas | None = None
    layout: Layout = field(default_factory=Layout)
    call_work: int = LEAST_CALL_WORK  # the budget of one call, in the unit of `Cost.work`
    takes_any_rows: bool = True  # up to `most_rows`, so that a request can be cut anywhere
    tokenizer: Tokenizer | None = None  # of a model of texts, whose `run` takes `Tokens`

    def describe(self, tensors: Sequence[Array]) -> str:
        if self.tokenizer:
            return f"a request of {len(tensors[0])} tokens"
        given = zip(self.signature.inputs, tensors, strict=True)
        return "input " + ", ".join(f"{spec.name!r} {list(x.shape)}" for spec, x in given)

    @property
    def summary(self) -> str:
        facts = ", ".join(f"{name} {value}" for name, value in self.labels.items())
        return f"{facts} ({self.why_unbatched})" if self.why_unbatched else facts


Loader: TypeAlias = Callable[[Snapshot], Model]


def load(snapshot: Snapshot, settings: Settings, options: Mapping[str, Any]) -> Model:
    """The model in a file, with the deltas beside it, and warm."""
    name = snapshot.name
    fused = api.load_file(snapshot.path, options, snapshot.copy.fileno())
    summary = artifact.summary(fused.symbol)
    if isinstance(fused, TextModel):
        model = adapt_texts(fused, settings.max_batch_tokens)
    else:
        model = adapt(fused, name in settings.assume_independent_rows, settings.max_memory)
    labels = {
        "checksum": summary.checksum,
        "id": fused._symbol._lineage.model,
        "backend": summary.backend,
        "precision": summary.precision,
        "batching": "off" if model.why_unbatched or settings.max_batch == 1 else "on",
    }

    def warm(fused: FusedModel) -> None:
        try:
            with fused._blaming_inputs():
                _warm(fused, settings.max_memory)
        except InputError as error:
            log.warning("model %r starts cold, as it refuses made-up inputs: %s", name, error)

    deltas = Deltas(name, snapshot.path, fused)
    deltas.catch_up()
    deltas.warm = warm
    warm(fused)
    deltas.catch_up()  # with any that a model which this replaces has applied meanwhile
    return replace(model, labels=labels, deltas=deltas)


def adapt(
    fused: FusedModel, has_independent_rows: bool = False, max_memory: int = Settings().max_memory
) -> Model:
    if not fused.inputs:
        raise FusionError("the model takes no tensor, and only one that does can be served")
    interface, graph, limits = fused.symbol._interface, fused.symbol._graph, fused._interface.limits
    places = [output.index for output in interface.output_names.values()]
    costs = Costs(graph, [graph.outputs[place] for place in places])

    def check_sizes(sizes: Mapping[str, int], next_bytes: int) -> None:
        _, peak_bytes, answer_bytes = costs.at(sizes)
        if (nbytes := max(peak_bytes, next_bytes, AS_JSON * answer_bytes)) > max_memory:
            raise too_much_memory("with these values, the call", nbytes, max_memory)

    def run(tensors: list[Array]) -> list[Array]:
        if interface.updates:  # a request's own arrays are read-only
            tensors = [tensor.copy() for tensor in tensors]
        size_check.set(check_sizes)
        try:
            outputs = fused._call_flat(tensors)
        finally:
            size_check.set(None)
        return [outputs[place] for place in places]

    by_rows, bags = without_bags(graph)
    if interface.updates:
        why_unbatched: str | None = "a call changes its state or its inputs"
    else:
        why_unbatched = None if has_independent_rows else why_rows_interact(by_rows)
    names = batch_names(limits)
    return Model(
        run,
        Signature(fused.inputs, fused.outputs),
        lambda tensors: costs.at(limits.check(tensors)),
        why_unbatched,
        min(filter(None, (limits.ranges[name].highest for name in names)), default=sys.maxsize),
        layout=Layout(bags, [index for index, spec in enumerate(limits.inputs) if spec.shared]),
        call_work=costs.call_work,
        takes_any_rows=_takes_any_rows(limits, bags),
    )


def adapt_texts(fused: TextModel, max_batch_tokens: int = Settings.max_batch_tokens) -> Model:
    """Its library runs it on batches of any texts, so its rows are independent."""
    calls = texts.TextCalls(fused)
    return Model(
        calls.run,
        calls.signature,
        calls.check,
        why_unbatched=None,
        layout=texts.LAYOUT,
        call_work=max_batch_tokens,
        tokenizer=calls.tokenizer,
    )


def _takes_any_rows(limits: Limits, bags: Sequence[Bags]) -> bool:
    """Whether the model takes every part of a request that it takes, down to one row."""
    least = {index: 0 for each in bags for index in each.values}
    least |= {each.offsets: 2 for each in bags if each.closed}
    for index, spec in enumerate(limits.inputs):
        if not (spec.shape and isinstance(size := spec.shape[0], Dim)):
            return False
        allowed = [limits.allowed(name) for name in size.names]
        lowest = size.evaluate({n: x.lowest for n, x in zip(size.names, allowed, strict=True)})
        if lowest > least.get(index, 1) or any(x.conditions for x in allowed):
            return False
    return True


def _warm(fused: FusedModel, max_memory: int) -> None:
    """Pack the weights, and make the plans of the sizes that a request may have."""
    limits, graph = fused._interface.limits, fused._symbol._graph
    costs, end = Costs(graph, graph.outputs), monotonic() + _WARM_SECONDS
    tensors = made_up(limits)
    if fused._interface.text:  # which would skip every token under a mask of zeros
        tensors[TOKEN_INPUTS.index("attention_mask")][:] = 1
    fused._run(tensors)
    fused._program.warm(
        {name: min(x.highest or _WARM_SIZE, _WARM_SIZE) for name, x in limits.ranges.items()},
        lambda sizes: monotonic() < end and costs.at(sizes).peak_bytes <= max_memory,
    )
