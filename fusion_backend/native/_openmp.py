"""One OpenMP runtime for torch, oneDNN and our kernels."""

import ctypes
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def share_torchs_openmp() -> None:
    """Load torch's libgomp, if there is one, without importing torch.

    The first library of that name serves the whole process, and torch needs its own version.
    """
    spec = getattr(sys.modules.get("torch"), "__spec__", None) or PathFinder.find_spec("torch")
    if spec is not None and spec.origin is not None:
        library = Path(spec.origin).parent / "lib" / "libgomp.so.1"
        if library.exists():
            ctypes.CDLL(str(library))
