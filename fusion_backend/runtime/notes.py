"""What a plan remembers about its steps, for the report and for errors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fusion_backend import native
from fusion_backend.errors import IdOutOfRangeError
from fusion_backend.report import Kernel


@dataclass(frozen=True)
class PlanNotes:
    kernels: Sequence[Kernel]
    # For each step and each of its operands of ids, the words before and after a bad one.
    id_errors: Sequence[Sequence[tuple[str, str]]]
    inputs: Mapping[int, tuple[str, tuple[int, ...]]]  # slots that hold an input: name and shape


def explain(error: native.IdError) -> IdOutOfRangeError:
    notes: PlanNotes = error.plan.notes
    before, after = notes.id_errors[error.step][error.source]
    if error.slot in notes.inputs:
        name, shape = notes.inputs[error.slot]
        place = [int(index) for index in np.unravel_index(error.element, shape)]
        words = zip(("row", "column"), place, strict=False)
        where = [f"at {place}"] if len(place) > 2 else [f"{word} {index}" for word, index in words]
        origin = ", ".join([f"input {name!r}", *where])
    else:
        kernel = notes.kernels[error.step]
        origin = f"in {kernel.module_path or kernel.node}"
    return IdOutOfRangeError(f"{origin}: {before} {error.value} {after}")
