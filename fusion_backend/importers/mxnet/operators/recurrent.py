"""The fused `RNN`, whose weights are packed into one vector. Its gates are in our ops' order."""

import itertools
from typing import Any, Literal

from fusion_backend._util.decline import require
from fusion_backend.graph import Node, dims
from fusion_backend.graph.build import expand, reshape
from fusion_backend.graph.recurrent import Weights, recurrent_network
from fusion_backend.importers.mxnet.guards import Guards
from fusion_backend.importers.mxnet.operators.movement import cut
from fusion_backend.importers.mxnet.operators.table import converts
from fusion_backend.ops.recurrent import GATES

_MAX_LAYERS = 1024


def _unpacked(
    guards: Guards, packed: Node, widths: list[int], units: int, gates: int
) -> list[Weights]:
    """First come the two matrices of each layer and direction, and then the two biases of each."""
    matrices = [(gates * units, columns) for width in widths for columns in (width, units)]
    shapes = [*matrices, *[(gates * units,)] * len(matrices)]
    starts = [0, *itertools.accumulate(map(dims.product, shapes))]
    guards.match(packed.name or "its parameters", packed.shape, (starts[-1],))
    parts = [
        reshape(cut(guards, packed, 0, start, dims.product(shape)), shape)
        for start, shape in zip(starts, shapes, strict=False)
    ]
    biases = parts[len(matrices) :]
    return [Weights(*parts[n : n + 2], *biases[n : n + 2]) for n in range(0, len(matrices), 2)]


@converts("RNN", ignoring="p lstm_state_clip_nan")
def _rnn(
    guards: Guards,
    x: Node,
    parameters: Node,
    *states: Node,
    state_size: int,
    num_layers: int,
    mode: Literal["rnn_relu", "rnn_tanh", "lstm", "gru"],
    bidirectional: bool = False,
    state_outputs: bool = False,
    projection_size: int | None = None,
    lstm_state_clip_min: float | None = None,
    lstm_state_clip_max: float | None = None,
    use_sequence_length: bool = False,
) -> list[Node]:
    """`x` is [steps, batch, features], and a state [layers * directions, batch, units]."""
    is_plain = (projection_size, lstm_state_clip_min, lstm_state_clip_max) == (None,) * 3
    require(is_plain and not use_sequence_length, "we take no projection, clipping or lengths")
    op, _, activation = mode.partition("_")
    require(len(states) == 1 + (op == "lstm"), f"it cannot take {len(states)} states")
    require(len(x.shape) == 3, f"its input has the shape {list(x.shape)}, and not 3 axes")
    require(0 < num_layers <= _MAX_LAYERS, f"it cannot have {num_layers} layers")
    require(state_size > 0, f"its state_size cannot be {state_size}")

    directions = 1 + bidirectional
    widths = [guards.fixed(x.shape[2])] * directions
    widths += [directions * state_size] * directions * (num_layers - 1)
    weights = _unpacked(guards, parameters, widths, state_size, GATES[op])
    shape = len(widths), x.shape[1], state_size
    for state in states:  # one of zeros leaves its batch to be inferred
        batch = 1 if state.shape[1:2] == (1,) else x.shape[1]
        guards.match(state.name or "its state", state.shape, (len(widths), batch, state_size))
    attrs: dict[str, Any] = {"activation": activation} if activation else {}
    results = recurrent_network(
        op,
        reshape(x, (*x.shape[:2], widths[0])),
        weights,
        [expand(state, shape) for state in states],
        bidirectional=bidirectional,
        batch_first=False,
        **attrs,
    )
    return results if state_outputs else results[:1]
