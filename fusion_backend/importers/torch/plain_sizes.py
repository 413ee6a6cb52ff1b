"""While a model is traced, a free size is a SymInt. Here it is made to pass for an int.

Otherwise Python would take another path than it does in eager, and export would never know.
"""

import contextlib
import dis
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, TypeAlias
from unittest import mock

import torch

from fusion_backend._util.torch_internals import hint_of, python_type_of
from fusion_backend.errors import CaptureError
from fusion_backend.importers.torch import frames
from fusion_backend.importers.torch.sizes import SYMBOLIC

Scopes: TypeAlias = dict[int, dict[str, Any]]  # the globals of some files, by their ids

_PRINTERS = {"print", "debug", "info", "warn", "warning", "warning_once", "error", "log", "write"}


@contextlib.contextmanager
def noting_scopes(scopes: Scopes) -> Iterator[None]:
    """Add the globals of each of the model's functions that runs in this block."""

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frames.is_model_code(frame.f_code.co_filename):
            # Generated code, such as a dataclass's, has the globals of a file that it is not in.
            scope = frame.f_globals
            if frames.is_model_code(str(scope.get("__file__"))):
                scopes[id(scope)] = scope

    profiler: Any = sys.getprofile()
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(profiler if callable(profiler) else None)
        if hasattr(profiler, "enable"):  # cProfile's is not a function
            profiler.enable()


@contextlib.contextmanager
def sizes_as_ints(scopes: Scopes) -> Iterator[None]:
    failed_lookups: list[TypeError] = []
    hash_of = torch.SymInt.__hash__

    def noted_hash(size: torch.SymInt) -> int:
        try:
            return hash_of(size)
        except TypeError as error:
            failed_lookups.append(error)
            raise

    with contextlib.ExitStack() as patches:
        for scope in scopes.values():
            for name, stand_in in {"len": _len, "isinstance": _isinstance}.items():
                if name not in scope:
                    scope[name] = stand_in
                    patches.callback(scope.pop, name)
        patches.enter_context(mock.patch.object(torch.SymInt, "__hash__", noted_hash))
        for kind in SYMBOLIC:
            patches.enter_context(mock.patch.multiple(kind, **_text_methods(kind, scopes)))
        yield

    for error in failed_lookups:
        # Code that names TypeError expects it, and does without its cache, as einops does.
        frame = frames.catcher(error)
        if frame and ("TypeError" not in (names := frame.f_code.co_names) or "KeyError" in names):
            raise CaptureError(
                f"the model uses a free size as a key{frames.where_raised(error)}. "
                "Leave that size out of dynamic_shapes"
            )


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)


def _isinstance(value: Any, kinds: Any) -> bool:
    if isinstance(value, kinds):
        return True
    return isinstance(value, SYMBOLIC) and issubclass(python_type_of(value), kinds)


def _text_methods(kind: type, scopes: Scopes) -> dict[str, Any]:
    """Text that may become a key or a name fixes its size. A message leaves it free."""
    symbolic_text: Any = kind.__repr__

    def as_text(size: Any, form: str = "") -> str:
        frame = next(frames.callers())
        if id(frame.f_globals) not in scopes:
            return str(symbolic_text(size))
        if not _writes_message(frame):
            return format(python_type_of(size)(size), form)
        return str(symbolic_text(size)) if hint_of(size) is None else format(hint_of(size), form)

    return {"__repr__": as_text, "__format__": as_text}


def _writes_message(frame: FrameType) -> bool:
    """Whether the running line prints, logs, or has words in it."""
    for step in dis.get_instructions(frame.f_code):
        if step.positions and step.positions.lineno == frame.f_lineno:
            text = step.argval if isinstance(step.argval, str) else ""
            if " " in text if step.opname == "LOAD_CONST" else text in _PRINTERS:
                return True
    return False
