"""All that a caller sees of a model."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fusion_backend.calling.arguments import Arguments
from fusion_backend.calling.results import Output, Result, output_names, transform
from fusion_backend.calling.shapes import Limits
from fusion_backend.calling.text import TextSpec
from fusion_backend.errors import CaptureError, suggest
from fusion_backend.graph import Array, Graph
from fusion_backend.graph.weights import Weights


class Attributes(dict[str, Any]):
    """A module's plain attributes. No call needs them, so a pickle drops those that it must."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Attributes, ({name: value for name, value in self.items() if _pickles(value)},)


def _pickles(value: Any) -> bool:
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True


@dataclass(frozen=True)
class Interface:
    """The graph's inputs are the arguments' tensors, and then the state.

    Its outputs are those of `result`, the new values of inputs that the model changes, and values
    that are computed for their effect alone.
    """

    arguments: Arguments
    limits: Limits
    result: Result
    updates: Mapping[int, int] = field(default_factory=dict)  # input index to output index
    state: tuple[Array, ...] = ()  # first values of the buffers that a call changes
    attributes: Attributes = field(default_factory=Attributes)
    names: tuple[str, ...] = ()  # of the outputs, where pruning has moved them in the result
    weights: Weights = field(default_factory=dict)  # what the graph's own do not show is here
    text: TextSpec | None = None  # of a model that is called on texts too

    @property
    def output_names(self) -> dict[str, Output]:
        named = output_names(self.result)
        return dict(zip(self.names or named, named.values(), strict=True))


def keep_outputs(
    graph: Graph, interface: Interface, names: Sequence[str]
) -> tuple[Graph, Interface]:
    """Prune the results that `names` does not list. Those that stay keep their names."""
    known = interface.output_names
    names = [names] if isinstance(names, str) else names
    for name in names:
        if name not in known:
            raise CaptureError(f"the model has no output {name!r}. {suggest(name, known)}")
    dropped = {output.index for name, output in known.items() if name not in names}
    kept = [index for index in range(len(graph.outputs)) if index not in dropped]

    def move(output: Output) -> Output | None:
        return None if output.index in dropped else type(output)(kept.index(output.index))

    if (result := transform(interface.result, move)) is None:
        raise CaptureError("output_names keeps no output")
    return Graph(graph.inputs, [graph.outputs[index] for index in kept]), replace(
        interface,
        result=result,
        updates={target: kept.index(index) for target, index in interface.updates.items()},
        names=tuple(name for name in known if name in names),
    )
