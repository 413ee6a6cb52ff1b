"""Recurrent layers and cells."""

import functools
from collections.abc import Sequence
from typing import Any

from fusion_backend._util.decline import require
from fusion_backend.graph import Node, dtypes
from fusion_backend.graph.build import cast, reshape
from fusion_backend.graph.recurrent import Weights, recurrent_layer, recurrent_network
from fusion_backend.importers.torch.aten.layers import training_error
from fusion_backend.importers.torch.aten.masks import under_mask
from fusion_backend.importers.torch.aten.table import Type, converts

_KINDS: dict[str, dict[str, Any]] = {
    "lstm": {"op": "lstm"},
    "gru": {"op": "gru"},
    "rnn_tanh": {"op": "rnn", "activation": "tanh"},
    "rnn_relu": {"op": "rnn", "activation": "relu"},
}


def _widened(x: Node) -> Node:
    """A state in 16 bits would gather a rounding at each step."""
    return cast(x, "float32") if x.dtype in dtypes.LOW_FLOATS else x


def _states(given: Node | Sequence[Node]) -> list[Node]:
    return [_widened(x) for x in ([given] if isinstance(given, Node) else given)]


def _network(
    outs: Sequence[Type],
    x: Node,
    states: Node | Sequence[Node],
    parameters: Sequence[Node],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
    lengths: Node | None = None,
    **kind: Any,
) -> list[Node]:
    if training and dropout and layers > 1:
        raise training_error("the dropout of a recurrent layer")
    # Torch's own operator is faster than our op is in torch, but takes no lengths.
    require(lengths or x.dtype != "float64", "we have no float64 kernel for it")
    each = len(parameters) // (layers * (2 if bidirectional else 1))
    weights = []
    for first in range(0, len(parameters), each):
        own: list[Any] = [_widened(weight) for weight in parameters[first : first + each]]
        own[2:2] = [] if has_biases else [None, None]
        weights.append(Weights(*own))
    results = recurrent_network(
        x=_widened(x),
        weights=weights,
        states=_states(states),
        bidirectional=bidirectional,
        batch_first=batch_first,
        lengths=lengths,
        **kind,
    )
    return [cast(result, out.dtype) for result, out in zip(results, outs, strict=True)]


def _cell(out: Any, x: Node, states: Any, *parameters: Any, **kind: Any) -> Node | list[Node]:
    """A layer over one step."""
    weights = Weights(*(weight and _widened(weight) for weight in parameters))
    step = reshape(_widened(x), (x.shape[0], 1, x.shape[1]))
    _, *last = recurrent_layer(x=step, weights=weights, states=_states(states), **kind)
    if isinstance(out, Type):
        return cast(last[0], out.dtype)
    return [cast(state, out[0].dtype) for state in last]


@converts("_up_to_the_longest")
def _up_to_the_longest(out: Type, padded: Node, is_reached: Node) -> Node:
    """A model that goes on to use the padded length says that a sequence has it."""
    return padded if out.shape == padded.shape else under_mask(out, padded, 1, is_reached)


for _name, _kind in _KINDS.items():
    converts(f"{_name}.input {_name}.padded")(functools.partial(_network, **_kind))
    converts(f"{_name}_cell")(functools.partial(_cell, **_kind))
