"""Which of export's guards on sizes must limit later calls.

Export records a guard whenever code branches on a size. Torch itself does so to work out strides,
or to take a short cut to the same result, and those guards do not concern our graph. They must be
suppressed as they arise: export adds no second guard when the model then tests the same thing.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from types import FrameType
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch

from fusion_backend._util import torch_internals
from fusion_backend._util.torch_internals import OpOverload, suppress_guards, uninteresting_files
from fusion_backend.importers.torch.frames import TORCH, callers
from fusion_backend.ops.layers import pooled_size

_STRIDE_HELPERS = re.compile(
    r"\w*(contiguous|strides|non_overlapping|view_helper_core)\w*|ge|__lt__|should_swap"
)
_OPERATOR_FILES = tuple(TORCH + part for part in torch_internals.OPERATOR_FILES)
# Apart from checking their arguments, these ask only whether a view can spare them a copy.
_RESHAPING = {"reshape", "reshape_as", "flatten", "unflatten", "ravel", "view", "im2col"}
_INEQUALITIES = (sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge)


def is_about_layout(guard: Any, file: str, function: str) -> bool:
    """Whether a guard concerns only strides, judged by the function that caused it."""
    if not file.startswith(TORCH):
        return False
    if _STRIDE_HELPERS.fullmatch(function):
        return True
    # An operator may take a short cut where two sizes agree, but it computes the same.
    return isinstance(guard, sympy.Ne) and (guard.rhs in (0, 1) or file.startswith(_OPERATOR_FILES))


def _is_short_cut(question: Any, answer: Any) -> bool:
    frames = list(itertools.takewhile(_is_torch_frame, callers()))
    asker = next((x.f_code for x in frames if x.f_code.co_filename not in _wrapper_files()), None)
    if asker is None:
        return False
    is_denied = isinstance(question, sympy.Eq | sympy.Or) and not answer
    guard = sympy.to_nnf(~question) if is_denied else question
    if isinstance(guard, sympy.Eq) and "view_helper" in asker.co_name:
        # `mask.view(len(ids), -1)` says that the two batches are one, which keeps shapes simple.
        return not all(side.is_Symbol for side in guard.args)
    if asker.co_name == "conv" and isinstance(guard, sympy.Gt):  # to choose a memory format
        return bool(guard.rhs == 1)
    if all(
        is_about_layout(x, asker.co_filename, asker.co_name) for x in sympy.And.make_args(guard)
    ):
        return True
    if any(frame.f_code.co_name == "expect_true" for frame in frames):  # a check of an argument
        return False
    operators = {_operator(frame) for frame in frames}
    if "cdist" in operators:  # which multiplies matrices from 25 rows on
        return isinstance(question, _INEQUALITIES)
    return isinstance(answer, bool) and not operators.isdisjoint(_RESHAPING)


_wrapper_files = functools.cache(uninteresting_files)


def _is_torch_frame(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith((TORCH, "<string>"))


def _operator(frame: FrameType) -> str:
    is_call = frame.f_code.co_filename == TORCH + torch_internals.OPERATOR_CALL_FILE
    target = frame.f_locals.get("self") if is_call else None
    return str(target.overloadpacket.__name__) if isinstance(target, OpOverload) else ""


@contextlib.contextmanager
def without_short_cuts(errors: list[Exception]) -> Iterator[None]:
    """In this block torch's short cuts leave no guard. `errors` gets each failed evaluation."""
    evaluate = torch_internals.evaluate_expr

    def evaluate_expr(self: Any, question: Any, hint: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_ignored = hint is not None and question.free_symbols and _is_short_cut(question, hint)
        try:
            with suppress_guards(self) if is_ignored else contextlib.nullcontext():
                return evaluate(self, question, hint, *args, **kwargs)
        except Exception as error:
            errors.append(error)
            raise

    view = functools.partial(_view_of_shape, torch_internals.reshape_as_view)
    with (
        torch_internals.patch("evaluate_expr", evaluate_expr),
        torch_internals.patch("reshape_as_view", view),
        torch_internals.patch("pooled_size", _pooled_size),
    ):
        yield


def _view_of_shape(view: Any, x: torch.Tensor, shape: Any, allow_copy: bool) -> torch.Tensor:
    """Torch spells the sizes as its way to the view gave them, such as `8 * (n // 8)` for n."""
    result: torch.Tensor = view(x, shape, allow_copy)
    return result.as_strided(shape, result.stride(), result.storage_offset())


def _pooled_size(
    size: Any, kernel: Any, before: Any, after: Any, stride: Any, dilation: Any, ceil_mode: bool
) -> Any:
    """Under `ceil_mode` torch asks whether the last window starts inside. One formula serves."""
    return pooled_size(size, dilation * (kernel - 1) + 1, stride, before, ceil_mode)
