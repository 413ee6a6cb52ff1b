"""Telling the model's own code from torch's, Python's and ours, in a stack or a traceback."""

import functools
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from importlib import resources
from types import FrameType

import sympy  # type: ignore[import-untyped]
import torch

TORCH = os.path.dirname(torch.__file__) + os.sep
_SYMPY = os.path.dirname(sympy.__file__) + os.sep  # in which torch reasons about sizes
_OURS = f"{resources.files('fusion_backend')}{os.sep}"
_PYTHON = sysconfig.get_path("stdlib") + os.sep


@functools.cache
def is_model_code(file: str) -> bool:
    """Whether code in `file` may be the model's. A library such as transformers counts."""
    is_pythons = file.startswith((_PYTHON, "<frozen ")) and "-packages" + os.sep not in file
    return not (is_pythons or file.startswith((TORCH, _SYMPY, _OURS)))


def callers() -> Iterator[FrameType]:
    """The stack outside this package, from the innermost frame outward."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_OURS):
            yield frame
        frame = frame.f_back


def place(file: str, line: int) -> str:
    """Such as ``net.py, line 7 (`return x.numpy()`)``."""
    source = linecache.getline(file, line).strip()
    return f"{file}, line {line}" + (f" (`{source}`)" if source else "")


def innermost_place(lines: Iterable[tuple[str, int]]) -> str:
    """` at ` and the last of these files and lines that is the model's, or nothing."""
    own = [(file, line) for file, line in lines if is_model_code(file)]
    return f" at {place(*own[-1])}" if own else ""


def where_raised(error: BaseException) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    return innermost_place((frame.f_code.co_filename, line) for frame, line in frames)


def catcher(error: BaseException) -> FrameType | None:
    """The frame of the model's that caught `error`. A traceback begins where it was caught."""
    frame = error.__traceback__.tb_frame if error.__traceback__ else None
    return frame if frame and is_model_code(frame.f_code.co_filename) else None
