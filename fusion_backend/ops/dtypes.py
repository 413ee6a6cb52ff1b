"""Element types, which go by torch's names."""

from typing import Any

import numpy as np

LOW_FLOATS = frozenset({"float16", "bfloat16"})
FLOATS = LOW_FLOATS | {"float32", "float64"}
INTEGERS = frozenset({"uint8", "int8", "int16", "int32", "int64"})
BYTES = frozenset({"uint8", "int8"})
PLAIN = FLOATS | INTEGERS | {"bool"}

# Two kinds of value that are not tensors. A `getitem` node reads one part of a tuple.
TUPLE = "tuple"
SCALAR = "scalar"


def storage(dtype: str) -> np.dtype[Any]:
    """How NumPy holds the type: as raw words, where it lacks it."""
    if dtype == "bfloat16":
        return np.dtype("uint16")
    return np.dtype("uint8" if dtype.startswith("float8") else dtype)


def numbers(dtype: str) -> np.dtype[Any]:
    """The NumPy type in which values of `dtype` are numbers, bfloat16 included."""
    if dtype != "bfloat16":
        return storage(dtype)
    import ml_dtypes  # here, so that a model without bfloat16 does not wait for it

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def encoded(value: Any, dtype: str) -> np.ndarray[Any, Any]:
    """A contiguous array of numbers in `dtype`. Raw words of bfloat16 are taken as they are."""
    if dtype == "bfloat16" and getattr(value, "dtype", None) == storage(dtype):
        value = value.view(numbers(dtype))
    with np.errstate(over="ignore"):
        return np.asarray(value, numbers(dtype), order="C")


def largest(dtype: str) -> float:
    import ml_dtypes

    return float(ml_dtypes.finfo(numbers(dtype)).max)  # type: ignore[no-untyped-call]


def name_of(dtype: Any) -> str:
    """The name of a dtype that is given as text, or as torch's or NumPy's object."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
