"""What a plan remembers about its steps, for the report and for errors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from fusion_backend import native
from fusion_backend.errors import IdOutOfRangeError
from fusion_backend.report import Kernel
from fusion_backend.runtime.sizes import OpenSize, Trace

# The words before a bad id, and then the words and sizes after it.
IdWords: TypeAlias = tuple[str | int, ...]


@dataclass(frozen=True)
class PlanNotes:
    kernels: Sequence[Kernel]
    id_errors: Sequence[Sequence[IdWords]]  # for each step, and each of its operands of ids
    inputs: Mapping[int, tuple[str, tuple[int, ...]]]  # slots that hold an input: name and shape
    dtypes: tuple[str, ...]  # in which the segment's inputs are given
    trace: Trace


def explain(error: native.IdError) -> IdOutOfRangeError:
    notes: PlanNotes = error.plan.notes
    values = notes.trace.program.evaluate(error.plan.sizes) or ()

    def known(part: object) -> object:
        return values[part.number] if isinstance(part, OpenSize) else part

    before, *after = (str(known(part)) for part in notes.id_errors[error.step][error.source])
    if error.slot in notes.inputs:
        name, shape = notes.inputs[error.slot]
        found = np.unravel_index(error.element, np.array([known(size) for size in shape], int))
        place = [int(index) for index in found]
        if place:
            place[0] += getattr(error, "first_row", 0)  # of the piece, if the call ran in pieces
        words = zip(("row", "column"), place, strict=False)
        where = [f"at {place}"] if len(place) > 2 else [f"{word} {index}" for word, index in words]
        origin = ", ".join([f"input {name!r}", *where])
    else:
        kernel = notes.kernels[error.step]
        origin = f"in {kernel.module_path or kernel.node}"
    return IdOutOfRangeError(f"{origin}: {before} {error.value} {''.join(after)}")
