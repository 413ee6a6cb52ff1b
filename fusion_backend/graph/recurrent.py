"""A stacked, and perhaps bidirectional, recurrent network as ops of the table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusion_backend.graph.build import apply, constant, results_of, transpose
from fusion_backend.graph.node import Node


class Weights(NamedTuple):
    """Of one layer in one direction. A matrix has a row for each of its outputs."""

    input: Node
    hidden: Node
    input_bias: Node | None = None
    hidden_bias: Node | None = None
    projection: Node | None = None


def recurrent_layer(
    op: str,
    x: Node,
    weights: Weights,
    states: Sequence[Node],
    *,
    batch_first: bool = True,
    lengths: Node | None = None,
    reverse: bool = False,
    **attrs: Any,
) -> list[Node]:
    """The output, laid out as `x` is, and the last of each of `states`."""
    input_bias, bias = weights.input_bias, weights.hidden_bias
    if input_bias and bias and op != "gru":  # there the reset gate scales one and not the other
        input_bias, bias = None, apply("add", input_bias, bias)
    gates = apply("linear", x, weights.input, input_bias)
    gates = gates if batch_first else transpose(gates, 0, 1)
    bias = bias or constant(np.zeros(gates.shape[-1]), x.dtype)
    if weights.projection and not lengths:
        lengths = apply("full", dtype="int64", shape=gates.shape[:1], value=gates.shape[1])
    inputs = gates, weights.hidden, bias, *states, lengths, weights.projection
    out, *last = results_of(apply(op, *inputs, reverse=reverse, **attrs))
    return [out if batch_first else transpose(out, 0, 1), *last]


def recurrent_network(
    op: str,
    x: Node,
    weights: Sequence[Weights],
    states: Sequence[Node],
    *,
    bidirectional: bool,
    **settings: Any,
) -> list[Node]:
    """Like `recurrent_layer`. `weights`, and axis 0 of a state, go by layer and then direction."""
    directions = 2 if bidirectional else 1
    last_states = []
    for first in range(0, len(weights), directions):
        outputs = []
        for index in range(first, first + directions):
            initial = [apply("select", state, axis=0, index=index) for state in states]
            out, *last = recurrent_layer(
                op, x, weights[index], initial, reverse=index > first, **settings
            )
            outputs.append(out)
            last_states.append(last)
        x = apply("concat", *outputs, axis=2) if bidirectional else outputs[0]
    return [x, *(apply("stack", *parts, axis=0) for parts in zip(*last_states, strict=True))]
