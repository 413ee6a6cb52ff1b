"""The step executor and our own vector kernels, in C++. They hold no policy.

_core.pyi   the interface
core/       operands, steps, programs and loop nests: plain C++ for any CPU
kernels/    written once over simd.h, and compiled once for each instruction set
python/     the bindings, and the executor, which handles Python's objects
"""

from typing import TYPE_CHECKING, TypeAlias

from fusion_backend.native._openmp import share_torchs_openmp

share_torchs_openmp()

from fusion_backend.native._core import *  # noqa: E402, F403

# Torch may start the shared threads, and fork, before any model of ours is bound.
guard_fork()  # noqa: F405

if not TYPE_CHECKING:
    # The stub declares these for type checkers; annotations need them at run time too.
    Instruction: TypeAlias = tuple[str, str, tuple[int, ...], tuple[float | int, ...]]
    Term: TypeAlias = tuple[object, ...]
    Quantization: TypeAlias = tuple[float, int]
    Int8Layer: TypeAlias = tuple[object, ...]
