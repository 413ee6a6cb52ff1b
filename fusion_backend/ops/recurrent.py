"""One layer and one direction of a recurrent network, after the projection of its input.

That projection has no recurrence, so it is an ordinary `linear`. Every tensor has the batch first.
"""

import functools
from typing import Any

from fusion_backend.ops.entry import FLAG, AnyShape, Precision, alike, check_fit, define, one_of

GATES = {"rnn": 1, "gru": 3, "lstm": 4}


def _results(op: str, claimed: AnyShape, *inputs: AnyShape, **attrs: Any) -> list[AnyShape]:
    x, weight, bias, *rest = inputs
    count = 2 if op == "lstm" else 1
    states, lengths, projection = rest[:count], rest[count : count + 1], rest[count + 1 :]
    check_fit(len(x) == 3 and all(len(state) == 2 for state in states), *inputs)
    batch, width, units = x[0], states[0][1], states[-1][1]
    gates = GATES[op] * units
    fits = (
        alike((gates,), x[2:], bias)
        and alike((gates, width), weight)
        and alike((batch,), *lengths, *(state[:1] for state in states))
        and alike((width, units), *(projection or [(units, width)]))
    )
    check_fit(fits, *inputs)
    return [(*x[:2], width), *((batch, state[1]) for state in states)]


def _define(op: str, inputs: str, meaning: str, results: str = ",", **attrs: Any) -> None:
    define(
        op,
        f"input weight bias {inputs}",
        {"reverse": FLAG, **attrs},
        results=results,
        shape=functools.partial(_results, op),
        axis=lambda node, position, axis: None if axis or position in (1, 2, 6) else 0,
        precision=Precision.FLOAT32,
        meaning=meaning,
        since=2,
    )


_define(
    "rnn",
    "hidden lengths:int64?",
    "hidden = activation(input[:, t] + linear(hidden, weight, bias)) for each t. It gives every "
    "`hidden`, and the last. A row takes its first `lengths` steps, at least one, and is 0 after.",
    activation=one_of("tanh", "relu"),
)
_define("gru", "hidden lengths:int64?", "As `rnn`, with torch's reset, update and new gates.")
_define(
    "lstm",
    "hidden cell lengths:int64? projection?",
    "As `rnn`, with torch's input, forget, cell and output gates. It gives the last `cell` too.",
    results=",,",
)
