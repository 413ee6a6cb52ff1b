"""Checking a trace in which the model skipped a read, such as `x.item()`, that eager makes.

The model may have swallowed export's error with `try`, or asked whether it is being traced. That is
right where the read only chooses a short cut, as transformers' test for a mask of ones does, or
only checks the input. It is wrong where the answer depends on it.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from fusion_backend.errors import CaptureError
from fusion_backend.importers.torch import frames, trials
from fusion_backend.importers.torch.failures import WRITE_THE_BRANCH_IN_TORCH
from fusion_backend.importers.torch.reads import Read, Recording, reader
from fusion_backend.importers.torch.size_trials import small_example
from fusion_backend.importers.torch.tracing import Trace, Tracer

_MAX_FORCED = 8  # reads that are tried with other values; each costs runs of the model
_SIZE_READERS = (
    *(torch.Tensor.size, torch.Tensor.numel, torch.Tensor.__len__),
    torch.Tensor.shape.__get__,  # type: ignore[attr-defined]
)


def check_lost_reads(trace: Trace, tracer: Tracer) -> None:
    if trace.not_empty:
        _check_empty_selections(trace, tracer)
    if not trace.lost_reads:
        return
    tensors, first = small_example(trace, tracer), Recording()
    expected = tracer.run(tensors, reads=first)
    values = {read: first.values[read] for read in trace.lost_reads if read in first.values}

    # Inputs on which eager reads something else show whether the graph serves that case too.
    seen, agreed = [repr(first.values)], set[Read]()
    nothing = [_selecting_nothing(tensors)] if trace.skips_empty_work else []
    for others in (*_other_values(tensors), *nothing):
        try:
            answer = tracer.run(others, reads=(found := Recording()))
        except Exception:
            continue
        if (outcome := repr(found.values)) in seen:
            continue
        seen.append(outcome)
        changed = [x for x in values if repr(found.values.get(x)) != repr(values[x])]
        try:
            trials.check(trace, others, answer)
        except trials.Mismatch as mismatch:
            raise _refusal((changed or trace.lost_reads)[0]) from mismatch
        agreed.update(read for read in changed if isinstance(values[read], bool))

    # For the rest, the answer must not depend on what is read. A check may raise.
    for read in [read for read in values if read not in agreed][:_MAX_FORCED]:
        for other in _other_outcomes(values[read]):
            answer = expected
            with contextlib.suppress(Exception):
                answer = tracer.run(tensors, reads=Recording({read: other}))
            if not trials.agree(expected, answer):
                raise _refusal(read)


class _SizeReads(Recording):
    """Notes for each line that asks for sizes whether it only ever asked those of empty tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.were_empty: dict[str, bool] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SIZE_READERS:
            place = frames.place(reader().f_code.co_filename, reader().f_lineno)
            self.were_empty[place] = self.were_empty.get(place, True) and not args[0].numel()
        return super().__torch_function__(func, types, args, kwargs)


def _check_empty_selections(trace: Trace, tracer: Tracer) -> None:
    """The graph must give what the model does where it finds its selections empty."""
    tensors, sizes = _selecting_nothing(small_example(trace, tracer)), _SizeReads()
    place = trace.not_empty[0]
    with contextlib.suppress(Exception):
        trials.check(trace, tensors, tracer.run(tensors, reads=sizes))
        if not (place := next((x for x in trace.not_empty if not sizes.were_empty.get(x)), "")):
            return
    raise CaptureError(
        f"the model branches on a size that depends on data at {place}, and may give another "
        "answer where it is 0. If that is for a loss alone, capture a function that does not "
        "return it. " + WRITE_THE_BRANCH_IN_TORCH
    )


def _selecting_nothing(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Ids that are all padding, and masks that hold nowhere."""
    return [x if x.is_floating_point() else torch.zeros_like(x) for x in tensors]


def _refusal(read: Read) -> CaptureError:
    return CaptureError(
        f"the model's answer depends on a value that it reads into Python at {read}, and does "
        "without while it is traced, perhaps because a `try` catches export's error. "
        + WRITE_THE_BRANCH_IN_TORCH
    )


def _other_values(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Other floats beside the same integers, and then the reverse."""

    def places(x: torch.Tensor) -> torch.Tensor:
        return torch.arange(x.shape[-1]).expand_as(x) if x.dim() else x

    def padded(x: torch.Tensor) -> torch.Tensor:
        return x * (places(x) * 2 < x.shape[-1]) if x.dim() else x * 0

    for_all: list[Any] = [torch.ones_like, padded]
    floats = [*for_all, lambda x: x * 1e3, lambda x: x * 1e-3, lambda x: -x.abs(), torch.abs]
    floats.append(lambda x: x.where(places(x) != 1, math.nan))
    for changes, is_for_floats in ((floats, True), ([*for_all, places], False)):
        chosen = [x.is_floating_point() == is_for_floats and not x.is_complex() for x in tensors]
        for change in changes if any(chosen) else ():
            pairs = zip(tensors, chosen, strict=True)
            yield [change(x).to(x.dtype).contiguous() if is_chosen else x for x, is_chosen in pairs]


def _other_outcomes(value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    array = np.asarray(value)
    fills = {"b": (0, 1), "f": (0, math.inf, -math.inf, math.nan)}.get(array.dtype.kind, (0, -1))
    others = [np.full_like(array, np.array(fill).astype(array.dtype)) for fill in fills]
    if array.dtype.kind == "i":  # no larger, as the model may take it for a size
        others.append(np.full_like(array, min(2**16, np.iinfo(array.dtype).max)))
    return others if isinstance(value, np.ndarray) else [other.tolist() for other in others]
