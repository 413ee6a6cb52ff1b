"""Saying why export failed: where in the model, for what cause, and what to do about it."""

import contextlib
import logging
import traceback
from collections.abc import Iterator

from fusion_backend._util.torch_internals import TRACING_LOGGERS
from fusion_backend.errors import CaptureError, FusionError
from fusion_backend.importers.torch import frames

_USE_COMPILE = 'use torch.compile(model, backend="fusion"), which splits the model there.'
WRITE_THE_BRANCH_IN_TORCH = f"Write that branch with torch.where or torch.cond, or {_USE_COMPILE}"


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turn a failure of export into one CaptureError, and keep it from logging the same at length.

    Export prints the graph so far when it sees its own errors, so this belongs inside it too.
    """
    loggers = [logging.getLogger(name) for name in TRACING_LOGGERS]
    is_wanted = lambda record: record.levelno < logging.WARNING  # noqa: E731
    for logger in loggers:
        logger.addFilter(is_wanted)
    try:
        yield
    except FusionError as error:
        if _is_from_fused_model(error):
            raise CaptureError(_explanation(error)) from error
        raise
    except Exception as error:
        raise CaptureError(_explanation(error)) from error
    finally:
        for logger in loggers:
            logger.removeFilter(is_wanted)


def _is_from_fused_model(error: Exception) -> bool:
    stack = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == "fusion_backend.model" for frame, _ in stack)


def _explanation(error: Exception) -> str:
    where, kind = frames.where_raised(error), type(error).__name__
    if _is_from_fused_model(error):
        return f"the model calls one that is fused already{where}: capture the original module"
    if "DataDependent" in kind:
        return (
            f"the model branches on the values in a tensor, or reads one into Python,{where}, "
            f"and torch.export cannot trace that. {WRITE_THE_BRANCH_IN_TORCH}"
        )
    cause = str(error).strip().split("\n\n")[0].split("\nSuggested fixes")[0].rstrip(".")
    if "Constraints violated" in cause:
        advice = "Leave those sizes out of dynamic_shapes, or give them as torch.export.Dim.AUTO."
    elif "numpy" in cause or "data pointer" in cause:
        advice = f"Compute that in torch, wrap it in a torch.library.custom_op, or {_USE_COMPILE}"
    else:
        advice = f"Rewrite that part with plain tensor operations, or {_USE_COMPILE}"
    return f"torch.export cannot trace the model{where}: {kind}: {cause}.\n{advice}"
