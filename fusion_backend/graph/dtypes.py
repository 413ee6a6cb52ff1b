"""Element types, which go by torch's names."""

from typing import Any

import numpy as np

FLOATS = frozenset({"float16", "bfloat16", "float32", "float64"})
INTEGERS = frozenset({"uint8", "int8", "int16", "int32", "int64"})
PLAIN = FLOATS | INTEGERS | {"bool"}

# Two kinds of value that are no tensor. A `getitem` node reads one part of a tuple.
TUPLE = "tuple"
SCALAR = "scalar"


def storage(dtype: str) -> np.dtype[Any]:
    """How NumPy holds the type: as raw words, where it lacks it."""
    if dtype == "bfloat16":
        return np.dtype("uint16")
    return np.dtype("uint8" if dtype.startswith("float8") else dtype)
