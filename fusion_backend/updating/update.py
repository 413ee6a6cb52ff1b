"""One update, from its check to the moment at which calls see it."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fusion_backend._util.locks import building
from fusion_backend.graph.remaking import Rows
from fusion_backend.updating import remaking
from fusion_backend.updating.checks import Update
from fusion_backend.updating.patches import Write, writes_for

if TYPE_CHECKING:
    from fusion_backend.model import FusedModel


def update_model(
    model: "FusedModel",
    values: Mapping[str, Any],
    rows: Mapping[str, tuple[Any, Any]],
    warm: Callable[["FusedModel"], object] = lambda model: None,
) -> None:
    """Rows are written in place where they can be. All else takes a new binding.

    That is made beside the one that serves, and `warm` may call it before it takes over.
    """
    update = model._catalog.check(values, rows)
    with model._state_lock(), remaking.explained(update):
        bound, pending = model, update.only(model._catalog.read)
        while True:  # a new binding has new constants, for which the writes must be found again
            with building:
                writes = _writes(model, bound, pending.rows)
                rest = pending.only({*pending.values, *pending.rows} - writes.keys())
                if not (rest.values or rest.rows):
                    return _commit(model, bound, [*itertools.chain(*writes.values())], update)
            graph = remaking.remaker(bound._symbol, bound._context, rest).graph()
            bound = model._beside(dataclasses.replace(bound._symbol, _graph=graph))
            pending = pending.only(writes)
            warm(bound)


def _writes(
    model: "FusedModel", bound: "FusedModel", rows: Mapping[str, Rows]
) -> dict[str, list[Write]]:
    if not rows or bound._verifier:  # which has programs of its own
        return {}
    remaker = remaking.remaker(bound._symbol, bound._context, Update({}, rows))
    symbols, has_torch_ops = (bound._symbol, model._symbol), bool(bound._program.torch_ops)
    return writes_for(symbols, bound._context, remaker, has_torch_ops)


def _commit(
    model: "FusedModel", bound: "FusedModel", writes: Sequence[Write], update: Update
) -> None:
    buffers, places = model._buffers, model._catalog.state
    buffers.roll_back()
    own = update.only(places)
    writes = [
        *writes,
        *(Write(buffers.arrays[places[name]], ..., x) for name, x in own.values.items()),
        *(Write(buffers.arrays[places[name]], *x) for name, x in own.rows.items()),
    ]

    def change() -> None:
        for array, index, values in writes:
            array[index] = values
        model._take_over(bound)

    # Also with no writes: the arrays that a call is reading may now be another model's alone.
    model._gate.write(change)
