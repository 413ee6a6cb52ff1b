"""The rule for when an answer is close to the expected one, for tensors and arrays alike.

The two must have one dtype and shape, NaN and infinities in the same places, and a `distance` at
each other element that is within an allowance. Checks differ only in that allowance:

- `check_fusion` allows its `tolerance`, as a share of the largest expected value.
- Capture allows a fixed share in `is_close`, and where that fails asks `tolerance.Reference`.
- `Reference` allows each element what rounding can do to it, which takes many runs to measure.

`relative_error` sums the same distances into one figure, for reports.
"""

import math
from typing import Any

import numpy as np

from fusion_backend.calling.tensors import dtype_name, is_torch
from fusion_backend.graph import Array

# Two runs in torch may add in different orders. In 16 bits, this is 8 steps of rounding.
_TOLERANCES = {"float64": 1e-4, "float32": 1e-4, "float16": 2**-7, "bfloat16": 2**-4}


def distance(answer: Any, expected: Any) -> Array:
    """Of each element. It is infinite where just one of the two is a NaN or that infinity."""
    a, b = _numbers(answer), _numbers(expected)
    with np.errstate(all="ignore"):
        gap = abs(np.subtract(a, b, dtype=np.result_type(a, b, np.float64)))
    is_same = (a == b) | ((a != a) & (b != b))
    # Unequal values have no gap if one is a NaN, or if they are integers too long for float64.
    return np.where(is_same, 0, np.where(gap > 0, gap, math.inf))


def difference(answer: Any, expected: Any, tolerance: float) -> str | None:
    """How `answer` is wrong, or None. It may be off by `tolerance` times the largest value."""
    if mismatch := type_difference(answer, expected):
        return mismatch
    allowed = tolerance * _largest(expected)
    wrong = distance(answer, expected) > allowed
    return describe(answer, expected, wrong, allowed, "the tolerance is") if wrong.any() else None


def is_close(answer: Any, expected: Any) -> bool:
    """Whether two tensors that torch computed differ by no more than its own kernels do."""
    if type_difference(answer, expected):
        return False
    if answer.equal(expected):
        return True
    allowed: Any = _TOLERANCES.get(dtype_name(expected), 0) * _largest(expected) + 1e-7
    if expected.is_complex():
        allowed = 1e-5 * _magnitudes(expected) + 1e-8
    return bool((distance(answer, expected) <= allowed).all())


def relative_error(answer: Any, expected: Any) -> float:
    """The norm of the distances, over the norm of the expected values that are finite."""
    error, size = _norm(distance(answer, expected)), _norm(_magnitudes(expected))
    if not math.isfinite(error) or (error and not size):
        return math.inf
    return error and error / size


def type_difference(answer: Any, expected: Any) -> str | None:
    ours, theirs = (f"{dtype_name(x)}{list(x.shape)}" for x in (answer, expected))
    return None if ours == theirs else f"is {ours}, not {theirs}"


def describe(answer: Any, expected: Any, wrong: Array, allowed: Any, whose: str) -> str:
    """Words for the first `wrong` element. `whose` leads up to the distance that is `allowed`."""
    at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    return (
        f"has {answer[at].item():.8g} for {expected[at].item():.8g} at {list(at)}, "
        f"where {whose} {np.broadcast_to(allowed, wrong.shape)[at]:.2g}; "
        f"{wrong.sum()} of {wrong.size} values differ"
    )


def _numbers(x: Any) -> Array:
    if is_torch(x) and x.is_floating_point() and x.itemsize < 4:  # NumPy lacks most such dtypes
        x = x.float()
    return np.asarray(x.numpy(force=True) if is_torch(x) else x)


def _magnitudes(x: Any) -> Array:
    magnitudes = abs(_numbers(x))
    return np.where(np.isfinite(magnitudes), magnitudes, 0)


def _largest(x: Any) -> float:
    """The largest finite magnitude. It is 0 for integers, which must be exact."""
    return float(_magnitudes(x).max(initial=0)) if _numbers(x).dtype.kind in "fc" else 0


def _norm(values: Array) -> float:
    with np.errstate(over="ignore"):
        return math.sqrt(np.square(values, dtype=np.float64).sum())
