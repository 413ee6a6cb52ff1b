"""Choosing among a layer's candidates, and the threads for each."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from fusion_backend.runtime.builder import PlanBuilder
from fusion_backend.runtime.lowering.layers.layer import Layer

# Emits the steps of a whole unit for so many threads, and binds its result.
Candidate: TypeAlias = Callable[[PlanBuilder, int], None]

# Multiply-adds. Fewer take less time than waking the other threads does.
_WORTH_THREADS = 300_000
# Up to this factor from there, the tuner tries the other thread count too.
_IN_DOUBT = 16


def threads_for(builder: PlanBuilder, work: int) -> int:
    """One or all, since libgomp ends the threads that a smaller team leaves out."""
    return builder.machine.threads if work >= _WORTH_THREADS else 1


def emit_best(
    builder: PlanBuilder,
    layer: Layer,
    candidates: Mapping[str, Candidate],
    *,
    prefer: str,
    work: int,
    geometry: Sequence[object],
) -> None:
    """Emit the preferred candidate, or else the first, unless tuning finds a faster one.

    `geometry` is what tells this layer from others, beside its rows, channels and post-ops.
    """
    names, threads = sorted(candidates, key=lambda name: name != prefer), threads_for(builder, work)
    tuner = builder.machine.tuner
    if tuner is None:
        candidates[names[0]](builder, threads)
        return

    in_doubt = _WORTH_THREADS // _IN_DOUBT < work < _WORTH_THREADS * _IN_DOUBT
    counts = dict.fromkeys([threads, 1, builder.machine.threads] if in_doubt else [threads])
    options = {f"{name} on {count}": (name, count) for name in names for count in counts}

    def emit(option: str, into: PlanBuilder) -> None:
        name, count = options[option]
        candidates[name](into, count)

    # Rows count by their power of two, or each new sequence length would be measured.
    rows = 1 << (layer.rows - 1).bit_length()
    ops = "+".join(node.op for node in layer.unit.nodes)
    key = " ".join(map(str, [ops, rows, layer.channels, *geometry]))
    winner = tuner.choose(
        key, list(options), lambda option: builder.rehearse(functools.partial(emit, option))
    )
    emit(winner, builder)
